"""Puts the Triton backend on the interpreter.

Triton compiles each kernel for an H100 as far as its PTX, and launches it with its own launcher,
which finds driver.cpp in place of the driver. The process must not have TRITON_INTERPRET set.
"""

import ctypes
import importlib
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from ptx import build
from ptx.assembler import assemble
from ptx.device import DEVICE
from ptx.loading import taking_cpu_tensors
from ptx.syntax import Module

CAPABILITY = 9, 0
MOST_SHARED_BYTES = 227 * 1024  # as driver.cpp says. Triton asks for all of it.


@cache
def _kernel_of(text, fuses):
    module = Module(text)
    [name] = module.entries
    return assemble(module, name, fuses)


@cache
def _driver_folder():
    torch.cuda.is_available()  # PyTorch keeps its first answer, and must not ask this driver.
    source, arguments = build.HERE / "driver.cpp", ["-Wl,-soname,libcuda.so.1"]
    inputs = [source, build.HERE / "launch.h"]
    path = build.shared_library("libcuda.so.1", [*arguments, source], inputs)
    DEVICE.connect(ctypes.CDLL(str(path)), _kernel_of, MOST_SHARED_BYTES)
    return path.parent


@cache
def _driver():
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: CAPABILITY
    return driver


@contextmanager
def interpreting():
    """Within this, the backend takes CPU tensors."""
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    settings = {
        "TRITON_LIBCUDA_PATH": str(_driver_folder()),
        # Not the user's cache, as the binaries in this one are text.
        "TRITON_CACHE_DIR": str(build.KEPT / "triton"),
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_STORE_BINARY_ONLY": "1",
    }
    with (
        mock.patch.dict("os.environ", settings),
        mock.patch.object(CUDABackend, "make_cubin", lambda self, ptx, *options: ptx.encode()),
        taking_cpu_tensors(importlib.import_module("fourier_act.backends.triton")),
    ):
        triton.runtime.driver.set_active(_driver())
        yield
