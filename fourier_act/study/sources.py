"""Where images come from: the built-in digits, IDX files, or a folder for each class."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fourier_act.study.errors import StudyError
from fourier_act.study.folders import read_image_folder
from fourier_act.study.idx import read_idx
from fourier_act.study.images import Images

DIGITS = "digits"


class Source(NamedTuple):
    name: str
    preset: str  # the one that suits it
    classes: int
    train: Images
    test: Images
    validation: Images | None = None
    unused: tuple[Path, ...] = ()  # folders that the user may have expected to be read


def read_source(data: str) -> Source:
    if data == DIGITS:
        return _digits()
    folder = Path(data)
    if not folder.is_dir():
        raise StudyError(f"the data must be {DIGITS} or a folder, and {folder} is neither")
    if not (folder / "train").is_dir() and any(folder.glob("*idx[13]-ubyte*")):
        return _idx_folder(folder)
    return Source(folder.name, "vit-3m", *read_image_folder(folder))


def _digits() -> Source:
    """scikit-learn's 1,797 digits of 8x8 pixels. The same fifth is the test set of every run."""
    from sklearn.datasets import load_digits  # It takes a second to import.
    from sklearn.model_selection import train_test_split

    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels * 255 / pixels.max()).round().astype(np.uint8)
    images = Images(pixels.reshape(-1, 8, 8), labels.astype(np.int64))
    train, test = train_test_split(
        range(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )
    return Source(DIGITS, DIGITS, 10, images[train], images[test])


def _idx_folder(folder: Path) -> Source:
    train, test = (read_idx(folder, part) for part in ("train", "t10k"))
    classes = int(train.labels.max()) + 1
    if test.labels.max() >= classes:
        raise StudyError(f"{folder}: the label {test.labels.max()} is only in the test set")
    return Source(folder.name, "vit-100k", classes, train, test)
