"""The rational activation (RAF): its function and its module."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fourier_act.contract.arguments import checked_choice, checked_flag, checked_integer
from fourier_act.contract.checks import check_floating
from fourier_act.contract.formulas.rational import FORMS, MAX_DEGREE
from fourier_act.contract.op import COMPUTE_DTYPE, ROWS_SCALED, ROWS_UNCHANGED, Op
from fourier_act.modules.base import Activation, check_shape, parameter
from fourier_act.modules.tables import spread_groups
from fourier_act.ops import proxies
from fourier_act.ops.distributed import assign, uniform
from fourier_act.ops.router import activate

__all__ = ["RationalActivation"]

# Each version's form of Q.
VERSIONS = {"A": "A", "B": "B", "C": "C", "D": "B", "N": "N"}
# In training, version D moves each coefficient by up to this share of itself.
NOISE = 0.1
# The curves that a RAF can start as: a definition's name, and its constants.
TARGETS: dict[str, tuple[str, tuple[float, ...]]] = {
    "gelu": ("gelu", ()),
    "relu": ("relu", ()),
    "leaky_relu": ("leaky_relu", (0.01,)),
    "leaky_relu_0.1": ("leaky_relu", (0.1,)),
    "sigmoid": ("sigmoid", ()),
    "tanh": ("tanh", ()),
    "swish": ("silu", ()),
    "silu": ("silu", ()),
    "identity": ("identity", ()),
}


class _Groups(NamedTuple):
    """Equal groups of adjacent channels, each with a rational of its own."""

    number: int
    channels: int
    axis: int


def _check_groups(groups: _Groups, input_scaling: bool) -> None:
    if groups.channels % groups.number:
        raise ValueError(f"groups must divide the {groups.channels} channels, got {groups.number}")
    if input_scaling:
        raise ValueError(f"groups must be 1 with input_scaling, got {groups.number}")


def _bind(
    numerator: Tensor,
    denominator: Tensor,
    degrees: tuple[int, int],
    version: str,
    input_scaling: bool,
    training: bool,
    groups: _Groups | None,
    x: Tensor | None,
) -> tuple[Op, Tensor]:
    table = torch.cat([numerator, denominator], 1 if groups else 0)
    width = sum(degrees) + 1 + (version == "C")
    if training and version == "D":
        draws = uniform((groups.number if groups else 1) * width, table, x)
        draws = draws.view(-1, width) if groups else draws
        table = table * (draws * (2 * NOISE) + (1 - NOISE))
    sizes = (*degrees, FORMS.index(VERSIONS[version]))
    if groups:
        table = spread_groups(table, (groups.number, width), groups.channels)
        return Op("rational", sizes, (), groups.axis), table
    return Op("rational", sizes, (), -1, ROWS_SCALED if input_scaling else ROWS_UNCHANGED), table


def _degree(name: str, coefficients: Tensor, has_constant: bool, x: Tensor) -> int:
    check_floating(name, coefficients)
    if coefficients.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {coefficients.device}")
    extra = int(has_constant)
    is_table = coefficients.dim() == 1 or (coefficients.dim() == 2 and coefficients.shape[0] > 0)
    if not is_table or not 1 <= coefficients.shape[-1] - extra <= MAX_DEGREE:
        raise ValueError(
            f"{name} must be a vector of {1 + extra} to {MAX_DEGREE + extra} coefficients, "
            f"or one for each group, got shape {tuple(coefficients.shape)}"
        )
    return coefficients.shape[-1] - extra


def _groups_of(x: Tensor, numerator: Tensor, denominator: Tensor, axis: int) -> _Groups | None:
    if numerator.shape[:-1] != denominator.shape[:-1]:
        raise ValueError(
            "numerator and denominator must have the same groups, got shapes "
            f"{tuple(numerator.shape)} and {tuple(denominator.shape)}"
        )
    if numerator.dim() == 1:
        return None
    if not -x.dim() <= checked_integer("axis", axis) < x.dim() or not x.shape[axis]:
        raise ValueError(f"axis {axis} must hold the channels of x, of shape {tuple(x.shape)}")
    return _Groups(numerator.shape[0], x.shape[axis], axis)


def raf(
    x: Tensor,
    numerator: Tensor,
    denominator: Tensor,
    version: str = "A",
    *,
    input_scaling: bool = False,
    training: bool = False,
    axis: int = -1,
) -> Tensor:
    """P(x) / Q(x), as `RationalActivation` describes. The lengths give the degrees.

    With a row of coefficients for each, equal groups of the channels on `axis` have their own.
    """
    if proxies.is_proxy(x):
        options = {"input_scaling": input_scaling, "training": training, "axis": axis}
        return proxies.record(raf, x, numerator, denominator, version, **options)
    check_floating("x", x)
    version = checked_choice("version", version, VERSIONS)
    input_scaling = checked_flag("input_scaling", input_scaling)
    training = checked_flag("training", training)
    degrees = (
        _degree("numerator", numerator, True, x),
        _degree("denominator", denominator, version == "C", x),
    )
    if groups := _groups_of(x, numerator, denominator, axis):
        _check_groups(groups, input_scaling)
    p, d = (each.to(COMPUTE_DTYPE[x.dtype]) for each in (numerator, denominator))
    op, table = _bind(p, d, degrees, version, input_scaling, training, groups, x)
    return activate(op, x, table)


class RationalActivation(Activation):
    """P(x) / Q(x). Rational activation (Fang et al., 2022).

    P is the sum of `numerator[j]` x^j. With d = `denominator`, Q is by `version`:

    - A: 1 + sum of abs(d[k-1] x^k), k = 1..n
    - B: 1 + abs(sum of d[k-1] x^k)
    - C: 0.1 + abs(sum of d[k] x^k), k = 0..n
    - D: B, and in training each call multiplies every coefficient by a draw from U(0.9, 1.1)
    - N: 1 + sum of d[k-1] x^k, which can learn poles

    `degrees` are those of P and Q, 1 to 16. The start is a least-squares fit to `approx_func` on
    [-3, 3]. `input_scaling` first maps each row (the last axis) onto that range. `inplace` is
    accepted and has no effect.

    With `groups` above 1, the `channels` on `axis` are cut into that many equal runs, each with a
    row of coefficients of its own, as in the Kolmogorov-Arnold Transformer (Yang and Wang, 2024).
    """

    numerator: Tensor
    denominator: Tensor
    # What a pickle from before there were groups lacks.
    groups = 1
    channels: int | None = None
    axis = -1

    def __init__(
        self,
        degrees: Sequence[int] = (5, 4),
        version: str = "A",
        approx_func: str = "gelu",
        trainable: bool = True,
        input_scaling: bool = False,
        *,
        groups: int = 1,
        channels: int | None = None,
        axis: int = -1,
        inplace: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(degrees, Sequence) or len(degrees) != 2:
            raise ValueError(f"degrees must be two integers, such as (5, 4), got {degrees!r}")
        m, n = (checked_integer("degrees", degree, 1, MAX_DEGREE) for degree in degrees)
        self.degrees = (m, n)
        self.version = checked_choice("version", version, VERSIONS)
        self.approx_func = checked_choice("approx_func", approx_func, TARGETS)
        self.trainable = checked_flag("trainable", trainable)
        self.input_scaling = checked_flag("input_scaling", input_scaling)
        self.groups, self.axis = checked_integer("groups", groups, 1), checked_integer("axis", axis)
        channels = None if channels is None else checked_integer("channels", channels, 1)
        rows: tuple[int, ...] = ()
        if self.groups > 1:
            if channels is None:
                raise ValueError(f"channels must be given, to cut them into {self.groups} groups")
            _check_groups(_Groups(self.groups, channels, self.axis), self.input_scaling)
            self.channels, rows = channels, (self.groups,)
        self._shapes = (*rows, m + 1), (*rows, n + (self.version == "C"))
        self._add_state("numerator", self._shapes[0], trainable, device, dtype)
        self._add_state("denominator", self._shapes[1], trainable, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        from fourier_act.modules.rational_fit import fit

        start = fit(*TARGETS[self.approx_func], self.degrees, VERSIONS[self.version])
        with torch.no_grad():
            for state, values in zip((self.numerator, self.denominator), start, strict=True):
                assign(state, values)

    def _activate(self, x: Tensor) -> Tensor:
        op, table = self.bind_for(x)
        return activate(op, x, table, None, None)

    def bind(self) -> tuple[Op, Tensor]:
        return self.bind_for(None)

    def bind_for(self, x: Tensor | None) -> tuple[Op, Tensor]:
        p, d = parameter(self, "numerator"), parameter(self, "denominator")
        check_shape("numerator", p, self._shapes[0])
        check_shape("denominator", d, self._shapes[1])
        groups = None if self.channels is None else _Groups(self.groups, self.channels, self.axis)
        if groups:
            _check_groups(groups, self.input_scaling)
        return _bind(p, d, self.degrees, self.version, self.input_scaling, self.training, groups, x)

    def extra_repr(self) -> str:
        shown = f"degrees={self.degrees}, version={self.version!r}"
        shown += f", approx_func={self.approx_func!r}"
        if self.channels is not None:
            shown += f", groups={self.groups}, channels={self.channels}, axis={self.axis}"
        shown += "" if self.trainable else ", trainable=False"
        return shown + (", input_scaling=True" if self.input_scaling else "")
