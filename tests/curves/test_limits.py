"""Files that are huge, or that expand without end, are refused quickly and in few words."""

import gzip
import json
import os
import pickle
import re
import resource
import signal
import struct
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.study import idx_folder, image_folder, write_run

import fourier_act as fa
from fourier_act.curves import files
from fourier_act.study.errors import StudyError
from fourier_act.study.sources import read_source

load = fa.FourierActivation.load
CURVE = {"K": 1, "w": 1, "a0": 0, "a": [1], "b": [2]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def capped(seconds=5, memory=2**29):
    """The time is the CPU's, so that a busy machine does not fail the test."""
    held = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"it took over {seconds} s"))
    resource.setrlimit(resource.RLIMIT_DATA, (held + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def assert_refused(read, path, cause):
    with capped(), pytest.raises((ValueError, StudyError), match=cause) as error:
        read(path)
    assert path in str(error.value)
    assert len(str(error.value)) < 1500


def aliases(levels, first="x", form="[{}]"):
    lines = [f"l{n}: &l{n} " + form.format(", ".join([f"*l{n - 1}"] * 10)) for n in range(1, 11)]
    return "\n".join([f"l0: &l0 {first}", *lines[:levels], ""])


def four_gigabytes(path, start=b""):
    Path(path).write_bytes(start)
    os.truncate(path, 2**32)  # It takes no room on the disk.


LONG = aliases(4, "x" * 100_000)
YAML = {
    "aliases": (aliases(10) + "ffn_activation: *l10", "more than 1,000,000 values"),
    "merges": (aliases(10, "{a: 1}", "{{<<: [{}]}}"), "more than 1,000,000 values"),
    "circle": ("ffn_activation: &a [*a]", "more than 32 levels"),
    "deep": ("a: " + "[" * 200 + "]" * 200, "more than 32 levels"),
    "deeper": ("- " * 200_000, "more than 32 levels"),
    "digits": ("1" * 100_000 + "x", "holds a str"),
    "name": (LONG + "ffn_activation: *l4", "not a name"),
    "twice": (LONG + "ffn_activation: *l4\nmodel: {ffn_activation: elu}", "more than once"),
    "keys": (LONG + "ffn_activation: elu\nffn_activation_config: *l4", "must be a mapping"),
    "value": (LONG + "ffn_activation: elu\nffn_activation_config: {elu_alpha: *l4}", "elu_alpha"),
}


@pytest.mark.parametrize("case", YAML)
def test_a_configuration_that_expands(case):
    text, cause = YAML[case]
    Path("a.yaml").write_text(text)
    assert_refused(fa.load_config, "a.yaml", cause)


@pytest.mark.parametrize(
    ("read", "path", "start", "cause"),
    [
        (load, "curve.json", b"", "limit of 128 MiB"),
        (load, "data.pkl", pickle.dumps([], 2)[:-1], "limit of 128 MiB"),
        (load, "data.zip", b"PK\x03\x04", "not a readable PyTorch checkpoint"),
        (fa.load_config, "a.yaml", b"", "limit of 1 MiB"),
        (fa.load_config, "a.json", b"", "limit of 16 MiB"),
    ],
)
def test_a_huge_wrong_file(read, path, start, cause):
    four_gigabytes(path, start)
    assert_refused(read, path, cause)


@pytest.mark.parametrize("depth", [33, 200, 200_000])
@pytest.mark.parametrize("read", [load, fa.load_config])
def test_deep_json(read, depth):
    Path("a.json").write_text(json.dumps(CURVE).replace("[1]", "[" * depth + "1" + "]" * depth))
    assert_refused(read, "a.json", "more than 32 levels")


def test_a_runs_own_files():
    run = write_run("gelu", 1, 80)
    (run.folder / "result.json").write_text("[" * 200_000)
    assert_refused(lambda _: run.result(), "result.json", "more than 32 levels")
    four_gigabytes(run.folder / "settings.json")
    assert_refused(lambda _: run.settings(), "settings.json", "limit of 128 MiB")


def test_a_checkpoint_that_expands():
    shared, circle, one = {"coefficients": torch.ones(3)}, {}, torch.ones(())
    for _ in range(40):
        shared = {"left": shared, "right": shared}
    circle["self"] = circle
    for checkpoint, cause in (
        (shared, "more than 1,000,000 values"),
        (circle, "more than 32 levels"),
        ({"coefficients": one.expand(10**10, 5)}, "at most 5,000,000 numbers"),
        ({"coefficients": torch.ones(10**10, 0)}, "at most 5,000,000 numbers"),
        ({"coefficients": one.expand([1] * 40)}, "more than 32 levels|rows of equal length"),
        ({f"{n}.coefficients": torch.ones(3) * n for n in range(300)}, "different curves"),
    ):
        torch.save(checkpoint, "model.pt")
        assert_refused(load, "model.pt", cause)


def test_a_large_checkpoint_is_mapped_unless_it_is_compressed(monkeypatch):
    torch.save({"weight": torch.zeros(10**4), "act.coefficients": torch.ones(3)}, "model.pt")
    with zipfile.ZipFile("model.pt") as old, zipfile.ZipFile("small.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    assert load("small.pt").coefficients.tolist() == [1, 1, 1]
    monkeypatch.setattr(files, "MAX_BYTES", 10**4)
    assert load("model.pt").coefficients.tolist() == [1, 1, 1]
    assert_refused(load, "small.pt", "compressed archive that unpacks to more than")


def test_a_curve_too_large_to_load_is_not_saved(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    Path("curve.json").write_text("old")
    assert_refused(fa.FourierActivation(channels=100).save, "curve.json", "save the state_dict")
    assert Path("curve.json").read_text() == "old"


def test_idx_files_that_expand():
    path = idx_folder() / "train-images-idx3-ubyte.gz"
    zeros = gzip.compress(bytes(2**24)) * 256

    def header(count):
        return struct.pack(">4s3I", b"\0\0\x08\x03", count, 28, 28)

    for content, cause in (
        (gzip.compress(header(10)) + zeros, "more than 7840 values"),
        (gzip.compress(header(2**32 // 784)) + zeros, "limit of 1 GiB"),
        (zeros, "must be an IDX file"),
        (header(2**32 - 1), "holds 0 values"),
    ):
        path.write_bytes(content)
        assert_refused(read_source, "idx", cause)
    four_gigabytes(path, header(10))
    assert_refused(read_source, "idx", "more than 7840 values")


def test_images_that_expand():
    images = read_source(str(image_folder())).train
    path = images.items[0]
    Image.new("L", (100_000, 1)).save(path, "PNG")
    assert_refused(lambda _: images.picture(0, "RGB"), path, "more than 1,000 times")
    Path(path).write_bytes(b"P5 60000 60000 255 ")
    assert_refused(lambda _: images.picture(0, "RGB"), path, "exceeds limit")
