"""Small data sets and made-up runs on disk, and the command line in this process."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fourier_act.cli import main
from fourier_act.curves.curve import Curve
from fourier_act.study import processes
from fourier_act.study.recipes import PRESETS
from fourier_act.study.runs import Epoch, Result, Run, Score
from fourier_act.study.settings import ActivationChoice, Settings


@pytest.fixture(autouse=True)
def on_the_cpu_by_default(monkeypatch):
    """Tests compare bits, which a GPU does not repeat."""
    monkeypatch.setattr(processes, "default_device", lambda: torch.device("cpu"))


def run(command):
    assert main(command.split()) == 0


def refusal(command, capsys):
    """The one line that a failing command ends with."""
    capsys.readouterr()
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert "Traceback" not in error
    assert error.splitlines()[-1].startswith("fourier-act: ")
    return error.splitlines()[-1]


def write_idx(path, values):
    header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
    content = header + values.astype(np.uint8).tobytes()
    Path(path).write_bytes(gzip.compress(content) if str(path).endswith(".gz") else content)


def idx_folder(folder="idx", train=50, test=11, size=28, suffix=".gz"):
    """Noise in ten classes, each brighter than the one before."""
    folder, generator = Path(folder), np.random.default_rng(0)
    folder.mkdir()
    for part, count in (("train", train), ("t10k", test)):
        labels = np.arange(count) % 10
        pixels = generator.integers(50, size=(count, size, size)) + 20 * labels[:, None, None]
        write_idx(folder / f"{part}-images-idx3-ubyte{suffix}", pixels)
        write_idx(folder / f"{part}-labels-idx1-ubyte{suffix}", labels)
    return folder


def image_folder(folder="images", **counts):
    """Two classes, in several sizes and modes. `counts` gives each part's images in a class."""
    generator = np.random.default_rng(0)
    kinds = [("RGB", "JPEG"), ("L", "jpg"), ("CMYK", "jpeg"), ("RGBA", "png"), ("P", "png")]
    for part, count in (counts or {"train": 3, "val": 1}).items():
        for label, name in enumerate(("cat", "dog")):
            Path(folder, part, name).mkdir(parents=True)
            for index in range(count):
                mode, suffix = kinds[(3 * label + index) % len(kinds)]
                pixels = generator.integers(128, size=(30 + 9 * index, 40, 3)) + 127 * label
                picture = Image.fromarray(pixels.astype(np.uint8)).convert(mode)
                picture.save(Path(folder, part, name, f"{part}{index}.{suffix}"))
    return Path(folder)


def _score(percent):
    return Score(loss=1 - percent / 100, accuracy=percent / 100, images=10_000)


def write_run(name, seed, best, folder=None, digest="same", rate=1e-3, frozen=False):
    """Two epochs, in which a0 goes to seed / 10. With no `best`, it has not finished."""
    written = Run(Path("runs", folder or f"{name}/{seed}"))
    written.folder.mkdir(parents=True)
    start = Curve.of((0, 0, 0, 1, 0), 1.0) if name == "fourier" else None
    settings = Settings(
        preset="vit-100k",
        recipe=PRESETS["vit-100k"].model_copy(update={"epochs": 2, "learning_rate": rate}),
        activation=ActivationChoice(name=name, start=start, frozen=frozen),
        label=name,
        seed=seed,
        precision="float32",
        data="digits",
        data_digest=digest,
        machine={"threads": seed},
    )
    written.write("settings.json", settings)
    epochs = [
        Epoch(
            epoch=epoch,
            train=_score(40 * epoch + seed),
            validation=_score(30 * epoch + 2 * seed),
            learning_rate=rate,
            coefficients=start and (epoch * seed / 20, 0, 0, 1, 0),
            seconds=1,
            data_seconds=0,
        )
        for epoch in range(1, 3 if best else 2)
    ]
    (written.folder / "metrics.jsonl").write_text("\n".join(map(Epoch.model_dump_json, epochs)))
    if best:
        scores = {"best": _score(best), "last": _score(best - seed * (name == "fourier"))}
        result = Result(**scores, best_epoch=1, parameters=1000, test_digest="same")
        written.write("result.json", result)
    return written


def weights(folder, name="last.pt"):
    return torch.load(Path(folder, name), weights_only=True)


def record(folder, name):
    return json.loads(Path(folder, name).read_bytes())


def metrics(folder):
    """Without the clock's readings."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_bytes().splitlines())
    return [{key: line[key] for key in line if not key.endswith("seconds")} for line in lines]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def assert_same_run(one, other):
    assert contents(one).keys() == contents(other).keys()
    for name in {"best.pt", "last.pt", "activations.pt"} & contents(one).keys():
        torch.testing.assert_close(weights(one, name), weights(other, name), rtol=0, atol=0)
    assert metrics(one) == metrics(other)
    for name in {"result.json", "curve.json"} & contents(one).keys():
        assert record(one, name) == record(other, name)
