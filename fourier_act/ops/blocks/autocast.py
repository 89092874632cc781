"""What autocast would do to a block's products."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_autocast(x: Tensor) -> bool:
    # Reading a device's type is slow, and torch 2.11 cannot trace the question of availability.
    if x.is_cpu or x.is_cuda:
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For products whose operands already have the dtype that they are to run in."""
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which nn.Linear would multiply it."""
    is_cast = is_autocast(tensor) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype
