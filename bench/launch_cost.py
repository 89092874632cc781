"""`python -m bench.launch_cost`: the host's time for a call of the Triton backend.

Triton's own launcher runs on the tests' stub driver, which here runs no kernel. What a GPU adds is
left out: the real driver, CUDA's allocator, and the hand-over to autograd's thread.
"""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import fourier_act as fa
from bench.results import Table
from bench.writing import markdown
from fourier_act.contract import private

STUBS = Path(__file__).parents[1] / "tests" / "ptx"
IDLE_DRIVER = """
#include "driver.cpp"
static auto installed = launch_on_device = [](const Request*) { return false; };
"""
SHAPE = (32, 768)  # enough tiles that the coefficients' gradient takes a launch of its own
ROUNDS, CALLS = 60, 200


def use_idle_driver(folder: str) -> None:
    torch.cuda.is_available()  # PyTorch keeps its first answer, and must not ask this driver.
    library = f"{folder}/libcuda.so.1"
    command = ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    command += [f"-I{STUBS}", "-o", library, "-xc++", "-"]
    subprocess.run(command, input=IDLE_DRIVER, text=True, check=True)
    ctypes.CDLL(library)
    os.environ.update(TRITON_INTERPRET="0", TRITON_LIBCUDA_PATH=folder, TRITON_CACHE_DIR=folder)

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    mock.patch("fourier_act.backends.triton._check_gpu").start()
    mock.patch.object(private, "cuda_calls", return_value=[lambda index: 0] * 3).start()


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


def microseconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    for _ in range(CALLS):
        call()
    return (time.process_time() - start) / CALLS * 1e6


def main() -> None:
    torch.set_num_threads(1)
    modules = {"FAct on Triton": fa.FourierActivation(), "An empty autograd Function": Idle()}
    calls = [call for module in modules.values() for call in passes(module)]
    with tempfile.TemporaryDirectory() as folder:
        use_idle_driver(folder)
        with fa.use_backend("triton"):
            # In turns, so that a busy spell falls on every case. The first turn compiles.
            rounds = [[microseconds(call) for call in calls] for _ in range(1 + ROUNDS)][1:]
    medians = iter(f"{statistics.median(times):.0f}" for times in zip(*rounds, strict=True))
    rows = [[name, next(medians), next(medians)] for name in modules]
    print(markdown(Table("Median CPU time, µs", ["Module", "Forward", "With backward"], rows)))


if __name__ == "__main__":
    main()
