"""The fused CUDA kernels, on PyTorch's current stream and with its allocator."""

import torch
from torch import Tensor

from fourier_act.backends import native
from fourier_act.backends.device import on_device_of_x
from fourier_act.backends.interface import Backend, BackendUnavailable
from fourier_act.backends.kernel_backend import KernelBackend


def allocate(x: Tensor, size: int) -> Tensor:
    """The workspace for a call's partial sums."""
    return x.new_empty(size, dtype=torch.uint8)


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
            f"its library, built for {library.architectures}, cannot run on {device}, which is "
            f"sm_{major}{minor}: {problem}. Install the package again with an nvcc that the driver "
            f"supports, and {major}.{minor} in TORCH_CUDA_ARCH_LIST"
        )
    run = on_device_of_x(library.run, allocate)
    return KernelBackend("cuda", run, run, interleaves=True)
