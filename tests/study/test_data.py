"""Reading, splitting, augmenting and batching the study's images."""

import random
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from support.study import idx_folder, image_folder, refusal, run, write_idx

from fourier_act.study import augment
from fourier_act.study.data import Loader, split
from fourier_act.study.errors import StudyError
from fourier_act.study.images import Images
from fourier_act.study.processes import Processes
from fourier_act.study.recipes import PRESETS
from fourier_act.study.sources import read_source

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loader(preset, batch_size, rank=0, size=1, workers=0, changes=()):
    recipe = PRESETS[preset].model_copy(update={"batch_size": batch_size, **dict(changes)})
    return Loader(recipe, Processes(torch.device("cpu"), rank, size), workers, classes=10)


def heavy(batch_size, rank=0, size=1, **changes):
    """vit-304m's, for small images."""
    return loader("vit-304m", batch_size, rank, size, changes={"size": 16, **changes})


def noisy_images(count):
    pixels = np.random.default_rng(0).integers(256, size=(count, 20, 20), dtype=np.uint8)
    return Images(pixels, np.arange(count) % 10)


def joined(batches):
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def test_the_digits_three_splits_have_no_image_in_common():
    splits = split(read_source("digits"), PRESETS["digits"].validation)
    assert list(map(len, splits)) == [1337, 100, 360]
    assert len({image.tobytes() for part in splits for image in part.items}) == 1797


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_is_split_and_normalised_as_published():
    source = read_source(str(FASHION))
    splits = split(source, PRESETS[source.preset].validation)
    assert list(map(len, splits)) == [55_000, 5_000, 10_000]
    assert source.train.labels[:5].tolist() == [9, 0, 0, 3, 0]
    images, _ = joined(loader("vit-100k", 256).evaluation(splits.validation))
    assert [images.mean(), images.std()] == pytest.approx([0, 1], abs=0.02)


def test_idx_files_are_read_with_or_without_gzip():
    packed, bare = (read_source(str(idx_folder(f"a{end}", suffix=end))) for end in (".gz", ""))
    assert packed.train.digest() == bare.train.digest() != bare.test.digest()
    assert (bare.classes, bare.train.items.shape) == (10, (50, 28, 28))
    assert (bare.train.items.min((1, 2)) == 20 * bare.train.labels).all()


def test_idx_files_are_read_as_browsers_and_archivers_leave_them():
    clean = read_source(str(idx_folder("clean")))
    folder = idx_folder(suffix="")
    (folder / "train-images-idx3-ubyte").rename(folder / "train-images-idx3-ubyte.gz")
    (folder / "train-labels-idx1-ubyte").rename(folder / "train-labels.idx1-ubyte")
    assert read_source("idx").train.digest() == clean.train.digest()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("", lambda path: path.unlink(), "lacks t10k-labels"),
        ("", lambda path: path.write_bytes(b""), "cannot read .*t10k-labels"),
        ("", lambda path: path.write_bytes(path.read_bytes()[:-1]), "t10k-labels.* 10 values"),
        ("", lambda path: write_idx(path, np.zeros((11, 1))), "t10k-labels.* must be an IDX"),
        ("", lambda path: write_idx(path, np.zeros(12)), "11 images and 12 labels"),
        ("", lambda path: write_idx(path, np.full(11, 10)), "label 10 is only in the test"),
        (".gz", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read .*t10k-labels"),
        (".gz", lambda path: path.write_bytes(b"<html>"), "cannot read .*t10k-labels"),
    ],
)
def test_a_damaged_idx_file_is_named(suffix, damage, message):
    damage(idx_folder(suffix=suffix) / f"t10k-labels-idx1-ubyte{suffix}")
    with pytest.raises(StudyError, match=message):
        read_source("idx")


def test_an_image_folder_is_tested_on_val_unless_it_has_a_labelled_test():
    folder = image_folder("a [1]", train=5, val=2)
    hidden = ("train/cat/._train0.JPEG", "train/cat/.thumbnails/train0.png")
    for stray in ("test/unlabelled.JPEG", "train/cat/notes.txt", *hidden):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).touch()
    source = read_source("a [1]")
    assert source.train.labels.tolist() == [0] * 5 + [1] * 5
    train, validation, test = split(source, 3)
    assert sorted([*train.items, *validation.items]) == list(source.train.items)
    assert (len(validation), len(test)) == (3, 4)
    splits = split(read_source(str(image_folder("b", train=1, val=2, test=3))), 0)
    assert list(map(len, splits)) == [2, 4, 6]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: shutil.rmtree("images/val"), "needs val/CLASS/IMAGE"),
        (lambda: shutil.rmtree("images/train/dog"), "two or more classes"),
        (lambda: Path("images/train/eel").mkdir(), "train/eel holds no image"),
        (lambda: Path("images/val/dog").rename("images/val/eel"), "val/eel is a class that"),
    ],
)
def test_a_wrong_layout_is_explained(damage, message):
    image_folder()
    damage()
    with pytest.raises(StudyError, match=message):
        read_source("images")


@pytest.mark.parametrize(("part", "workers"), [("train", 0), ("train", 1), ("val", 0)])
def test_an_unreadable_image_is_named_and_the_run_can_go_on_once_it_is_mended(
    part, workers, capsys
):
    path = image_folder().resolve() / part / "cat" / f"{part}0.JPEG"
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4])
    command = "train --data images --preset vit-100k --activation gelu --epochs 1 --out run"
    assert f"cannot read the image {path}" in refusal(f"{command} --workers {workers}", capsys)
    assert Path("run/last.pt").exists() == (part == "val")
    path.write_bytes(whole)
    run(f"{command} --workers 0 --resume")


def test_sixteen_bit_images_are_scaled():
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save("deep.png")
    images = Images(np.array(["deep.png"], object), np.zeros(1, np.int64))
    assert images.picture(0, "RGB").getpixel((0, 0)) == (128, 128, 128)


def test_a_photo_is_turned_upright():
    upright, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(upright)).save("photo.png", exif=exif)
    images = Images(np.array(["photo.png"], object), np.zeros(1, np.int64))
    assert np.array_equal(images.picture(0, "L"), upright)


def test_shift_and_flip_gives_all_fifty_crops_equally_often():
    image = torch.arange(1, 73, dtype=torch.uint8).view(2, 6, 6)
    padded = F.pad(image, (2, 2, 2, 2))
    crops = [padded[:, y : y + 6, x : x + 6] for y, x in product(range(5), repeat=2)]
    crops = torch.stack(crops + [crop.flip(-1) for crop in crops])
    found = augment.shift_and_flip(image.expand(5000, -1, -1, -1), torch.rand(5000, 6))
    counts = (found[:, None] == crops).flatten(2).all(2).sum(0)
    assert counts.sum() == 5000
    assert 60 < counts.min() < counts.max() < 140


@pytest.mark.parametrize("preset", ["digits", "vit-100k", "vit-3m", "vit-304m"])
@pytest.mark.parametrize("make", [idx_folder, image_folder])
def test_batches_depend_on_the_seed_and_epoch_and_not_on_who_loads_them(make, preset):
    images, recipe = read_source(str(make())).train[range(5)], PRESETS[preset]
    state, others = torch.get_rng_state(), (random.getstate(), np.random.get_state())
    whole, _ = joined(loader(preset, 2).training(images, 1, 1))
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), others)
    assert whole.shape == (4, recipe.channels, recipe.size, recipe.size)
    assert whole.dtype == torch.float32
    for rank in (0, 1):
        share, _ = joined(loader(preset, 2, rank, 2).training(images, 1, 1))
        torch.testing.assert_close(share, whole[rank::2])
    for seed, epoch in ((1, 2), (2, 1)):
        assert not torch.equal(joined(loader(preset, 2).training(images, seed, epoch))[0], whole)


@pytest.mark.parametrize("preset", ["vit-3m", "vit-304m"])
def test_workers_change_no_bit_and_each_image_gets_its_own_crop(preset):
    images = read_source(str(image_folder())).train[[0, 0, 0, 0]]
    alone, helped = (joined(loader(preset, 2, workers=n).training(images, 0, 1)) for n in (0, 2))
    assert torch.equal(alone[0], helped[0])
    assert len({image.numpy().tobytes() for image in alone[0]}) == 4


def test_the_larger_presets_are_the_published_ones():
    def changes(preset):
        return dict(set(PRESETS[preset]) - set(PRESETS["vit-3m"]))

    assert changes("vit-22m") == {"width": 384, "depth": 12, "batch_size": 512}
    assert changes("vit-304m") == {
        **{"width": 1024, "depth": 24, "heads": 16},
        **{"learning_rate": 1e-4, "batch_size": 64, "warm_up": 2 / 100},
        **{"rand_augment": (2, 9), "erasing": 0.25, "crop_scale": (0.08, 1)},
        **{"mixup": 0.8, "cutmix": 1},
    }


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 99), st.sampled_from([1, 3]))
def test_any_number_of_processes_mix_the_same_pairs_alike(batch_size, processes, seed, channels):
    images, processes = noisy_images(batch_size), min(processes, batch_size)
    colours = {"mean": (0.4,) * channels, "deviation": (0.2,) * channels}
    (whole,) = heavy(batch_size, **colours).training(images, seed, 1)
    for rank in range(processes):
        (share,) = heavy(batch_size, rank, processes, **colours).training(images, seed, 1)
        expected = tuple(each[rank::processes] for each in whole)
        torch.testing.assert_close(share, expected, rtol=0, atol=0)


def test_a_batch_gets_mixup_or_cutmix_and_its_labels_are_the_shares_of_its_pixels():
    images = Images(np.arange(10, dtype=np.uint8).repeat(256).reshape(10, 16, 16), np.arange(10))
    mixing = heavy(5, rand_augment=None, erasing=0, mean=(0,), deviation=(1 / 255,))
    kinds = set()
    for epoch in range(10):
        for batch, shares in mixing.training(images, 0, epoch):
            torch.testing.assert_close(batch.mean((1, 2, 3)), shares @ torch.arange(10.0))
            torch.testing.assert_close(shares.sum(1), torch.ones(5))
            if (shares.count_nonzero(1) == 2).all():
                kinds.add("mixup" if len(batch[0].unique()) == 1 else "cutmix")
    assert kinds == {"mixup", "cutmix"}


@pytest.mark.parametrize(
    ("without", "share"),
    [({"erasing": 0}, 0.25), ({"rand_augment": None}, 0.7), ({"crop_scale": (0.5, 1)}, 0.95)],
)
def test_each_augmentation_changes_its_share_of_the_images(without, share):
    """timm's RandAugment applies each of its operations to half of them."""
    both = (heavy(200, mixup=0, cutmix=0, **changes) for changes in ({}, without))
    (found, labels), (other, same) = (next(each.training(noisy_images(200), 0, 1)) for each in both)
    assert torch.equal(labels, same)
    assert (found != other).flatten(1).any(1).float().mean() == pytest.approx(share, abs=0.08)


def test_evaluation_sees_each_image_once_and_unchanged():
    images = read_source(str(idx_folder())).test
    for rank in range(3):
        found, labels = joined(loader("vit-100k", 7, rank, 3).evaluation(images))
        assert labels.tolist() == images.labels[rank::3].tolist()
        expected = (torch.tensor(images.items[rank::3]) / 255 - 0.2860) / 0.3530
        torch.testing.assert_close(found[:, 0], expected)


def only_picture(path):
    return np.asarray(Images(np.array([path], dtype=object), np.zeros(1, np.int64)).picture(0, "L"))


def test_deep_and_transparent_images_look_as_in_a_viewer(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    (tmp_path / "deep.pgm").write_bytes(b"P5 16 16 65535 " + ramp.repeat(2).tobytes())
    ink = np.dstack([np.zeros((16, 16, 3), np.uint8), 255 - ramp])  # black, on nothing
    Image.fromarray(ink).save(tmp_path / "ink.png")
    for name in ("deep.pgm", "ink.png"):
        np.testing.assert_array_equal(only_picture(tmp_path / name), ramp)
    Image.fromarray(ramp / np.float32(255)).save(tmp_path / "floats.tif")
    with pytest.raises(StudyError, match=r"floats\.tif: its 32-bit pixels"):
        only_picture(tmp_path / "floats.tif")


def test_photos_of_rarer_formats_are_not_passed_over(tmp_path):
    for place in ("train/a", "train/b", "val/a"):
        (tmp_path / place).mkdir(parents=True)
        for name in ("1.jpg", "2.jfif", "3.HEIC", "4.avif", "notes.txt"):
            (tmp_path / place / name).touch()
    assert len(read_source(str(tmp_path)).train) == 8
