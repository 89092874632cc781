"""Images in IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fourier_act.study.errors import StudyError
from fourier_act.study.images import Images

_IDX_BYTES = b"\0\0\x08"  # how an IDX file of unsigned bytes starts; its rank follows
_GZIP = b"\x1f\x8b"
_MAX_UNPACKED = 2**30  # about twice EMNIST's largest file


def read_idx(folder: Path, part: str) -> Images:
    pixels = _values(_find(folder, f"{part}-images", 3), 3)
    labels = _values(_find(folder, f"{part}-labels", 1), 1)
    if len(pixels) != len(labels):
        raise StudyError(f"{folder}: {part} has {len(pixels)} images and {len(labels)} labels")
    return Images(pixels, labels.astype(np.int64))


def _find(folder: Path, stem: str, rank: int) -> Path:
    # MNIST's archives unpack to names with a dot: train-images.idx3-ubyte.
    names = [f"{stem}{mark}idx{rank}-ubyte{suffix}" for mark in "-." for suffix in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise StudyError(f"{folder} lacks {names[0]} or {names[1]}")
    return path


def _values(path: Path, rank: int) -> NDArray[np.uint8]:
    header = struct.Struct(f">4s{rank}I")
    try:
        with path.open("rb") as stored:
            packed = stored.peek(2).startswith(_GZIP)  # Browsers unpack it, and may keep its name.
            file = gzip.GzipFile(fileobj=stored) if packed else stored
            start, *shape = header.unpack(file.read(header.size))
            if start != _IDX_BYTES + bytes([rank]):
                raise StudyError(
                    f"{path} must be an IDX file of unsigned bytes with {rank} dimension(s)"
                )
            size = math.prod(shape)
            if packed and size > _MAX_UNPACKED:
                raise StudyError(
                    f"{path} has shape {shape}, which is over the limit of 1 GiB for a gzipped "
                    "file; unpack it first"
                )
            # One byte more than the header announces is enough to show that it is wrong.
            content = file.read((size if packed else min(size, path.stat().st_size)) + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise StudyError(f"cannot read {path}: {error}") from error
    if len(content) != size or not size:
        found = f"more than {size}" if len(content) > size else len(content)
        raise StudyError(f"{path} holds {found} values, and its header gives shape {shape}")
    return np.frombuffer(content, np.uint8).reshape(shape)
