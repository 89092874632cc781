"""The fused CUDA kernels, on PyTorch's current stream and with its allocator."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fourier_act.backends import native
from fourier_act.backends.fused import Fused
from fourier_act.backends.interface import Backend, BackendUnavailable
from fourier_act.contract import private


def allocate(x: Tensor, size: int) -> Tensor:
    """The workspace for a call's partial sums."""
    return x.new_empty(size, dtype=torch.uint8)


def _fused(library: ModuleType) -> Backend:
    enter, leave, current_stream = private.cuda_calls()
    launch = library.run

    def run(*arguments: Any) -> None:
        index = arguments[2].get_device()
        previous = enter(index)
        try:
            launch(current_stream(index), allocate, *arguments)
        finally:
            leave(previous)

    return Fused("cuda", run, run)


def load(device: torch.device, functor: str, dtype: torch.dtype) -> Backend:
    if device.type != "cuda":
        raise BackendUnavailable(f"it takes CUDA tensors, and x is on {device}")
    if torch.version.hip:
        raise BackendUnavailable("it runs on NVIDIA GPUs, and this PyTorch is built for ROCm")
    library = native.import_library("_cuda")
    if not torch.cuda.is_available():
        raise BackendUnavailable("PyTorch finds no GPU")
    if not library.has_functor(functor):
        raise BackendUnavailable(f"it holds the built-in activations, and {functor} is not one")
    with torch.cuda.device(device):
        problem = library.probe()
    if problem:
        major, minor = torch.cuda.get_device_capability(device)
        raise BackendUnavailable(
            f"its library cannot run on {device}: {problem}. Install the package again with an "
            f"nvcc that the driver supports, and {major}.{minor} in TORCH_CUDA_ARCH_LIST"
        )
    return _fused(library)
