"""Tensors that a Function saved for its backward pass."""

from typing import Any

import torch
from torch import Tensor


def as_saved(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """In its own dtype. A saved-tensor hook may hand back another, which a kernel misreads."""
    if tensor is None or tensor.dtype == dtype:
        return tensor
    if not dtype.is_floating_point:
        raise TypeError(f"a saved-tensor hook must keep the seed {dtype}, got {tensor.dtype}")
    return tensor.to(dtype)
