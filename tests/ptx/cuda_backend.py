"""Puts the CUDA backend on the interpreter. Nothing of it is compiled again.

The kernels are the PTX in the installed library. The host code is that library's objects, which
the build keeps, linked with runtime.cpp in place of the CUDA runtime.
"""

import ctypes
import filecmp
import importlib.util
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from support.paths import ROOT

from fourier_act.backends import cuda, native
from ptx import build
from ptx.assembler import assemble
from ptx.device import DEVICE
from ptx.loading import gpu_in_sight, taking_cpu_tensors
from ptx.syntax import Module

NEWEST_ARCHITECTURE = 90  # Later ones have instructions that the interpreter lacks.


def cuobjdump():
    triton = importlib.util.find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton else ""
    if tool := shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled):
        return tool
    raise build.Missing("there is no cuobjdump, neither the toolkit's nor Triton's")


def _embedded_ptx(library):
    """The text of each module, for the newest architecture that the interpreter runs."""
    with tempfile.TemporaryDirectory() as folder:
        command = [cuobjdump(), "--extract-ptx", "all", library]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        numbers = {p: int(re.search(r"sm_(\d+)", p.name)[1]) for p in Path(folder).iterdir()}
        usable = [number for number in numbers.values() if number <= NEWEST_ARCHITECTURE]
        if not usable:
            raise build.Missing(f"{library} holds no PTX for sm_{NEWEST_ARCHITECTURE} or older")
        return [path.read_text() for path, number in numbers.items() if number == max(usable)]


def _objects_of(library):
    for kept in (ROOT / "build/native/fourier_act._cuda").glob("*/library.so"):
        if filecmp.cmp(kept, library, shallow=False):
            return sorted(kept.parent.glob("*.o"))
    raise build.Missing(f"build/native does not hold the objects of {library}")


class Library:
    """fourier_act._cuda, with its launches going to the interpreter."""

    def __init__(self):
        installed = native.import_library("_cuda").__file__
        sources = [*_objects_of(installed), build.HERE / "runtime.cpp"]
        inputs = [*sources, build.HERE / "launch.h"]
        path = build.shared_library("_cuda.so", ["-Wl,-Bsymbolic", *sources], inputs)
        specification = importlib.util.spec_from_file_location("_cuda", path)
        self.module = importlib.util.module_from_spec(specification)
        self._runtime = ctypes.CDLL(str(path))
        modules = map(Module, _embedded_ptx(installed))
        owners = {name: module for module in modules for name in module.entries}
        self.assembled = cache(lambda name, fuses: assemble(owners[name], name, fuses))
        DEVICE.connect(self._runtime, lambda name, fuses: self.assembled(name, fuses))

    @contextmanager
    def failing(self, message):
        """The device answers everything with this error."""
        error, text = ctypes.c_char_p.in_dll(self._runtime, "device_error"), message.encode()
        error.value = text
        try:
            yield
        finally:
            error.value = None

    @contextmanager
    def as_installed(self):
        """backends/cuda.py finds this library, and a GPU."""
        with mock.patch.object(native, "import_library", return_value=self.module), gpu_in_sight():
            yield


library = cache(Library)


def interpreting():
    """Within this, the backend takes CPU tensors."""
    return taking_cpu_tensors(cuda, lambda: library().as_installed())
