"""PyTorch's own operators, where they keep all of our promises and a kernel of ours is no faster.

Some are at the memory limit in float32 and float64. The others serve only a CPU input that is too
small for a kernel to make up for our cost in Python.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from fourier_act.backends import requested
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.ops.dispatch import ORDINARY_TYPES

_WIDE = (torch.float32, torch.float64)
# The most elements that count as small, for a formula with an exponential and for one without.
_FEW, _MANY = 2048, 131072


@dataclass(frozen=True, slots=True)
class Builtin:
    operator: Callable[..., Tensor]  # of x and the definition's arguments
    small: int = _FEW
    at_any_size: Collection[torch.dtype] = ()
    trains: bool = True
    # Of x, the channels' axis and the arguments: whether the operator takes them.
    takes: Callable[..., bool] | None = None

    def serves(self, x: object) -> bool:
        """Never for a backend asked for by name. Not to be asked under torch.compile."""
        if not isinstance(x, Tensor) or requested.name:
            return False
        dtype = x.dtype
        return dtype in self.at_any_size or (
            not is_dynamo_compiling()
            and type(x) is Tensor
            and x.is_cpu
            and dtype in COMPUTE_DTYPE
            and not x.is_nested
            and type(size := x.numel()) is int  # which under torch.jit.trace it is not
            and size <= self.small
            and (self.trains or not x.requires_grad)
        )


def _relu(x: Tensor) -> Tensor:
    return torch.relu(x) if x.dtype in _WIDE else torch.threshold(x, 0, 0)  # which keeps its input


def _prelu_takes(x: Tensor, axis: int, weight: Any) -> bool:
    if type(weight) not in ORDINARY_TYPES or weight.dtype is not x.dtype or not weight.is_cpu:
        return False
    shape = weight.shape
    if shape != (1,) and not (axis in (1, 1 - x.dim()) and x.dim() > 1 and shape == (x.shape[1],)):
        return False
    trains = weight.requires_grad and torch.is_grad_enabled()
    return not (trains or torch.is_autocast_enabled("cpu"))  # which would round the result


def _limit_fits(x: Tensor, axis: int, limit: float) -> bool:
    return x.dtype in _WIDE or abs(limit) <= torch.finfo(x.dtype).max


_at_memory_limit = partial(Builtin, small=_MANY, at_any_size=_WIDE)

BUILTIN = {
    "identity": Builtin(lambda x: x, at_any_size=COMPUTE_DTYPE),
    "relu": _at_memory_limit(_relu),
    "relu6": _at_memory_limit(functional.relu6),
    "leaky_relu": _at_memory_limit(functional.leaky_relu),
    "hardswish": _at_memory_limit(functional.hardswish),
    "brelu": _at_memory_limit(
        lambda x, bound: functional.hardtanh(x, 0.0, bound), takes=_limit_fits
    ),
    "dis_relu": _at_memory_limit(
        lambda x, delta: torch.threshold(x, -delta, -delta), takes=_limit_fits
    ),
    "vrelu": Builtin(torch.abs, _MANY),
    "silu": Builtin(functional.silu),
    "elu": Builtin(functional.elu),
    "selu": Builtin(functional.selu),
    # These keep their output, which the caller could then not change in place.
    "sigmoid": Builtin(torch.sigmoid, trains=False),
    "tanh": Builtin(torch.tanh, trains=False),
    # The gradients of these miss one of our promises.
    "celu": Builtin(functional.celu, trains=False),
    "prelu": Builtin(torch.prelu, trains=False, takes=_prelu_takes),
    "arctan": Builtin(torch.atan, trains=False),
    # Its slope has only float32's digits.
    "hardsigmoid": Builtin(functional.hardsigmoid, _MANY, (torch.float32,), trains=False),
}
