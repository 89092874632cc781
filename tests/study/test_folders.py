"""Image folders as people have them give the same images as a clean one."""

import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.study import image_folder, record, run

from fourier_act.study.errors import StudyError
from fourier_act.study.sources import read_source

QUICK = "--preset digits --epochs 1 --workers 0"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(folder="images"):
    source = read_source(folder)
    parts = (source.train, source.validation, source.test)
    return source.classes, [part and (len(part), part.digest()) for part in parts]


@pytest.fixture
def clean():
    image_folder(train=3, val=1, test=2)
    assert [count for count, _ in summary()[1]] == [6, 2, 4]
    return summary()


@pytest.mark.parametrize(
    "names",
    [
        ("train", "valid", "test"),
        ("Train", "Validation", "TEST"),
        ("Training", "dev", "Testing"),
        ("training_set", "Val Data", "test-images"),
    ],
)
def test_the_parts_may_have_any_usual_name(clean, names):
    for old, new in zip(("train", "val", "test"), names, strict=True):
        Path("images", old).rename(Path("images", new))
    assert summary() == clean


@pytest.mark.parametrize("name", ["__MACOSX", "@eaDir", ".ipynb_checkpoints", "$RECYCLE.BIN"])
def test_clutter_is_skipped_at_every_level(clean, name):
    for place in ("", "train", "val", "train/cat"):
        Path("images", place, name, "cat").mkdir(parents=True)
        Path("images", place, name, "cat", "thumbnail.jpg").touch()
    assert summary() == clean
    assert not read_source("images").unused


def test_an_accent_is_the_same_however_it_is_stored(clean):
    for part, form in (("train", "NFD"), ("val", "NFC"), ("test", "NFD")):
        Path("images", part, "dog").rename(Path("images", part, unicodedata.normalize(form, "ähm")))
    assert summary() == clean  # Decomposed, it would sort before cat.
    Path("images/train/\xe4hm").mkdir()
    Path("images/train/a\u0308hm/train2.JPEG").rename("images/train/\xe4hm/train2.JPEG")
    assert summary() == clean


@pytest.mark.parametrize(
    "links",
    [
        {"train/cat/loop": "."},
        {"train/cat/loop": "..", "train/cat/further": "../..", "train/cat/out": "../../.."},
        {"train/cat/loop": "loop", "train/self": "self"},
        {"train/loop": ".", "train/up": "..", "loop": "."},
        {"train/cat/dog": "../dog", "train/dog/cat": "../cat"},
        {"train/cat/part": "../../val", "train/cat/class": "../../test/cat"},
    ],
)
def test_a_link_that_loops_adds_no_image(clean, links):
    for link, target in links.items():
        Path("images", link).symlink_to(target)
    assert summary() == clean


def test_links_to_images_that_are_kept_elsewhere_are_followed_once(clean):
    store = Path("store").resolve()
    store.mkdir()
    for name in ("cat", "dog"):
        Path("images/train", name).rename(store / name)
    Path("images/train/cat").symlink_to(store / "cat")
    Path("images/train/dog").mkdir()
    for link in ("images/train/dog/one", "images/train/dog/two", "store/dog/loop"):
        Path(link).symlink_to(store / "dog")
    assert summary() == clean


@pytest.mark.parametrize("name", ["dog", "train"])
def test_a_flat_folder_is_tested_on_a_fixed_fifth_of_each_class(name):
    image_folder(flat=10)
    Path("images/flat/dog").rename(Path("images/flat", name))
    source = read_source("images/flat")
    assert source.train.labels.tolist() == [0] * 8 + [1] * 8
    assert source.test.labels.tolist() == [0, 0, 1, 1]
    assert len({*source.train.items, *source.test.items}) == 20
    shutil.copytree("images/flat", "moved")
    Path("moved/runs/moved-1").mkdir(parents=True)
    assert summary("moved") == summary("images/flat")


@pytest.mark.parametrize(
    ("parts", "data", "message"),
    [
        ({"train": 1, "valid": 1, "validation": 1}, "images", "could both be val/"),
        ({"val": 1, "test": 1}, "images", "but no train"),
        ({"seg_train": 3, "seg_test": 3}, "images", "seg_test holds no image of its own"),
        ({"flat": 2}, "images/flat", "too few images"),
    ],
)
def test_a_layout_that_is_not_clear_is_refused(parts, data, message):
    image_folder(**parts)
    with pytest.raises(StudyError, match=message):
        read_source(data)


def test_parts_without_classes_are_not_taken_for_classes():
    image_folder(flat=5)
    Path("images/flat/cat").rename("images/flat/train")
    Path("images/flat/dog").rename("images/flat/test")
    with pytest.raises(StudyError, match="two or more classes"):
        read_source("images/flat")


def test_a_folder_that_is_not_read_is_named(capsys):
    image_folder(train=3, val=1, valid=1, holdout=1)
    run(f"train --data images {QUICK} --activation gelu")
    left_out = [line for line in capsys.readouterr().out.splitlines() if "Left out" in line]
    assert [line.partition(":")[0].rpartition("/")[2] for line in left_out] == ["holdout", "valid"]


def test_a_run_that_began_without_the_validation_folder_goes_on_without_it(capsys):
    """Release 0.1 did not see valid/, and held out training images."""
    image_folder(train=3, test=1)
    run(f"train --data images {QUICK} --activation gelu --out run")
    result = record("run", "result.json")
    Path("run/result.json").unlink()
    image_folder(valid=2)
    run("train --resume run --workers 0")
    assert "Left out the validation folder" in capsys.readouterr().out
    assert record("run", "result.json") == result


@pytest.mark.slow
def test_names_that_are_not_utf_8(capsys):
    name = os.fsdecode(b"caf\xe9")
    image_folder(name, train=3, val=1)
    for part in ("train", "val"):
        Path(name, part, "cat").rename(Path(name, part, name))
    run(f"train --data {name} --label {name} {QUICK}")
    Path(f"runs/{name}-1/result.json").unlink()
    run(f"train --resume runs/{name}-1 --workers 0")
    run("compare runs --format svg")
    run(f"plot runs runs/{name}-1/best.pt --format svg")
    assert r"Data: caf\udce9, 5 images" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_a_tiff_with_white_as_zero_is_not_inverted(mode):
    images = read_source(str(image_folder())).train
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    stored = ramp if mode == "L" else 257 * ramp.astype(np.uint16)
    path = Path(images.items[0])
    Image.fromarray(stored).save(path, "TIFF")
    assert np.array_equal(images.picture(0, "L"), ramp)
    tag = b"\x06\x01\x03\0\x01\0\0\0"  # PhotometricInterpretation, which is one short
    path.write_bytes(path.read_bytes().replace(tag + b"\x01", tag + b"\0"))
    assert np.array_equal(images.picture(0, "L"), 255 - ramp)
