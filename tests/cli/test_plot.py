"""`fourier-act plot`, and what is drawn in the study's pictures."""

from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib import rc_context
from matplotlib.colors import to_hex
from matplotlib.image import imread
from support.study import idx_folder, record, refusal, run, weights, write_run

import fourier_act as fa
from fourier_act.plotting.learned import learned
from fourier_act.study import plots
from fourier_act.study.model import bare_activations
from fourier_act.study.progress import Progress, read_progress
from fourier_act.study.recipes import PRESETS
from fourier_act.study.settings import ActivationChoice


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
    progress = read_progress(write_run("fourier", 2, 80))
    left, middle, right, _ = plots.evolution(progress, "fourier", "title").axes
    assert middle.lines[-1].get_ydata() == pytest.approx(0.2)
    _, *drawn = left.lines
    for line, a0 in zip(drawn, (0.1, 0.2, 0), strict=True):
        x, y = line.get_xydata().T
        assert y == pytest.approx(a0 + np.sin(x), abs=1e-6)
    paths = {line.get_label(): line.get_ydata().tolist() for line in right.lines}
    assert list(paths) == ["a0", "a1", "a2", "b1", "b2"]
    assert paths["a0"] + paths["b1"] == pytest.approx([0, 0.1, 0.2, 0, 0, 0])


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
    sines = [[learned(fa.FourierActivation(1, omega, (0, 0, 1)))] for omega in (1, 2, 0.5)]
    groups = [plots.Lines("silu", "fast", sines[:2]), plots.Lines("relu", "slow", sines[2:])]
    (axes,) = plots.final_curves(groups).axes
    _, *drawn = axes.lines
    for line, omega in zip(drawn, (1, 2, 0.5), strict=True):
        x, y = line.get_xydata().T
        assert [x[0], x[-1]] == pytest.approx([-2 * np.pi, 2 * np.pi])
        assert y == pytest.approx(np.sin(omega * x), abs=1e-5)
    assert drawn[0].get_color() == drawn[1].get_color() != drawn[2].get_color()


def test_of_many_harmonics_all_are_drawn_and_the_first_are_named():
    model = bare_activations(
        PRESETS["digits"], ActivationChoice(name="fourier", keys={"fourier_harmonics": 21})
    )
    states = {n: {"blocks.0.mlp.act.coefficients": torch.arange(43.0) * (n + 1)} for n in (0, 1)}
    axes = plots.evolution(Progress(model, states), "fourier", "title").axes[2]
    assert [line.get_ydata()[1] for line in axes.lines[:-1]] == list(range(43))
    lines, names = axes.get_legend_handles_labels()
    assert names == ["a0", "a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4", "others"]
    assert lines[5].get_ydata()[1] == 22
    assert len({line.get_color() for line in lines}) == 10


def test_a_label_is_drawn_as_it_is_written():
    label, curves = r"_my $\nonsense$", [[learned(fa.FourierActivation())]]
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
    gelu, trained = drawn["training"]
    dotted, final, from_file = drawn["final-curves"]
    (epoch,) = (lines[-2] for picture, lines in drawn.items() if picture.endswith("ours"))
    lines = (trained, final, from_file, epoch, drawn["curve-ours.curve.json"][0])
    assert len({to_hex(line.get_color()) for line in lines}) == 1
    assert dotted.get_color() == gelu.get_color() != trained.get_color()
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


def test_a_residual_file_is_drawn_on_its_base_or_says_that_it_lacks_one(drawn):
    curve = fa.FourierActivation(1, 1.0, [0, 0, 1], base="relu")
    curve.save("curve.json")
    torch.save(curve.state_dict(), "m.pt")
    run("plot curve.json m.pt")
    _, whole, series = drawn["final-curves"]
    x = whole.get_xdata()
    assert whole.get_ydata() == pytest.approx(np.maximum(x, 0) + np.sin(x))
    assert series.get_ydata() == pytest.approx(np.sin(x))
    assert series.get_label() == "m.pt (without the base)"
    assert drawn["curve-m.pt"][0].axes.get_title() == "What it adds to its base"


def slopes(state):
    return torch.stack([state[f"blocks.{block}.mlp.act.weight"] for block in (0, 1)])


def test_another_learnable_activation_is_logged_and_drawn(drawn):
    run(f"train --data {idx_folder()} --activation prelu --epochs 2 --learning-rate 0.1 --out run")
    log, last = weights("run", "activations.pt"), slopes(weights("run"))
    assert list(log) == [1, 2]
    assert torch.equal(slopes(log[2]), last)
    assert not torch.equal(slopes(log[1]), last)
    assert drawn["curve"][0].figure.axes[2].lines  # the inputs, beside the curves

    Path("run/best.pt").write_bytes(Path("run/last.pt").read_bytes())
    run("plot run run/best.pt")
    _, *by_epoch, start = drawn["curve-run"]
    means = [slopes(log[1]).mean(), last.mean(), 0.25, last.mean(), last.mean()]
    for line, slope in zip([*by_epoch, start, *drawn["final-curves"][1:]], means, strict=True):
        x, y = line.get_xydata().T
        assert y == pytest.approx(np.where(x > 0, x, float(slope) * x), abs=1e-6)
    (weight,) = start.figure.axes[2].lines
    assert weight.get_ydata() == pytest.approx(
        [0, *(float(each) - 0.25 for each in means[:2])], abs=1e-6
    )

    Path("run/activations.pt").unlink()  # as in a run of release 0.1
    run("plot run")
    assert drawn["curve-run"][1].get_ydata() == pytest.approx(by_epoch[-1].get_ydata())


@pytest.mark.parametrize(
    ("config", "names", "activations"),
    [
        (
            "raf, ffn_activation_config: {raf_degrees: [1, 1]}",
            "numerator[0] numerator[1] denominator[0]",
            2,
        ),
        ("fourier, ffn_activation_config: {fourier_base: relu}", "a0 a1 a2 b1 b2", 1),
        ("fourier, ffn_activation_config: {fourier_learn_omega: true}", "a0 a1 a2 b1 b2 omega", 1),
        ("fourier, ffn_activation_config: {fourier_per_channel: true}", "a0 a1 a2 b1 b2", 2),
    ],
)
def test_each_kind_of_curve_is_drawn_as_it_was_trained(config, names, activations, drawn):
    Path("config.yaml").write_text(f"{{ffn_activation: {config}}}")
    run(f"train --data {idx_folder()} --config config.yaml --epochs 2 --out run")
    run("plot run")
    built = [fa.get_activation(fa.load_config("config.yaml"), 256) for _ in range(activations)]
    x, y = drawn["final-curves"][1].get_xydata().T
    expected = 0
    for block, module in enumerate(built):
        prefix = f"blocks.{block}.mlp.act."
        module.load_state_dict(
            {
                key.removeprefix(prefix): each
                for key, each in weights("run").items()
                if prefix in key
            }
        )
        expected += module(torch.tensor(x).float()[:, None].repeat(1, 256)).mean(1) / activations
    assert y == pytest.approx(expected.detach().numpy(), abs=1e-5)
    parameters = drawn["curve-run"][0].figure.axes[2]
    assert parameters.get_legend_handles_labels()[1] == names.split()
    assert all(line.get_ydata()[-1] for line in parameters.lines)


def test_a_residual_curve_keeps_its_base_from_file_to_run_to_file(drawn):
    fa.FourierActivation(1, 0.5, base=fa.LeakyReLU(0.5)).save("start.json")
    run(f"train --data {idx_folder()} --curve start.json --epochs 1 --out run")
    trained = fa.FourierActivation.load("run/curve.json")
    assert trained.base.slope == 0.5
    stored = weights("run")["blocks.1.mlp.act.residual_coefficients"]
    assert stored.any()
    assert torch.equal(trained.coefficients, stored)
    assert record("run", "settings.json")["activation"]["start"]["base"]["name"] == "leaky_relu"


@pytest.mark.parametrize("content", [{1: {}}, {1: {"blocks.0.mlp.act.weight": 1}}, [], b"PK"])
def test_a_damaged_log_is_named(content, capsys):
    log = write_run("prelu", 1, 80).folder / "activations.pt"
    log.write_bytes(content) if isinstance(content, bytes) else torch.save(content, log)
    assert "activations.pt is damaged" in refusal("plot runs", capsys)


def test_a_file_without_a_curve_is_refused_before_anything_is_drawn(capsys):
    write_run("fourier", 1, 80)
    Path("notes.txt").write_text("no curve")
    assert "cannot load a curve from notes.txt" in refusal("plot runs notes.txt", capsys)
    assert "absent.json is not a run, a curve file" in refusal("plot absent.json", capsys)
    assert not Path("figures").exists()


def test_runs_without_a_curve_are_refused(capsys):
    write_run("gelu", 1, 80)
    assert "learnable activation" in refusal("plot runs", capsys)
    assert not Path("figures").exists()
