"""`fourier-act train`: its options, its output and its folder."""

import re
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from PIL import Image
from support.paths import DOCS
from support.study import contents, idx_folder, image_folder, metrics, record, refusal, run, weights

import fourier_act as fa
from fourier_act.cli import main
from fourier_act.study import plots, processes, runs, training
from fourier_act.study.plots import save
from fourier_act.study.processes import default_device
from fourier_act.study.recipes import PRESETS
from fourier_act.study.sources import read_source

QUICK = "train --data idx --epochs 1"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plots, "save", lambda figure, path: None)  # It takes longer than a run.
    idx_folder()


def printed_row(label, text):
    return [float(number) for number in re.search(f"  {label} (.*)", text)[1].split()]


def coefficients(folder):
    return fa.FourierActivation.load(Path(folder, "curve.json")).coefficients.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_short_run_learns_reports_and_saves(backend, capsys, monkeypatch):
    monkeypatch.setattr(plots, "save", save)
    run("train --epochs 12")
    output, progress = capsys.readouterr()
    assert "12/12" in progress
    assert "Backend: cpu" in output
    assert "5 of them in one shared activation" in output
    assert int(re.search(r"\((\d+) of 360\)", output)[1]) > 0.85 * 360

    before, after = printed_row("before", output), printed_row("after", output)
    assert before == [0.7061, -0.7049, 0.0261, 1, -0.5]
    saved = coefficients("runs/digits-1")
    assert saved == pytest.approx(after, abs=5e-5)
    assert all(abs(new - old) > 1e-4 for new, old in zip(saved, before, strict=True))
    red, green, _, _ = imread("runs/digits-1/curve.png").reshape(-1, 4).T
    assert (red - green > 0.5).sum() > 1000  # the learned curve's pixels

    lines = metrics("runs/digits-1")
    assert [line["epoch"] for line in lines] == list(range(1, 13))
    assert lines[-1]["coefficients"] == saved
    assert lines[-1]["learning_rate"] == pytest.approx(2e-5, rel=0.01)


def test_runs_follow_the_seed_and_never_overwrite():
    for options in ("--seed 1", "--seed 2", "--seed 1 --out my/run"):
        run(f"{QUICK} {options}")
    first, second, third = map(coefficients, ("runs/idx-1", "runs/idx-2", "my/run"))
    assert first == third != second


def test_the_test_set_is_seen_only_at_the_end_by_the_best_and_the_last(monkeypatch):
    validation, seen = iter([(0.4, 1.0), (0.8, 1.0), (0.8, 0.5), (0.6, 0.1)]), []

    def evaluate(trainer, images):
        seen.append((len(images), trainer.model.head.weight.clone()))
        accuracy, loss = next(validation, (len(seen) / 100, 1.0))
        return runs.Score(loss=loss, accuracy=accuracy, images=len(images))

    monkeypatch.setattr(training.Trainer, "evaluate", evaluate)
    run("train --data idx --epochs 4 --activation gelu --out run")
    counts, heads = zip(*seen, strict=True)
    assert counts == (5, 5, 5, 5, 11, 11)
    result = record("run", "result.json")
    assert result["best_epoch"] == 3
    assert not torch.equal(heads[2], heads[3])
    for name, epoch in (("best", 3), ("last", 4)):
        tested = heads[round(100 * result[name]["accuracy"]) - 1]
        assert torch.equal(tested, heads[epoch - 1])
        assert torch.equal(tested, weights("run", f"{name}.pt")["head.weight"])


def test_a_curve_is_transferred_frozen_or_not():
    run(f"{QUICK} --out source")
    run(f"{QUICK} --out frozen --curve source/curve.json --freeze")
    run(f"{QUICK} --out tuned --curve source/best.pt")
    run(f"{QUICK} --out published --curve imagenet --freeze")
    assert coefficients("frozen") == coefficients("source") != coefficients("tuned")
    assert coefficients("published") == fa.FourierActivation.pretrained().coefficients.tolist()
    start = record("tuned", "settings.json")["activation"]["start"]
    assert start["coefficients"] == coefficients("source")
    for name, label, parameters in (
        ("frozen", "frozen source curve", 105_098),
        ("tuned", "source curve", 105_103),
    ):
        assert record(name, "settings.json")["label"] == label
        assert record(name, "result.json")["parameters"] == parameters


@pytest.mark.parametrize("name", ["vit-3m", "vit-22m", "vit-304m"])
def test_each_published_curve_goes_by_its_presets_name(name):
    run(f"{QUICK} --out run --curve {name} --freeze")
    assert coefficients("run") == fa.FourierActivation.pretrained(name).coefficients.tolist()
    assert record("run", "settings.json")["label"] == f"frozen {name} curve"


def test_a_config_file_selects_the_activation_and_is_not_needed_again():
    config = Path("config.yaml")
    config.write_text("model: {ffn_activation: RAF, ffn_activation_config: {raf_degrees: [3, 2]}}")
    run(f"{QUICK} --config config.yaml --out raf")
    assert weights("raf")["blocks.1.mlp.act.numerator"].shape == (4,)
    config.write_text(
        "ffn_activation: fourier\nffn_activation_config: {fourier_harmonics: 3, fourier_omega: 0.5}"
    )
    run(f"{QUICK} --config config.yaml --out fourier")
    curve = fa.FourierActivation.load("fourier/curve.json")
    assert (curve.harmonics, curve.omega) == (3, 0.5)
    config.unlink()
    for folder in ("raf", "fourier"):
        Path(folder, "result.json").unlink()
        run(f"train --resume {folder}")


def test_the_manuals_example_brings_a_model_back():
    run("train --epochs 2")
    manual = (DOCS / "study.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    test = read_source("digits").test
    answers = names["model"](torch.tensor(test.items)[:, None] / 255).argmax(1).numpy()
    accuracy = record("runs/digits-1", "result.json")["best"]["accuracy"]
    assert (answers == test.labels).mean() == pytest.approx(accuracy)


def test_bfloat16_is_autocast_over_float32_weights():
    for precision in ("float32", "bfloat16"):
        run(f"train --data idx --epochs 2 --precision {precision} --out {precision}")
    assert {tensor.dtype for tensor in weights("bfloat16").values()} == {torch.float32}
    exact, rounded = (metrics(name)[-1]["train"]["loss"] for name in ("float32", "bfloat16"))
    assert 0 < abs(exact - rounded) < 0.02


def test_vit_3m_takes_real_steps_from_an_image_folder():
    image_folder(train=2, val=1)
    options = "--epochs 1 --batch-size 1 --validation 2 --workers 0"
    run(f"train --data images {options} --out run")
    (line,) = metrics("run")
    assert line["train"]["images"] == 2
    assert (
        line["coefficients"]
        != record("run", "settings.json")["activation"]["start"]["coefficients"]
    )
    assert weights("run")["head.weight"].shape == (2, 192)
    assert weights("run")["patch_embed.proj.bias"].all()  # It started at zero.
    for checkpoint in Path("run").glob("*.pt"):
        checkpoint.unlink()  # pytest keeps its folders, and these are large.


@pytest.mark.parametrize(
    ("options", "mode", "patch", "patches"),
    [
        ("--preset vit-100k --image-size 64 --patch-size 8", "RGB", (3, 8, 8), 64),
        ("--preset vit-100k --grey", "RGB", (1, 4, 4), 49),
        ("--preset vit-100k --image-size 12", "L", (1, 4, 4), 9),
        ("--image-size 32 --grey", "RGB", (1, 16, 16), 4),
    ],
)
def test_photos_take_the_size_that_is_asked_for_and_keep_their_colour(
    options, mode, patch, patches
):
    for path in image_folder(flat=5).glob("flat/*/*"):
        with Image.open(path) as picture:
            picture.convert(mode).save(path)
    run(f"train --data images/flat {options} --activation gelu --epochs 1 --workers 0 --out run")
    state = weights("run")
    assert state["patch_embed.proj.weight"].shape[1:] == patch
    assert state["pos_embed"].shape[1] == patches + 1
    run("train --resume run")
    for checkpoint in Path("run").glob("*.pt"):
        checkpoint.unlink()


@pytest.mark.parametrize(
    ("gpus", "local", "device"), [(0, 1, "cpu"), (1, 1, "cuda"), (2, 2, "cuda"), (1, 2, "cpu")]
)
def test_the_default_is_the_gpu_if_each_process_can_have_one(gpus, local, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
    assert default_device() == torch.device(device)


def test_a_run_that_began_on_the_cpu_resumes_there(monkeypatch, capsys):
    monkeypatch.setattr(processes, "default_device", lambda: torch.device("cuda"))
    run(f"{QUICK} --activation gelu --device cpu --out run")
    Path("run/result.json").unlink()
    run("train --resume run")
    assert capsys.readouterr().out.count(", on cpu,") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(processes, "default_device", default_device)
    run("train --epochs 12 --precision bfloat16 --out run")
    assert re.search("Backend: (cuda|triton), on cuda", capsys.readouterr().out)
    assert record("run", "result.json")["best"]["accuracy"] > 0.85


@pytest.mark.parametrize("resume", ["", "--resume"])
@pytest.mark.parametrize("out", ["old", "old/curve.json", "old/curve.json/below"])
def test_a_folder_that_is_in_use_is_refused_before_training(out, resume, capsys):
    Path("old").mkdir()
    Path("old/curve.json").write_text("kept")
    assert out in refusal(f"train --out {out} {resume}", capsys)
    assert [path.read_text() for path in Path("old").iterdir()] == ["kept"]


def test_an_existing_run_is_never_changed(capsys):
    run(f"{QUICK} --activation gelu --out run")
    before = contents("run")
    for command, message in {
        f"{QUICK} --activation gelu --out run": "holds a run already",
        "train --resume run --epochs 2": "recipe.epochs is 1 in one and 2",
        "train --resume run --activation relu": "gelu in one and relu",
        "train --resume run --image-size 32": "recipe.size is 28 in one and 32",
        "train --resume run --seed 3": "seed is 0 in one and 3",
        "train --resume run --data digits": "data_digest",
        "train --resume run --out other": "its own folder",
    }.items():
        assert message in refusal(command, capsys)
    with runs.claim(Path("run"), "", resume=True):
        assert "another process" in refusal("train --resume run", capsys)
    run("train --resume run")
    assert "finished already" in capsys.readouterr().out
    assert contents("run") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--activation gelo", "gelu"),
        ("--activation gelu --freeze", "gelu has no parameters"),
        ("--config missing.yaml", "missing.yaml"),
        ("--curve missing.json", "missing.json"),
        ("--curve idx/t10k-labels-idx1-ubyte.gz", "cannot load a curve from idx/"),
        ("--curve channels.json", "one for each channel"),
        ("--data missing", "missing"),
        ("--data .", "must hold IDX files"),
        ("--preset vit-100k", "needs --data"),
        ("--data idx --validation 50", "cannot hold out 50 of 50"),
        ("--data idx --batch-size 46", "--batch-size must be from 1"),
        ("--data idx --image-size 30", "multiple of --patch-size, from 1 to 64 times it; got 30"),
        ("--data idx --image-size 260", "from 1 to 64 times it; got 260 and 4"),
        ("--resume", "needs a run's folder"),
        ("--resume missing", "missing is not a run"),
    ],
)
def test_a_faulty_command_says_why_and_leaves_no_run(options, message, capsys):
    fa.FourierActivation(channels=256).save("channels.json")
    assert message in refusal(f"train {options}", capsys)
    assert not list(Path().glob("runs/*"))
    assert not Path("missing").exists()


def test_a_run_that_diverges_stops(capsys):
    fa.FourierActivation(init=[3e38] * 5).save("huge.json")
    assert "not finite in epoch 1" in refusal(f"{QUICK} --curve huge.json", capsys)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--epochs", "0"),
        ("--epochs", "many"),
        ("--seed", "-1"),
        ("--learning-rate", "nan"),
        ("--dropout", "1"),
        ("--preset", "vit-1b"),
        ("--label", " "),
        ("--data", ""),
        ("--device", "gpu"),
        ("--device", "cuda:99"),
        ("--device", "meta"),
    ],
)
def test_a_bad_option_is_named(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", option, value])
    assert f"argument {option}" in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", ["train", "compare runs", "plot runs"])
def test_a_missing_extra_is_one_line_with_the_remedy(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    line = refusal(command, capsys)
    assert "scikit-learn" in line
    assert 'pip install ".[train]"' in line
    assert not Path("runs").exists()


def test_the_learning_rate_warms_up_for_five_epochs_and_falls_to_one_percent():
    steps = (0, 9, 10, 105, 200)
    factors = [training.rate_factor(PRESETS["vit-100k"], 200, step) for step in steps]
    assert factors == pytest.approx([0.1, 1, 1, 0.505, 0.01])
