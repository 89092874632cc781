"""`python -m bench.launch_cost`: the host's time for a call of each GPU backend, with no GPU.

Each backend's own launcher runs on the tests' stubs, which here run no kernel. What a GPU adds is
left out: CUDA's runtime, driver and allocator, and the hand-over to autograd's thread.
"""

import ctypes
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import fourier_act as fa
from bench.results import Table
from bench.writing import markdown
from fourier_act import backends
from fourier_act.contract import private

ROOT = Path(__file__).parents[1]
STUBS = ROOT / "tests" / "ptx"
RUNS_NOTHING = "static auto installed = launch_on_device = [](const Request*) { return false; };"
SHAPE = (32, 768)  # enough tiles that the coefficients' gradient takes a launch of its own
ROUNDS, CALLS = 60, 200


def _idle_library(path: Path, stub: str, *arguments: str | Path) -> str:
    command = ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", f"-I{STUBS}", "-o", str(path)]
    source = f'#include "{stub}"\n{RUNS_NOTHING}'
    subprocess.run([*command, *arguments, "-xc++", "-"], input=source, text=True, check=True)
    return str(path)


def prepare_cuda(folder: Path) -> None:
    """The library's own objects, which the build keeps, with a stub for the CUDA runtime."""
    objects = sorted(ROOT.glob("build/native/fourier_act._cuda/*/*.o"))
    if not objects:
        raise SystemExit("build/native does not hold the CUDA library: install with nvcc on PATH")
    path = _idle_library(folder / "_cuda.so", "runtime.cpp", "-Wl,-Bsymbolic", *objects)
    specification: Any = importlib.util.spec_from_file_location("fourier_act._cuda", path)
    sys.modules[specification.name] = importlib.util.module_from_spec(specification)


def prepare_triton(folder: Path) -> None:
    ctypes.CDLL(_idle_library(folder / "libcuda.so.1", "driver.cpp", "-Wl,-soname,libcuda.so.1"))
    paths = dict.fromkeys(["TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(folder))
    os.environ.update(paths, TRITON_INTERPRET="0")

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)


def load_for_a_gpu(
    name: str, device: torch.device, *rest: Any, load: Any = backends.load
) -> backends.Backend:
    """In place of `backends.load`, so that CPU tensors go to a GPU's backend."""
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device=nullcontext),
        mock.patch.object(private, "cuda_calls", return_value=[lambda index: 0] * 3),
    ):
        backend: backends.Backend = load(name, "cuda:0", *rest)
    return backend


class Idle(nn.Module):
    """The least that an autograd Function in Python costs."""

    class Function(torch.autograd.Function):
        forward = staticmethod(lambda context, x: torch.empty_like(x))
        backward = staticmethod(lambda context, grad: torch.empty_like(grad))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.Function.apply(x)


def passes(module: nn.Module) -> list[Callable[[], object]]:
    x = torch.zeros(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    leaves, grad = (x, *module.parameters()), torch.ones_like(x)
    return [lambda: module(x), lambda: torch.autograd.grad(module(x), leaves, grad)]


def microseconds(backend: str, call: Callable[[], object]) -> float:
    with fa.use_backend(backend):
        start = time.process_time()
        for _ in range(CALLS):
            call()
        return (time.process_time() - start) / CALLS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    torch.cuda.is_available()  # PyTorch keeps its first answer, and must not ask the stub.
    modules = {
        "FAct on CUDA": ("cuda", fa.FourierActivation()),
        "FAct on Triton": ("triton", fa.FourierActivation()),
        "An empty autograd Function": ("reference", Idle()),
    }
    calls = [(backend, call) for backend, module in modules.values() for call in passes(module)]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(backends, "load", load_for_a_gpu),
    ):
        prepare_cuda(Path(folder))
        prepare_triton(Path(folder))
        # In turns, so that a busy spell falls on every case. The first turn compiles.
        rounds = [[microseconds(*call) for call in calls] for _ in range(1 + ROUNDS)][1:]
    medians = iter(f"{statistics.median(times):.1f}" for times in zip(*rounds, strict=True))
    rows = [[name, next(medians), next(medians)] for name in modules]
    print(markdown(Table("Median CPU time, µs", ["Module", "Forward", "With backward"], rows)))


if __name__ == "__main__":
    main()
