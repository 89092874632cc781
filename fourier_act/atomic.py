"""Writes a file whole or not at all. This imports only the standard library."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FilePath = str | os.PathLike[str]


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """A scratch file or folder to make, which then becomes `path` in one step.

    A file that is replaced keeps its permissions, and any link to it.
    """
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        if scratch.is_file():
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
        os.replace(scratch, target)


def write_atomically(path: FilePath, content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"cannot save to {path}: it is not a regular file")
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    except OSError as error:  # whose message would name the scratch file
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
