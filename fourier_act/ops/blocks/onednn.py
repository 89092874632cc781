"""oneDNN's float32 product. The choice goes by processor, dtype and size, never by a timing.

PyTorch's float32 products are MKL's, which uses AVX-512 only on Intel's processors. On AMD's, the
oneDNN that PyTorch also ships is over twice as fast. But it generates code for each shape, about a
megabyte that is never freed, so it gets only a few numbers of rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourier_act.contract import private
from fourier_act.ops.blocks.autocast import without_autocast
from fourier_act.ops.dispatch import ORDINARY_TYPES, in_memory

# With less work than this, generating the code takes longer than the product saves, and a product
# of few rows is limited by memory in any case.
LEAST_ROWS, LEAST_MULTIPLICATIONS = 32, 2**25
# A block gives it a multiple of this many rows, and the rest as a tile of its own.
WHOLE = 512

_MKL: Any = torch.backends.mkl
_ONEDNN: Any = torch.backends.mkldnn


def _is_faster() -> bool:
    if not (_MKL.is_available() and _ONEDNN.is_available() and private.onednn_linear):
        return False
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # which only AMD's have
    return bool(is_amd) and torch.backends.cpu.get_cpu_capability() == "AVX512"


IS_FASTER = _is_faster()


def suits(x: Tensor, weight: Tensor) -> bool:
    """Whether to use it for x times the transposed weight, under the caller's settings."""
    if not (IS_FASTER and x.is_cpu):
        return False
    elements = x.numel()
    # A tracer's size may change, and is looked at when the graph runs.
    if type(elements) is int and type(weights := weight.numel()) is int:
        inputs = weight.shape[1]
        if elements < LEAST_ROWS * inputs or elements * weights < LEAST_MULTIPLICATIONS * inputs:
            return False
    return (
        x.dtype is weight.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and _ONEDNN.enabled
        and _ONEDNN.matmul.fp32_precision in ("none", "ieee")
    )


def round_rows(rows: int) -> int:
    """The next number of rows that oneDNN gets."""
    step = 64 if type(rows) is not int or rows <= WHOLE else 128
    return (rows + step - 1) // step * step


def with_zero_rows(tensor: Tensor, rows: int) -> Tensor:
    extra = rows - tensor.shape[0]
    return tensor if type(extra) is int and not extra else functional.pad(tensor, (0, 0, 0, extra))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for rows of x. Where autograd records it, that is what runs."""
    return _product(x, weight, bias, pads=True)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The transposed `grad` times x."""
    rows = round_rows(x.shape[0])
    left, right = with_zero_rows(grad, rows).t(), with_zero_rows(x, rows).t()
    if left.shape[0] <= right.shape[0]:  # oneDNN copies its first operand, so take the narrower
        return _product(left, right, None, pads=False)
    return _product(right, left, None, pads=False).t().contiguous()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, pads: bool) -> Tensor:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    is_traced = type(x).__name__ in private.TRANSPARENT_SUBCLASSES
    if is_recorded or not _fit(x, weight, bias) or not (is_traced or in_memory(*tensors)):
        return functional.linear(x, weight, bias)
    if type(x) not in ORDINARY_TYPES:
        output: Tensor = torch.ops.fourier_act.linear(x, weight, bias, pads)
        return output
    # It reads a dense weight where it lies, transposed or not, and nothing else.
    weight = weight if weight.t().is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    padded = with_zero_rows(x, round_rows(len(x))) if pads else x
    product: Tensor = private.onednn_linear(padded, weight, bias)
    return product if padded is x else product[: len(x)]


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """If they do not, F.linear says what is wrong."""
    if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
        return False
    are_matrices = x.dim() == weight.dim() == 2
    return are_matrices and x.shape[1] == weight.shape[1] and x.dtype is weight.dtype


def _registered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, pads: bool) -> Tensor:
    with without_autocast(x):
        if not (_fit(x, weight, bias) and suits(x, weight)):
            return functional.linear(x, weight, bias)
        return _product(x, weight, bias, pads).contiguous()


def _linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None, pads: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# Inductor would turn any standard operator back into MKL's product.
torch.library.define(
    "fourier_act::linear",
    "(Tensor x, Tensor weight, Tensor? bias, bool pads) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("fourier_act::linear", "CPU", _registered_linear)
torch.library.register_fake("fourier_act::linear", _linear_shape)
