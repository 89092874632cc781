"""Compiles a user's own activation into the CPU skeleton, at its first use."""

import ctypes
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path

from fourier_act import toolchain
from fourier_act.atomic import replacing
from fourier_act.backends.interface import BackendUnavailable
from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.cache import cached_file


def _compile(header: Path, target: str, library: Path) -> None:
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *toolchain.COMPILE_FLAGS,
        *toolchain.cpu_targets()[target],
        *("-DFA_GENERATED_ONLY", "-shared", f"-I{toolchain.CSRC}", f"-I{header.parent}"),
        str(toolchain.CSRC / "cpu" / "target.cpp"),
    ]
    with replacing(library) as scratch:
        result = subprocess.run(
            [*command, "-o", str(scratch)], capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            raise OSError(f"{command[0]} failed: {result.stderr[-2000:]}")


@cache
def entry_point(functor: Functor, target: str) -> int:
    """The address of the function that finds this functor's kernel."""
    from fourier_act.codegen.cpp import functors_header

    try:
        header = cached_file("generated_functors.h", functors_header([functor]))
        library = header.with_name(f"{platform.machine()}-{target}-{toolchain.source_hash()}.so")
        if not library.is_file():
            _compile(header, target, library)
        find = getattr(ctypes.CDLL(str(library)), f"fa_find_{target}")
    except OSError as error:
        raise BackendUnavailable(
            f"compiling {functor.definition.name} needs a C++ compiler (CXX) and a writable "
            f"cache (FOURIER_ACT_CACHE): {error}"
        ) from error
    return ctypes.cast(find, ctypes.c_void_p).value or 0
