"""A base activation plus a Fourier series.

Sizes: the series', then the base's place in BASES. Constants: omega, and swish's beta.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fourier_act.contract.formulas import fourier
from fourier_act.contract.op import Op

NAME = "residual"
# As csrc/functors/residual.h lists them. With none, it is the series that another base is added to.
BASES = (None, "gelu", "gelu_tanh", "swish", "relu", "relu2")
# These run as swish, with this beta.
_SWISHES = {"silu": 1.0, "quick_gelu": 1.702}


def width(sizes: tuple[int, ...]) -> int:
    if len(sizes) != 3 or not 0 <= sizes[2] < len(BASES):
        raise ValueError(f"sizes must be a series' and a base under {len(BASES)}, got {sizes}")
    return fourier.width(sizes[:2])


def fuses(base: Op | None) -> bool:
    return base is not None and (base.functor in BASES or base.functor in _SWISHES)


def on_base(call: Op, base: Op | None) -> Op:
    """The call of a series, or of a residual curve, on a base that `fuses` or on none."""
    name, beta = None, 0.0
    if base is not None:
        name = "swish" if base.functor in _SWISHES else base.functor
        beta = base.constants[0] if base.constants else _SWISHES.get(base.functor, 0.0)
    sizes = (call.sizes[0], call.sizes[1], BASES.index(name))
    return Op(NAME, sizes, (call.constants[0], beta), *call[3:])  # quicker than _replace


def base_of(call: Op) -> Op | None:
    """The same call of the base alone, if it has one."""
    name = BASES[call.sizes[2]] if call.functor == NAME else None
    if name is None:
        return None
    constants = call.constants[1:] if name == "swish" else ()
    return call._replace(functor=name, sizes=(), constants=constants)


def series(x: Tensor, columns: Sequence[Tensor], sizes: tuple[int, ...], omega: float) -> Tensor:
    """Where the angle is not finite it is taken at 0, so that a series of zeros adds nothing."""
    angle = x.detach() * (columns[-1].detach() if sizes[1] else omega)
    return fourier.series(torch.where(angle.abs() < math.inf, x, 0), columns, sizes[:2], omega)
