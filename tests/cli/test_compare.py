"""`fourier-act compare`, on run folders whose numbers are known."""

import json
import math
import shutil
from pathlib import Path

import pytest
from matplotlib.image import imread
from support.paths import DATA
from support.study import idx_folder, metrics, record, refusal, run, write_run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tables(text):
    """By the first word of their heading, and then by first cell."""
    found = {}
    for line in text.splitlines():
        if line.startswith("|"):
            first, *cells = (cell.strip() for cell in line.strip("|").split("|"))
            found[next(reversed(found))][first] = cells
        elif line:
            found[line.split()[0]] = {}
    return found


def test_runs_are_paired_by_seed(capsys):
    for seed, percent in {1: 80, 2: 85, 3: 90, 10: 65}.items():
        write_run("gelu", seed, percent)
    for folder, seed, percent in (("a", 3, 96), ("b", 1, 81), ("c", 2, 87), ("d", 10, None)):
        write_run("fourier", seed, percent, folder)
    run("compare runs runs/gelu/1")
    text = capsys.readouterr().out
    found = tables(text)
    assert found["Test"]["gelu"] == ["1,000", "4", "80.00 ± 10.80", "80.00 ± 10.80"]
    assert found["Test"]["fourier"] == ["1,000", "3", "88.00 ± 7.55", "86.00 ± 6.56"]
    assert found["Each"]["3"] == ["90.00", "96.00 (+6.00)"]
    assert found["Each"]["10"] == ["65.00", ""]
    # The gaps are 1, 2 and 6. With two degrees of freedom, Student's t has a closed form.
    t = 3 / math.sqrt(7 / 3)
    p = 1 - t / math.sqrt(2 + t * t)
    expected = ["3", "+3.00 ± 2.65", "-3.57 to +9.57", f"{t:.2f}", f"{p:#.2g}"]
    assert found["Points"]["fourier"] == expected
    a0 = [found["Final"][row][0] for row in ("3", "Mean", "Deviation", "Range", "Start")]
    assert list(map(float, a0)) == [0.3, 0.2, 0.1, 0.2, 0]
    assert "No test" not in text
    assert "runs/d is left out: it has not finished" in text
    assert Path("figures/comparison.md").read_text(encoding="utf-8") == text
    assert imread("figures/training.png").std() > 0.05

    run("compare runs --baseline fourier --checkpoint last --out other --format svg")
    assert tables(capsys.readouterr().out)["Points"]["gelu"][1] == "-1.00 ± 1.73"
    assert Path("other/training.svg").exists()


@pytest.mark.parametrize(
    ("seeds", "gap", "reason"),
    [
        ([1], "+0.10", "one seed in common, so the gap may be chance"),
        ([1, 2], "+0.10 ± 0.00", "the same gap at every seed"),
        ([7, 8], "n/a", "no seed in common"),
    ],
)
def test_no_test_is_made_up_where_there_is_none(seeds, gap, reason, capsys):
    for seed in (1, 2):
        write_run("gelu", seed, 80.2 + 7.1 * seed)
    for seed in seeds:
        write_run("relu", seed, 80.3 + 7.1 * (seed % 5), rate=0.5)
    run("compare runs --format svg")
    text = capsys.readouterr().out
    assert tables(text)["Points"]["relu"][1:] == [gap, "n/a", "n/a", "n/a"]
    assert f"No test of relu against gelu: {reason}." in text
    assert "differ in more than the activation: recipe.learning_rate" in text


@pytest.mark.parametrize(
    ("other", "command", "message"),
    [
        ({"name": "gelu", "seed": 1}, "compare runs", "both gelu with seed 1"),
        ({"name": "gelu", "seed": 2, "rate": 0.5}, "compare runs", "recipe.learning_rate is"),
        ({"name": "relu", "seed": 1, "digest": "other"}, "compare runs", "the same images"),
        ({"name": "relu", "seed": 1}, "compare runs --baseline silu", "['gelu', 'relu']"),
        ({"name": "relu", "seed": 1}, "compare runs missing", "missing is not a run"),
        ({"name": "relu", "seed": 1, "best": None}, "compare runs/other", "has finished"),
    ],
)
def test_what_cannot_be_compared_is_refused(other, command, message, capsys):
    write_run("gelu", 1, 80)
    write_run(**{"best": 81, "folder": "other"} | other)
    assert message in refusal(command, capsys)
    assert not Path("figures").exists()


def test_real_runs_of_one_seed_are_compared_without_a_spread(capsys):
    idx_folder()
    for name in ("gelu", "fourier"):
        run(f"train --data idx --epochs 1 --activation {name}")
    capsys.readouterr()
    run("compare runs")
    text = capsys.readouterr().out
    found = tables(text)
    assert text.startswith("Test accuracy in % (vit-100k on idx, ")
    assert "±" not in text
    assert "may be chance" in text
    assert list(found["Final"])[2:] == ["0", "Start"]
    assert [found["Test"][name][0] for name in ("gelu", "fourier")] == ["105,098", "105,103"]
    assert found["Points"]["fourier"][0] == "1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_label_may_be_changed_in_any_editor_and_stays_text(encoding, capsys):
    write_run("gelu", 1, 80)
    path = write_run("relu", 1, 81).folder / "settings.json"
    settings = record(path.parent, path.name) | {"label": "<b>|*é*\n_my_relu"}
    text = json.dumps(settings, indent=2, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    run("compare runs --format svg")
    assert r"| \<b\>\|\*é\* \_my_relu | 1,000 " in capsys.readouterr().out
    path.write_text(text[:-1], encoding)
    assert "settings.json: it is not valid JSON" in refusal("compare runs", capsys)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_earlier_releases_runs_still_resume_and_compare(capsys, release):
    """Never write these folders again: they stand for the runs that users have kept."""
    shutil.copytree(DATA / f"runs-{release}", "runs")
    (first,) = metrics("runs/stopped")
    run("train --resume runs/stopped")
    assert "Resuming runs/stopped after epoch 1" in capsys.readouterr().out
    assert metrics("runs/stopped")[0] == first
    assert metrics("runs/stopped")[1]["train"]["loss"] < first["train"]["loss"]
    run("compare runs --format svg")
    assert tables(capsys.readouterr().out)["Points"]["fourier"][0] == "1"
