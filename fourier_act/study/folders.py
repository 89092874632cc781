"""The layouts of an image folder: PART/CLASS/IMAGE, or CLASS/IMAGE."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fourier_act.study.errors import StudyError
from fourier_act.study.images import Images
from fourier_act.study.listing import SUFFIXES, Walker, own_images, subfolders
from fourier_act.study.runs import RUNS

_SPELLINGS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing"}
_LAYOUTS = (
    "must hold IDX files such as train-images-idx3-ubyte.gz, or images as CLASS/IMAGE, "
    "or as train/CLASS/IMAGE and val/CLASS/IMAGE"
)


class ImageFolder(NamedTuple):
    classes: int
    train: Images
    test: Images
    validation: Images | None
    unused: tuple[Path, ...]  # folders beside the parts


def read_image_folder(folder: Path) -> ImageFolder:
    children = subfolders(folder)
    parts = {part: path for part in _SPELLINGS if (path := _part(children, part))}
    # Alone, and with no classes in it, a folder named train is a class of vehicles.
    if len(parts) < 2 and not any(map(subfolders, parts.values())):
        # `train --data .` makes its folder of runs among the classes.
        return _flat(folder, [p for p in children if p.name != RUNS.name or own_images(p)])
    if "train" not in parts:
        raise StudyError(
            f"{folder} has {' and '.join(p.name for p in parts.values())}, but no train"
        )
    listed = {part: subfolders(path) for part, path in parts.items()}
    classes = _classes(listed["train"])
    if len(classes) < 2:
        raise StudyError(f"{parts['train']} must hold a folder for each of two or more classes")
    # ImageNet's own test/ has no labels, so its val/ is the test set.
    used = [part for part in ("train", "test", "val") if listed.get(part)]
    if len(used) < 2:
        raise StudyError(
            f"{folder} needs val/CLASS/IMAGE or test/CLASS/IMAGE as its test set; "
            f"to test on a fifth of the training images, give {parts['train']} as the data"
        )
    walker = Walker(path for part in used for path in listed[part])
    train, test, *rest = (_labelled(listed[part], classes, walker) for part in used)
    unused = tuple(path for path in children if path not in map(parts.get, used))
    return ImageFolder(len(classes), train, test, rest[0] if rest else None, unused)


def _part(children: list[Path], part: str) -> Path | None:
    spelling = re.compile(f"({_SPELLINGS[part]})([-_ ]?(set|data|images))?", re.IGNORECASE)
    found = [path for path in children if spelling.fullmatch(path.name.strip())]
    found = [path for path in found if path.name == part] or found
    if len(found) > 1:
        raise StudyError(
            f"{found[0]} and {found[1]} could both be {part}/; name one of them {part}"
        )
    return found[0] if found else None


def _flat(folder: Path, children: list[Path]) -> ImageFolder:
    """The same fifth of each class is the test set of every run."""
    classes = _classes(children)
    if len(classes) < 2:
        raise StudyError(f"{folder} {_LAYOUTS}")
    for child in children:
        # Otherwise parts under unusual names would be taken for classes.
        if not own_images(child):
            raise StudyError(f"{folder} {_LAYOUTS}, and {child} holds no image of its own")
    images = _labelled(children, classes, Walker(children))
    generator = np.random.RandomState(0)  # Its numbers are the same in every NumPy.
    is_test = np.zeros(len(images), bool)
    for label in classes.values():
        members = generator.permutation(np.flatnonzero(images.labels == label))
        is_test[members[: round(len(members) / 5)]] = True
    if not is_test.any():
        raise StudyError(f"{folder} has too few images to test on a fifth of each class")
    train, test = images[np.flatnonzero(~is_test)], images[np.flatnonzero(is_test)]
    return ImageFolder(len(classes), train, test, None, ())


def _class_name(folder: Path) -> str:
    """macOS may store an accent as a character of its own, where other systems do not."""
    return unicodedata.normalize("NFC", folder.name)


def _classes(folders: list[Path]) -> dict[str, int]:
    return {name: label for label, name in enumerate(sorted(set(map(_class_name, folders))))}


def _labelled(folders: list[Path], classes: dict[str, int], walker: Walker) -> Images:
    paths, labels = [], []
    for folder in sorted(folders, key=_class_name):
        if _class_name(folder) not in classes:
            raise StudyError(f"{folder} is a class that the training images do not have")
        found = sorted(walker.images(folder))
        if not found:
            raise StudyError(f"{folder} holds no image: {', '.join(SUFFIXES)}")
        paths += found
        labels += [classes[_class_name(folder)]] * len(found)
    return Images(np.array(paths, dtype=object), np.array(labels, dtype=np.int64))
