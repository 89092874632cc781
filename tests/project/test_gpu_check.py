"""scripts/gpu_check.py: what it keeps when stages fail, and what it says of the benchmarks."""

import json
import signal
import sys
import tarfile

import pytest

import gpu_check


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command with these functions as its stages, and gives its status and summary."""
    monkeypatch.setattr(gpu_check, "_answer", lambda *command: "")
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, **stages):
        for name, stage in stages.items():
            monkeypatch.setitem(gpu_check.STAGES, name, stage)
        status = gpu_check.main([*stages, *arguments, "--rehearse", f"--out={tmp_path / 'out'}"])
        return status, (tmp_path / "out/summary.md").read_text(encoding="utf-8")

    return run


def python(code):
    return lambda stage: stage.run({"program": [sys.executable, "-c", code]})


def test_a_failing_stage_loses_nothing_of_the_others(check, tmp_path):
    archive = tmp_path / "sent/results.tar.gz"
    assert check(build=python("print('3 passed in 1s')"))[0] == 0
    status, summary = check(
        f"--archive={archive}",
        sanitize=lambda stage: stage.run({"tool": [str(tmp_path / "absent")]}),
        bench=python("raise SystemExit('no luck')"),
        profile=python(""),
    )
    assert status == 1
    for expected in ("build: passed", "3 passed", "sanitize: FAILED", "absent", "no luck"):
        assert expected in summary
    assert "profile: passed" in summary
    with tarfile.open(archive) as packed:
        assert packed.extractfile("out/summary.md").read().decode() == summary
        assert "out/logs/build.program.log" in packed.getnames()


def test_a_stage_that_hangs_is_stopped_and_the_next_one_runs(check):
    status, summary = check(
        "--minutes=0.05", build=python("import time; time.sleep(60)"), bench=lambda stage: None
    )
    assert status == 1
    assert "out of time" in summary
    assert "bench: passed" in summary


def test_the_summary_has_this_runs_missed_targets_and_the_faster_backend(check, monkeypatch):
    def entry(backend, median):
        return {"case": "a", "name": "b", "backend": backend, "quartiles_s": {"both": [0, median]}}

    target = {"case": "large", "what": "bandwidth", "unit": "%"}
    record = {
        "entries": [entry("cuda", 2), entry("triton", 3)],
        "targets": [
            {**target, "backend": "cuda", "measured": 93.0, "verdict": "met"},
            {**target, "backend": "triton", "measured": 62.0, "verdict": "missed"},
        ],
    }

    def write(stage, commands):
        gpu_check.time.sleep(0.02)  # a file's clock is coarser than Python's
        (stage.options.out / "gated.json").write_text(json.dumps(record))

    monkeypatch.setattr(gpu_check.Stage, "run", write)
    summary = check(bench=gpu_check.bench)[1]
    assert "cuda meets 1 of 1 targets; triton meets 0 of 1 targets; triton takes 1.500x" in summary
    assert "missed on triton: large: bandwidth 62%" in summary
    monkeypatch.setattr(gpu_check.Stage, "run", lambda *_: None)
    assert "meets" not in check(bench=gpu_check.bench)[1]


def test_what_matters_most_is_timed_first_and_published_at_once(tmp_path, monkeypatch):
    entry = {"case": "large", "name": "nn.GELU", "quartiles_s": {"both": [0, 0.00025]}}
    summary, ran = tmp_path / "summary.md", []

    def run(stage, commands, **_):
        for name, command in commands.items():
            ran.append((stage.name, name, command, summary.exists() and summary.read_text()))
            if "bench" in command:
                gpu_check.time.sleep(0.02)  # a file's clock is coarser than Python's
                folder = tmp_path / stage.name / "partial"
                folder.mkdir(parents=True, exist_ok=True)
                record = {"entries": [entry | {"case": name}], "targets": []}
                (folder / f"{name}.json").write_text(json.dumps(record))

    monkeypatch.setattr(gpu_check.Stage, "run", run)
    monkeypatch.setattr(gpu_check, "_answer", lambda *command: "a GPU")
    monkeypatch.setattr(gpu_check, "WHEELS", tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert gpu_check.main([f"--out={tmp_path}"]) == 0

    assert [each[:2] for each in ran[:2]] == [("glance", "fourier"), ("build", "compile")]
    assert "| fourier | nn.GELU |  | 0.25 |" in ran[1][3]
    timed = [each for each in ran if each[0] == "headlines"]
    assert [name for _, name, *_ in timed] == ["fourier", "blocks", "patched"]
    assert "| blocks | nn.GELU |" in timed[-1][3]
    assert ran.index(timed[-1]) < [name for _, name, *_ in ran].index("pytest")
    for _, _, command, _ in [ran[0], *timed]:
        assert "--no-compile" in command
        assert not any(word.startswith("--jobs") for word in command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "lists no GPU"),
        (["test"], "STAGE must be among"),
        (["--minutes=nan"], "above 0"),
        (["--rehearse", "--out=a", "--archive=a/b.tar.gz"], "outside"),
    ],
)
def test_bad_arguments_are_named(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "gpus", lambda: "")
    with pytest.raises(SystemExit):
        gpu_check.main(arguments)
    assert message in capsys.readouterr().err
