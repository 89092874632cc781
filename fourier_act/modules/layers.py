"""Which layers may be fused: those whose call is known to do nothing but their formula."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from fourier_act.contract.arguments import checked_dropout
from fourier_act.contract.clamp import Limits
from fourier_act.contract.op import Op
from fourier_act.contract.private import has_hooks
from fourier_act.modules.base import Activation, parameter
from fourier_act.modules.elementwise import WithBuiltin
from fourier_act.modules.maxout import Maxout
from fourier_act.ops.dispatch import ORDINARY_TYPES

Layer = Callable[[Tensor], Tensor]

# Kept to notice a library that replaces one of them on the class.
_CALL = nn.Module.__call__
_LINEAR_FORWARD = nn.Linear.forward
_DROPOUT_FORWARD = nn.Dropout.forward
_ACTIVATION_FORWARDS = (Activation.forward, WithBuiltin.forward)

_ROWWISE_TYPES = (
    *(nn.Linear, nn.Dropout, nn.Identity, nn.ModuleDict, nn.Sequential, Maxout),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Mish, nn.Softplus, nn.Tanh, nn.Sigmoid),
)
_ROWWISE = {
    ("transformers.pytorch_utils", "Conv1D"),
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.dora", "DoraLinearLayer"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("bitsandbytes.nn.modules", "Linear4bit"),
}


class Projection(NamedTuple):
    """A linear map that is no module of its own, such as one expert's. The weight is (out, in)."""

    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling the module runs anything other than its class's forward."""
    return has_hooks(module) or "forward" in module.__dict__ or type(module).__call__ is not _CALL


def gate_binding(
    activation: Layer, limits: Limits, x: Tensor | None = None
) -> tuple[Op, Tensor | None] | None:
    """The activation's `bind`, or None if it has to be called.

    That includes a clamped one with row statistics, which a kernel would take before the clamp.
    """
    binding = activation.bind_for(x) if is_fusable(activation) else None
    return None if binding and limits and binding[0].rows else binding


def submodules(module: nn.Module, *names: str) -> list[Any]:
    return [parameter(module, name) for name in names]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor, of no subclass that could give operators another meaning."""
    return (
        type(tensor) in ORDINARY_TYPES and tensor.layout is torch.strided and not tensor.is_nested
    )


def linear_parameters(module: Any) -> tuple[Tensor, Tensor | None] | None:
    """The (out, in) weight and the bias of a plain projection. None if it has to be called."""
    kind = type(module)
    if kind is Projection:
        weight, bias = module
    elif kind is nn.Linear and kind.forward is _LINEAR_FORWARD and not is_intercepted(module):
        weight, bias = parameter(module, "weight"), parameter(module, "bias")
    elif _is_conv1d(kind) and not is_intercepted(module):
        weight, bias = parameter(module, "weight").t(), parameter(module, "bias")
    else:
        return None
    is_plain = is_ordinary(weight) and (bias is None or is_ordinary(bias)) and weight.numel()
    return (weight, bias) if is_plain else None


def _is_conv1d(kind: type) -> bool:
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def is_rowwise(layer: object) -> bool:
    """Whether the layer is known to treat each row of its input by itself, at every call alike."""
    if not isinstance(layer, nn.Module):
        return type(layer) is Projection
    return all(map(_is_rowwise_itself, layer.modules()))


def _is_rowwise_itself(module: nn.Module) -> bool:
    kind = type(module)
    if kind is nn.ParameterDict:  # which is never called
        return True
    if is_intercepted(module):  # A hook expects the whole batch, in its shape.
        return False
    if getattr(module, "rowwise", False) is True or (kind.__module__, kind.__name__) in _ROWWISE:
        return True
    is_known = kind in _ROWWISE_TYPES or kind.__module__ == "transformers.activations"
    # A quantised weight may scale all of its input by one number.
    return is_known and all(map(is_ordinary, module.parameters(recurse=False)))


def output_width(projection: Any) -> int | None:
    parameters = linear_parameters(projection)
    return len(parameters[0]) if parameters else getattr(projection, "out_features", None)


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
