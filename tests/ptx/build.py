"""Compiles the interpreter's libraries, and keeps them under build/ptx."""

import fcntl
import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

from support.paths import ROOT

from fourier_act.atomic import replacing

HERE = Path(__file__).parent
KEPT = ROOT / "build" / "ptx"


class Missing(Exception):
    """This machine lacks something that the interpreter needs."""


def shared_library(name, arguments, inputs):
    """The path of a library. It is compiled again only when `arguments` or `inputs` change."""
    if platform.system() != "Linux" or not shutil.which("g++"):
        raise Missing("the PTX interpreter needs Linux and g++")
    command = ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", *map(str, arguments)]
    digest = hashlib.sha256(repr((command, platform.node())).encode())  # for -march=native
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    library = KEPT / Path(name).stem / digest.hexdigest()[:24] / name
    KEPT.mkdir(parents=True, exist_ok=True)
    with open(KEPT / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The other test processes wait for the first.
        if not library.exists():
            shutil.rmtree(library.parents[1], ignore_errors=True)
            library.parent.mkdir(parents=True)
            with replacing(library) as scratch:
                subprocess.run([*command, "-o", scratch], check=True)
    return library
