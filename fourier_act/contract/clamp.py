"""The limits of a clamped gate, and what they mean in standard operators."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fourier_act.catalogue.definition import Argument
from fourier_act.contract.arguments import checked_argument

# As Op.clamp holds them: none, or Clamp's five fields, with infinity for each None.
Limits = tuple[float, ...]

_ANY, _POSITIVE = Argument(0.0), Argument(1.0, above=0)
_OPTIONAL = {
    "gate_max": _ANY,
    "activation_max": _ANY,
    "up_limit": _POSITIVE,
    "up_softcap": _POSITIVE,
}
_NONE = (math.inf, math.inf, math.inf, math.inf, 0.0)


@dataclass(frozen=True, kw_only=True)
class Clamp:
    """Limits on a gate, which then gives

        min(activation(min(gate, gate_max)), activation_max) * (cap(clip(up)) + up_offset)

    where clip holds `up` within ±`up_limit`, and cap(u) = `up_softcap` tanh(u / `up_softcap`).
    None leaves a step out. At a limit and beyond it the gradient is 0.
    """

    gate_max: float | None = None
    activation_max: float | None = None
    up_limit: float | None = None
    up_softcap: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        for name, accepted in _OPTIONAL.items():
            if getattr(self, name) not in (None, math.inf):
                checked_argument(name, getattr(self, name), accepted)
        checked_argument("up_offset", self.up_offset, _ANY)


def limits_of(clamp: Clamp | None) -> Limits:
    if clamp is None:
        return ()
    if not isinstance(clamp, Clamp):
        raise TypeError(f"clamp must be a fourier_act.Clamp or None, got {clamp!r}")
    given = clamp.gate_max, clamp.activation_max, clamp.up_limit, clamp.up_softcap, clamp.up_offset
    limits = tuple([math.inf if each is None else float(each) for each in given])
    return () if limits == _NONE else limits


def check_limits(limits: Limits) -> None:
    if len(limits) != len(_NONE):
        raise ValueError(f"clamp must be empty or hold {len(_NONE)} numbers, got {limits}")
    Clamp(**dict(zip([*_OPTIONAL, "up_offset"], limits, strict=True)))


def _at_most(x: Tensor, limit: float) -> Tensor:
    """Not by clamp, whose gradient at the limit depends on PyTorch's release."""
    return x if limit == math.inf else torch.where(x >= limit, limit, x)


def held_gate(limits: Limits, gate: Tensor) -> Tensor:
    """What the activation sees."""
    return _at_most(gate, limits[0]) if limits else gate


def after_activation(limits: Limits) -> Limits:
    """Those that are left, once an activation has been called on `held_gate`."""
    return (math.inf, *limits[1:]) if limits else ()


def gate_product(limits: Limits, activated: Tensor, up: Tensor) -> Tensor:
    _, activation_max, up_limit, up_softcap, up_offset = limits or _NONE
    if up_limit != math.inf:
        up = torch.where(up <= -up_limit, -up_limit, _at_most(up, up_limit))
    if up_softcap != math.inf:
        up = up_softcap * torch.tanh(up / up_softcap)
    return _at_most(activated, activation_max) * (up + up_offset if up_offset else up)
