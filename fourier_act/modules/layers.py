"""Which layers may be fused: those whose call is known to do nothing but their formula."""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import TypeGuard

import torch
from torch import Tensor, nn

from fourier_act.contract.arguments import checked_dropout
from fourier_act.contract.clamp import Limits
from fourier_act.contract.op import Op
from fourier_act.contract.private import has_hooks
from fourier_act.modules.base import Activation
from fourier_act.modules.elementwise import WithBuiltin
from fourier_act.ops.dispatch import ORDINARY_TYPES

Layer = Callable[[Tensor], Tensor]

# Kept to notice a library that replaces one of them on the class.
_CALL = nn.Module.__call__
_DROPOUT_FORWARD = nn.Dropout.forward
_ACTIVATION_FORWARDS = (Activation.forward, WithBuiltin.forward)
# The attribute in which the `kernels` package notes where a module's forward came from.
HUB_KERNEL = "_kernel_repo"


class TracedActivation(nn.Module):
    """What `fuse` gives. Unlike our own activations, it learns its functor only from an input."""

    def fused_binding(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, around: Op
    ) -> tuple[Op, Tensor | None] | None:
        """Its functor and table for an input like this, or None if it has to be called.

        `around` has the rest of the call, such as dropout.
        """
        raise NotImplementedError


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module could do anything other than what its class's forward does."""
    return (
        has_hooks(module)
        or ("forward" in module.__dict__ and has_another_forward(module))
        or type(module).__call__ is not _CALL
    )


def has_another_forward(module: nn.Module) -> bool:
    """Whether the instance has a forward of its own, which may compute something else.

    A kernel from the Hub, which transformers puts on activations on a GPU, computes the same. So
    does the class's forward itself, which accelerate leaves there when it removes its hook.
    """
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return True
    function = forward.__func__
    if function is type(module).forward:
        return False
    kernel = getattr(module.__dict__.get(HUB_KERNEL), "layer_name", None)
    is_the_kernels = function.__qualname__.split(".")[-2:] == [kernel, "forward"]
    return not is_the_kernels or hasattr(function, "__wrapped__")


def gate_binding(activation: Layer, limits: Limits, x: Tensor) -> tuple[Op, Tensor | None] | None:
    """The activation's `bind`, or None if it has to be called.

    That includes a clamped one with row statistics, which a kernel would take before the clamp.
    """
    binding = activation.bind_for(x) if is_fusable(activation) else None
    return None if binding and limits and binding[0].rows else binding


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor, of no subclass that could give operators another meaning."""
    return (
        type(tensor) in ORDINARY_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    )


def is_fusable(activation: Layer) -> TypeGuard[Activation]:
    """Whether `bind` says all that calling the activation would do."""
    return (
        isinstance(activation, Activation)
        and type(activation).forward in _ACTIVATION_FORWARDS
        and not is_intercepted(activation)
        and activation.is_one_functor()
    )


def dropout_rate(dropout: nn.Module | float) -> float | None:
    """The share of elements to drop now. None for a module that has to be called."""
    if not isinstance(dropout, nn.Module):
        rate = dropout
    elif is_intercepted(dropout):
        return None
    elif type(dropout) is nn.Identity:
        return 0.0
    elif type(dropout) is nn.Dropout and nn.Dropout.forward is _DROPOUT_FORWARD:
        rate = dropout.p if dropout.training else 0.0
    else:
        return None
    return checked_dropout(rate) if rate else 0.0


def check_activation(activation: object) -> None:
    if not isinstance(activation, str | nn.Module):
        raise TypeError(f"activation must be a name or a module instance, got {activation!r}")
