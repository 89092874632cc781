"""Compiles a user's own activation into the CPU skeleton, at its first use."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from fourier_act import toolchain
from fourier_act.atomic import write_atomically
from fourier_act.backends.interface import BackendUnavailable
from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.cache import cached_file


def _flags(target: str) -> list[str]:
    return [*toolchain.COMPILE_FLAGS, *toolchain.cpu_targets()[target], "-DFA_GENERATED_ONLY"]


def _compile(header: Path, target: str) -> bytes:
    with tempfile.TemporaryDirectory(dir=header.parent) as scratch:
        library = Path(scratch, "library.so")
        command = [
            *shlex.split(os.environ.get("CXX") or "c++"),
            *_flags(target),
            *("-shared", f"-I{toolchain.CSRC}", f"-I{header.parent}"),
            *(str(toolchain.CSRC / "cpu" / "target.cpp"), "-o", str(library)),
        ]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise BackendUnavailable(f"{command[0]} could not compile it: {result.stderr[-2000:]}")
        return library.read_bytes()


def _load(header: Path, target: str) -> ctypes.CDLL:
    """A library's name holds a hash of its bytes and of all that it was made from.

    So a truncated, altered or misplaced one is never opened, which could kill the process.
    """
    prefix = f"{platform.machine()}-{target}-"
    made_from = repr((header.read_bytes(), _flags(target), toolchain.source_hash())).encode()

    def path_of(content: bytes) -> Path:
        digest = hashlib.sha256(made_from + content).hexdigest()[:24]
        return header.with_name(f"{prefix}{digest}.so")

    for path in sorted(header.parent.glob(f"{prefix}*.so")):
        # A sound one still fails to load if another system that shares the cache built it.
        with suppress(OSError):
            if path == path_of(path.read_bytes()):
                return ctypes.CDLL(str(path))
    content = _compile(header, target)
    path = path_of(content)
    write_atomically(path, content)
    return ctypes.CDLL(str(path))


@cache
def entry_point(functor: Functor, target: str) -> int:
    """The address of the function that finds this functor's kernel."""
    from fourier_act.codegen.cpp import functors_header

    try:
        header = cached_file("generated_functors.h", functors_header([functor]))
        find = getattr(_load(header, target), f"fa_find_{target}")
    except OSError as error:
        raise BackendUnavailable(
            f"compiling {functor.definition.name} needs a C++ compiler (CXX) and a writable "
            f"cache (FOURIER_ACT_CACHE): {error}"
        ) from error
    return ctypes.cast(find, ctypes.c_void_p).value or 0
