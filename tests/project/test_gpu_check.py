"""scripts/gpu_check.py: what it keeps when stages fail, and what it says of the benchmarks."""

import json
import signal
import sys
import tarfile
import time
from collections import namedtuple

import pytest

import gpu_check
from gpu_support import stages, summary
from gpu_support.running import Stage

Ran = namedtuple("Ran", "stage name command seconds summary_before")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command with these functions as its stages, and gives its status and summary."""
    monkeypatch.setattr(summary, "_answer", lambda *command: "")
    monkeypatch.setattr(stages, "WHEELS", tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, **functions):
        for name, stage in functions.items():
            monkeypatch.setitem(gpu_check.STAGES, name, stage)
        status = gpu_check.main([*functions, *arguments, "--rehearse", f"--out={tmp_path / 'out'}"])
        return status, (tmp_path / "out/summary.md").read_text(encoding="utf-8")

    return run


def python(code):
    return lambda stage: stage.run({"program": [sys.executable, "-c", code]})


def test_a_failing_stage_loses_nothing_of_the_others(check, tmp_path):
    archive = tmp_path / "sent/results.tar.gz"
    assert check(build=python("print('3 passed in 1s')"))[0] == 0
    status, text = check(
        f"--archive={archive}",
        sanitize=lambda stage: stage.run({"tool": [str(tmp_path / "absent")]}),
        unpack=python("raise SystemExit('no luck')"),
        profile=python(""),
    )
    assert status == 1
    for expected in ("build: passed", "3 passed", "sanitize: FAILED", "absent", "no luck"):
        assert expected in text
    assert "profile: passed" in text
    with tarfile.open(archive) as packed:
        assert packed.extractfile("out/summary.md").read().decode() == text
        assert "out/build/program.log" in packed.getnames()


def test_a_stage_that_hangs_is_stopped_and_the_next_one_runs(check):
    status, text = check(
        "--minutes=0.05", build=python("import time; time.sleep(60)"), profile=lambda stage: None
    )
    assert status == 1
    assert "out of time" in text
    assert "profile: passed" in text


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """Runs the command as on a GPU. Each suite only writes a record, in which triton is slower."""
    ran, path = [], tmp_path / "summary.md"

    def record(backend):
        median, share = {"cuda": (0.002, 93), "triton": (0.003, 62)}[backend]
        entry = {"case": "large", "name": "ours", "quartiles_s": {"both": [0, median]}}
        target = {"case": "large", "what": "bandwidth", "unit": "%", "measured": share}
        unmeasured = {"case": "large", "what": "over torch.compile", "verdict": "not measured"}
        return {
            "entries": [entry | {"backend": backend}],
            "targets": [target | {"verdict": "met" if share > 90 else "missed"}, unmeasured],
        }

    def run(stage, commands, **_):
        seconds = stage.deadline - time.monotonic()
        for name, command in commands.items():
            ran.append(Ran(stage.name, name, command, seconds, path.exists() and path.read_text()))
            if "bench" in command and "--untimed" not in command:
                text = json.dumps(record(stage.name.split("-")[0]))
                (stage.folder / f"{name}.json").write_text(text)

    monkeypatch.setattr(Stage, "run", run)
    monkeypatch.setattr(summary, "_answer", lambda *command: "a GPU")
    monkeypatch.setattr(stages, "SITE", tmp_path / "site")
    monkeypatch.setattr(stages, "WHEELS", tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def check(*arguments):
        ran.clear()
        assert gpu_check.main([*arguments, f"--out={tmp_path}"]) == 0
        return ran, path.read_text()

    return check


def test_a_default_run_times_what_matters_most_first_with_one_backend_to_a_process(dry_run):
    ran, _ = dry_run()
    timed = [each for each in ran if "bench" in each.command and each.stage != "build"]
    suites = ["fourier", "llama", "gated", "blocks", "bandwidth"]
    assert [each.name for each in timed] == [suite for suite in suites for _ in range(2)]
    assert len({each.stage for each in timed}) == len(timed)
    for each in timed:
        assert {f"--backend={each.stage.split('-')[0]}", "--no-compile"} <= set(each.command)
    assert [each.stage for each in ran[:2]] == ["triton-fourier", "build"]
    assert "| large | ours | 3 |" in ran[1].summary_before


def test_the_summary_has_this_runs_missed_targets_and_the_faster_backend(dry_run, monkeypatch):
    _, text = dry_run("gated")
    assert "| gated | targets: 1 met | targets: 1 missed | 1.500 |" in text
    assert "missed: large: bandwidth 62%" in text
    monkeypatch.setattr(Stage, "run", lambda *_: None)
    assert "| gated | targets: 1 met | not timed |  |" in dry_run("triton-gated")[1]


@pytest.mark.parametrize("stage", ["cuda-tests", "triton-bandwidth", "sanitize"])
def test_a_stage_alone_has_all_the_time_and_the_wheels(dry_run, tmp_path, stage):
    (tmp_path / "peer.whl").touch()
    (unpacking, first, *_), _ = dry_run(stage, "--minutes=10")
    assert str(tmp_path / "peer.whl") in unpacking.command
    assert first.stage == stage
    assert first.seconds > 590


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "lists no GPU"),
        (["test"], "STAGE must be among"),
        (["wheels", "build"], "wheels runs alone"),
        (["--minutes=nan"], "above 0"),
        (["--rehearse", "--out=a", "--archive=a/b.tar.gz"], "outside"),
    ],
)
def test_bad_arguments_are_named(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(summary, "gpus", lambda: "")
    with pytest.raises(SystemExit):
        gpu_check.main(arguments)
    assert message in capsys.readouterr().err
