"""`fourier-act plot`, and what is drawn in the study's pictures."""

from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import rc_context
from matplotlib.colors import to_hex
from matplotlib.image import imread
from support.study import refusal, run, write_run

import fourier_act as fa
from fourier_act.curves.curve import Curve
from fourier_act.study import plots


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_band_is_one_deviation_about_the_mean():
    histories = [write_run("gelu", seed, 80).history() for seed in (1, 2, 3)]
    loss, accuracy = plots.training_curves({"$gelu": histories}).axes
    assert loss.lines[0].get_ydata() == pytest.approx([0.58, 0.18])
    assert accuracy.lines[0].get_ydata() == pytest.approx([34, 64])
    band = accuracy.collections[0].get_paths()[0].vertices
    assert np.unique(band[:, 1].round(6)).tolist() == [32, 36, 62, 66]


def test_the_pictures_show_each_epochs_curve_and_the_coefficients_changes():
    curves = write_run("fourier", 2, 80).curves()
    left, right, _ = plots.evolution(curves, "fourier", "title").axes
    _, *drawn = left.lines
    for line, a0 in zip(drawn, (0.1, 0.2, 0), strict=True):
        x, y = line.get_xydata().T
        assert y == pytest.approx(a0 + np.sin(x), abs=1e-6)
    paths = {line.get_label(): line.get_ydata().tolist() for line in right.lines}
    assert list(paths) == ["a0", "a1", "a2", "b1", "b2"]
    assert (paths["a0"], paths["b1"]) == ([0, 0.1, 0.2], [0, 0, 0])


def test_plot_draws_unfinished_runs_too_and_keeps_namesakes_apart(capsys):
    write_run("fourier", 1, 80, "a/run")
    write_run("fourier", 2, None, "b/run")
    write_run("fourier", 3, 80, "frozen", frozen=True)
    write_run("gelu", 1, 80)
    run("plot runs --format svg")
    assert "Left out runs/gelu/1" in capsys.readouterr().out
    names = sorted(path.name for path in Path("figures").iterdir())
    assert names == ["curve-a.run.svg", "curve-b.run.svg", "final-curves.svg"]
    legend = Path("figures/final-curves.svg").read_text("utf-8")
    assert "fourier at epoch 1 (1 run)" in legend
    assert "fourier (2 runs)" in legend  # The frozen run is there, and has no picture of its own.


def test_final_curves_have_a_colour_for_each_label_and_span_the_longest_period():
    sines = [Curve.of((0, 0, 1), omega) for omega in (1, 2, 0.5)]
    groups = [plots.Lines("silu", "fast", sines[:2]), plots.Lines("relu", "slow", sines[2:])]
    (axes,) = plots.final_curves(groups).axes
    _, *drawn = axes.lines
    for line, curve in zip(drawn, sines, strict=True):
        x, y = line.get_xydata().T
        assert [x[0], x[-1]] == pytest.approx([-2 * np.pi, 2 * np.pi])
        assert y == pytest.approx(np.sin(curve.omega * x), abs=1e-5)
    assert drawn[0].get_color() == drawn[1].get_color() != drawn[2].get_color()


def test_of_many_harmonics_all_are_drawn_and_the_first_are_named():
    curves = [Curve.of(np.arange(43) * step, 1) for step in (1, 2)]
    axes = plots.evolution(curves, "fourier", "title").axes[1]
    assert [line.get_ydata()[1] for line in axes.lines] == list(range(43))
    lines, names = axes.get_legend_handles_labels()
    assert names == ["a0", "a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4", "others"]
    assert lines[5].get_ydata()[1] == 22
    assert len({line.get_color() for line in lines}) == 10


def test_a_label_is_drawn_as_it_is_written():
    label, curves = r"_my $\nonsense$", [Curve.of((0, 0, 1), 1)]
    figure = plots.final_curves([plots.Lines(label, label, curves)])
    with rc_context({"svg.fonttype": "none"}):
        plots.save(figure, Path("picture.svg"))
    assert f"{label}</text>" in Path("picture.svg").read_text("utf-8")


def test_one_run_is_drawn_as_png_or_pdf():
    write_run("fourier", 1, 80, "only")
    run("plot runs/only")
    assert imread("figures/curve-only.png").std() > 0.05
    run("plot runs --format pdf --out my/folder")
    assert Path("my/folder/final-curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.fixture
def drawn(monkeypatch):
    """The lines of each picture that is saved, by the picture's name."""
    pictures = {}
    monkeypatch.setattr(
        plots, "save", lambda figure, path: pictures.update({path.stem: figure.axes[0].lines})
    )
    return pictures


@pytest.mark.parametrize("name", ["fourier", "my own"])
def test_an_activation_has_one_colour_in_every_picture(name, drawn):
    write_run("gelu", 1, 80)
    ours = write_run("fourier", 1, 80, "ours")
    ours.write("settings.json", ours.settings().model_copy(update={"label": name}))
    fa.FourierActivation().save(ours.folder / "curve.json")
    run("compare runs")
    run("plot runs runs/ours/curve.json")
    gelu, learned = drawn["training"]
    dotted, final, from_file = drawn["final-curves"]
    after = plots.start_and_end(ours.curves(), name).axes[0].lines[-1]
    lines = (learned, final, from_file, drawn["curve-ours"][-2], after)
    assert len({to_hex(line.get_color()) for line in lines}) == 1
    assert dotted.get_color() == gelu.get_color() != learned.get_color()
    assert final.get_linestyle() != from_file.get_linestyle()


def test_curve_files_and_checkpoints_are_drawn_without_a_run(drawn):
    fa.FourierActivation(1, 2.0, [1, 0, 1]).save("one.json")
    fa.FourierActivation(channels=100).save("wide.json")
    rows = {"a": [2.0, 0, 1], "b": [2.0, 0, 1], "c": [3.0, 0, 1]}
    torch.save({f"{name}.coefficients": torch.tensor(row) for name, row in rows.items()}, "m.pt")
    run("plot one.json m.pt wide.json")
    _, *lines = drawn["final-curves"]
    for line, a0, omega in zip(lines, (1, 2, 3), (2, 1, 1), strict=False):
        x, y = line.get_xydata().T
        assert y == pytest.approx(a0 + np.sin(omega * x), abs=1e-5)
    legend = lines[0].axes.get_legend_handles_labels()[1]
    assert legend == ["GELU", "one.json", "m.pt (2 curves)", "wide.json (64 of 100 curves)"]


def test_a_file_without_a_curve_is_refused_before_anything_is_drawn(capsys):
    write_run("fourier", 1, 80)
    Path("notes.txt").write_text("no curve")
    assert "cannot load a curve from notes.txt" in refusal("plot runs notes.txt", capsys)
    assert "absent.json is not a run, a curve file" in refusal("plot absent.json", capsys)
    assert not Path("figures").exists()


def test_runs_without_a_curve_are_refused(capsys):
    write_run("gelu", 1, 80)
    assert "Fourier activation" in refusal("plot runs", capsys)
    assert not Path("figures").exists()
