"""A block's matrix products. The choice goes by processor, dtype and size, never by a timing.

PyTorch's float32 products are MKL's, which uses AVX-512 only on Intel's processors. On AMD's, the
oneDNN that PyTorch also ships is over twice as fast.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fourier_act.contract import private
from fourier_act.ops.dispatch import ORDINARY_TYPES, in_memory

# oneDNN builds a primitive for each new shape. With less work than this, that takes longer than
# the product saves, and a product of few rows is limited by memory in any case.
LEAST_ROWS, LEAST_MULTIPLICATIONS = 32, 2**25

_MKL: Any = torch.backends.mkl
_ONEDNN: Any = torch.backends.mkldnn


def _onednn_is_faster() -> bool:
    if not (_MKL.is_available() and _ONEDNN.is_available() and private.onednn_linear):
        return False
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # which only AMD's have
    return bool(is_amd) and torch.backends.cpu.get_cpu_capability() == "AVX512"


ONEDNN_IS_FASTER = _onednn_is_faster()


def is_autocast(x: Tensor) -> bool:
    device = x.device.type
    # torch 2.11 cannot trace the second question, as compiled autograd would.
    is_available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return is_available and torch.is_autocast_enabled(device)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For products whose operands already have the dtype that they are to run in."""
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which nn.Linear would multiply it."""
    is_cast = is_autocast(tensor) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype


def _suits_onednn(*tensors: Tensor | None) -> bool:
    """Of the tensors and the caller's settings. It has no gradient, and ignores autocast."""
    given = [tensor for tensor in tensors if tensor is not None]
    return (
        all(tensor.dtype is torch.float32 and tensor.is_cpu for tensor in given)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given))
        and not (torch.is_autocast_enabled("cpu") or private.transforming())
        and _ONEDNN.enabled
        and _ONEDNN.matmul.fp32_precision in ("none", "ieee")
    )


def _takes_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """For x times the transposed weight."""
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        return False  # F.linear says what is wrong.
    if bias is not None and bias.shape != weight.shape[:1]:
        return False
    elements, (outputs, inputs) = x.numel(), weight.shape
    # A tracer's size may change, and is looked at when the graph runs.
    if isinstance(elements, int) and isinstance(outputs, int):
        is_large = elements >= LEAST_ROWS * inputs and elements * outputs >= LEAST_MULTIPLICATIONS
        if not is_large:
            return False
    is_traced = type(x).__name__ in private.TRANSPARENT_SUBCLASSES
    return (is_traced or in_memory(x, weight, bias)) and _suits_onednn(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (ONEDNN_IS_FASTER and _takes_onednn(x, weight, bias)):
        return functional.linear(x, weight, bias)
    if type(x) not in ORDINARY_TYPES:
        output: Tensor = torch.ops.fourier_act.linear(x, weight, bias)
        return output
    # It reads a dense weight where it lies, transposed or not, and nothing else.
    weight = weight if weight.t().is_contiguous() else weight.contiguous()
    product: Tensor = private.onednn_linear(x, weight, None if bias is None else bias.contiguous())
    return product


def input_gradient(grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
    """For rows of `grad`, added to `total` if there is one."""
    if ONEDNN_IS_FASTER and _takes_onednn(grad, weight.t()):
        part = linear(grad, weight.t())
        return part if total is None else part.add_(total)
    return grad.mm(weight) if total is None else total.addmm(grad, weight)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """For rows of both. It is laid out as the weight is, so that autograd need not copy it."""
    left, right = (grad, x) if weight.is_contiguous() else (x, grad)
    if not (ONEDNN_IS_FASTER and _takes_onednn(left.t(), right.t())):
        product = left.t().mm(right)
    elif left.shape[1] <= right.shape[1]:  # oneDNN copies its first operand, so take the narrower
        product = linear(left.t(), right.t())
    else:
        product = linear(right.t(), left.t()).t().contiguous()
    return product if weight.is_contiguous() else product.t()


def _registered_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with without_autocast(x):
        return linear(x, weight, bias).contiguous()


def _linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# Inductor would turn any standard operator back into MKL's product.
torch.library.define(
    "fourier_act::linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("fourier_act::linear", "CPU", _registered_linear)
torch.library.register_fake("fourier_act::linear", _linear_shape)
