"""The activation under a residual curve."""

from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.catalogue import CATALOGUE
from fourier_act.contract.arguments import canonical, unknown_name
from fourier_act.contract.op import Op
from fourier_act.curves.curve import Base
from fourier_act.modules import catalogue
from fourier_act.modules.layers import is_fusable, is_intercepted
from fourier_act.modules.rational import RationalActivation
from fourier_act.modules.sine import Sine

_CLASSES = {
    **{name: getattr(catalogue, definition.class_name) for name, definition in CATALOGUE.items()},
    "sine": Sine,
    "raf": RationalActivation,
}
NAMES = tuple(_CLASSES)
# Of those that a curve file can name.
_CONSTANTS = {**{name: each.constants for name, each in CATALOGUE.items()}, "sine": ("omega",)}

# Kept to notice a library that replaces one of them on the class.
_FORWARDS = {kind: kind.forward for kind in (nn.GELU, nn.SiLU, nn.ReLU)}
_GELU = {"none": Op("gelu"), "tanh": Op("gelu_tanh")}
_SILU, _RELU = Op("silu"), Op("relu")


def build(base: object, **arguments: Any) -> nn.Module:
    """A module as it is, or the named activation with these arguments."""
    if isinstance(base, nn.Module):
        return base
    if not isinstance(base, str):
        raise TypeError(f"base must be the name of an activation or a module, got {base!r}")
    name = canonical(base)
    if name not in NAMES:
        raise ValueError(
            f"{unknown_name('base', base, NAMES)} It must be a module, or any of "
            "fourier_act.ELEMENTWISE_ACTIVATIONS but fourier and maxout."
        )
    made: nn.Module = _CLASSES[name](**arguments)
    return made


def fixed_op(base: nn.Module) -> Op | None:
    """The functor that a call of the base amounts to, if it is known and has no parameters."""
    kind = type(base)
    if kind in _FORWARDS:
        if kind.forward is not _FORWARDS[kind] or is_intercepted(base):
            return None
        if isinstance(base, nn.GELU):
            return _GELU.get(base.approximate)
        return _SILU if kind is nn.SiLU else _RELU
    definition = getattr(base, "definition", None)
    if not is_fusable(base) or definition is None or definition.learnable or definition.noisy:
        return None
    return base.bind()[0]


def called(base: nn.Module, x: Tensor) -> Tensor:
    """base(x). The series keeps x for backward, so a base that may overwrite it gets a copy."""
    kind = type(base)
    is_torchs = kind.__module__ == "torch.nn.modules.activation" and not is_intercepted(base)
    spares_input = is_fusable(base) or (is_torchs and not getattr(base, "inplace", False))
    given = x if spares_input else x.clone()
    # FSDP's mixed precision leaves all of a curve in float32, and PyTorch's PReLU takes one dtype.
    value = base(given.to(base.weight.dtype) if isinstance(base, nn.PReLU) else given)
    if isinstance(x, Tensor) and not isinstance(value, Tensor):  # x may be a torch.fx proxy
        raise TypeError(f"base must return a tensor, got {type(value).__name__}")
    if isinstance(value, Tensor) and not value.is_nested and value.shape != x.shape:
        raise ValueError(
            f"base must keep the shape of its input, {tuple(x.shape)}, got {tuple(value.shape)}"
        )
    converted: Tensor = value.to(x.dtype)  # autocast may have chosen another
    return converted


def described(base: nn.Module) -> Base:
    """What a curve file says of the base. It holds no parameters, so only some can be rebuilt."""
    if type(base) is Sine and not is_intercepted(base):
        return Base("sine", {"omega": base.omega})
    op = fixed_op(base)
    if op is None or op.rows or op.functor not in CATALOGUE:
        return Base(type(base).__name__, None)
    return Base(op.functor, dict(zip(_CONSTANTS[op.functor], op.constants, strict=True)))


def rebuilt(base: Base, device: torch.device | str | None) -> nn.Module:
    if base.arguments is None:
        known = f"a {base.name}, which the file does not hold" if base.name else "not in the file"
        raise ValueError(f"it is a residual curve, and its base is {known}; give it as base=")
    if base.name not in _CONSTANTS or not base.arguments.keys() <= set(_CONSTANTS[base.name]):
        raise ValueError(f"its base, {base.name!r} with {base.arguments}, is not in the catalogue")
    return build(base.name, **base.arguments, device=device)
