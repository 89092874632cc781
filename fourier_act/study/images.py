"""Labelled images, and each one as a viewer would show it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from fourier_act.study.errors import StudyError

_WHITE_IS_ZERO = 0
_MAX_ASPECT = 1000  # Resizing sets the shorter side, so a thin strip would become huge.


@dataclass(frozen=True)
class Images:
    """Labelled images: grey pixels of shape (count, height, width), or the paths of files."""

    items: NDArray[np.uint8] | NDArray[np.object_]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: NDArray[np.int64] | Sequence[int]) -> "Images":
        return Images(self.items[indices], self.labels[indices])

    @property
    def in_memory(self) -> bool:
        return self.items.dtype == np.uint8

    def picture(self, index: int, mode: str) -> Image.Image:
        item = self.items[index]
        if self.in_memory:
            return Image.fromarray(item).convert(mode)
        with _opened(item) as file:
            ImageOps.exif_transpose(file, in_place=True)  # Cameras store photos on their side.
            return _as_seen(file).convert(mode)

    def has_colour(self) -> bool:
        """Whether any image is stored in colour. Only the files' headers are read."""
        return not self.in_memory and any(map(_is_in_colour, self.items))

    def digest(self) -> str:
        """Of the labels, and the pixels or the file names. It survives a move of the folder."""
        digest = hashlib.sha256(self.labels.tobytes())
        if self.in_memory:
            digest.update(self.items.tobytes())
        else:
            digest.update(b"/".join(os.fsencode(os.path.basename(path)) for path in self.items))
        return digest.hexdigest()[:16]


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            if max(file.size) > _MAX_ASPECT * min(file.size):
                raise ValueError(f"one side is more than {_MAX_ASPECT:,} times the other")
            yield file
    except Exception as error:  # Each of Pillow's decoders raises its own types.
        raise StudyError(f"cannot read the image {path}: {error}") from error


def _is_in_colour(path: str) -> bool:
    with _opened(path) as file:
        return Image.getmodebase(file.mode) != "L"


def _as_seen(image: Image.Image) -> Image.Image:
    """In 8 bits, and opaque. `convert` would clip deeper pixels, and show those that are hidden."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # At these depths Pillow gives a TIFF's numbers as they are stored.
        tags = getattr(image, "tag_v2", {})
        bits = tags.get(BITSPERSAMPLE, (16,))[0]
        grey = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
        inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        return ImageOps.invert(grey) if inverted else grey
    if image.mode in ("I", "F"):
        raise ValueError(
            "its 32-bit pixels have no fixed range, and nor have signed ones; "
            "save it with 8 or 16 unsigned bits"
        )
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
