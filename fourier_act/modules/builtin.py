"""PyTorch's own operators, where they are at the memory limit and keep all of our promises.

There a fused kernel could add only its cost in Python. In 16 bits our kernels are the faster.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from fourier_act.backends import requested
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.ops.tensors import exporting

_WIDE = (torch.float32, torch.float64)

# By definition: the dtypes, and a function of x and the definition's constants.
BUILTIN: dict[str, tuple[tuple[torch.dtype, ...], Callable[..., Tensor]]] = {
    "identity": (tuple(COMPUTE_DTYPE), lambda x: x),
    "relu": (_WIDE, torch.relu),
    "relu6": (_WIDE, functional.relu6),
    "leaky_relu": (_WIDE, functional.leaky_relu),
    "hardswish": (_WIDE, functional.hardswish),
    "brelu": (_WIDE, lambda x, bound: functional.hardtanh(x, 0.0, bound)),
    "dis_relu": (_WIDE, lambda x, delta: torch.threshold(x, -delta, -delta)),
}
# For their backward Inductor keeps a mask of bytes, which on a CPU costs 30 times the operator.
_MASKED = ("relu", "relu6", "leaky_relu", "brelu", "dis_relu")


def stands_in(name: str, x: object) -> bool:
    """Never for a backend asked for by name."""
    if not (isinstance(x, Tensor) and x.dtype in BUILTIN[name][0]) or requested.name:
        return False
    masked = is_dynamo_compiling() and name in _MASKED and x.is_cpu and x.requires_grad
    return not masked or exporting()
