"""The rational activation (RAF): its function and its module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fourier_act.contract.arguments import checked_choice, checked_flag, checked_integer
from fourier_act.contract.checks import check_floating
from fourier_act.contract.formulas.rational import FORMS, MAX_DEGREE
from fourier_act.contract.op import COMPUTE_DTYPE, ROWS_SCALED, ROWS_UNCHANGED, Op
from fourier_act.modules.base import Activation, check_shape, parameter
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


def _bind(
    numerator: Tensor,
    denominator: Tensor,
    degrees: tuple[int, int],
    version: str,
    input_scaling: bool,
    training: bool,
) -> tuple[Op, Tensor]:
    table = torch.cat([numerator, denominator])
    if training and version == "D":
        table = table * (uniform(sum(degrees) + 1, table) * (2 * NOISE) + (1 - NOISE))
    sizes = (*degrees, FORMS.index(VERSIONS[version]))
    return Op("rational", sizes, (), -1, ROWS_SCALED if input_scaling else ROWS_UNCHANGED), table


def _degree(name: str, coefficients: Tensor, has_constant: bool, x: Tensor) -> int:
    check_floating(name, coefficients)
    if coefficients.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {coefficients.device}")
    extra = int(has_constant)
    if coefficients.dim() != 1 or not 1 <= coefficients.shape[0] - extra <= MAX_DEGREE:
        raise ValueError(
            f"{name} must be a vector of {1 + extra} to {MAX_DEGREE + extra} coefficients, "
            f"got shape {tuple(coefficients.shape)}"
        )
    return coefficients.shape[0] - extra


def raf(
    x: Tensor,
    numerator: Tensor,
    denominator: Tensor,
    version: str = "A",
    *,
    input_scaling: bool = False,
    training: bool = False,
) -> Tensor:
    """P(x) / Q(x), as `RationalActivation` describes. The lengths give the degrees."""
    if proxies.is_proxy(x):
        options = {"input_scaling": input_scaling, "training": training}
        return proxies.record(raf, x, numerator, denominator, version, **options)
    check_floating("x", x)
    version = checked_choice("version", version, VERSIONS)
    input_scaling = checked_flag("input_scaling", input_scaling)
    training = checked_flag("training", training)
    degrees = (
        _degree("numerator", numerator, True, x),
        _degree("denominator", denominator, version == "C", x),
    )
    dtype = COMPUTE_DTYPE[x.dtype]
    op, table = _bind(
        numerator.to(dtype), denominator.to(dtype), degrees, version, input_scaling, training
    )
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
    """

    numerator: Tensor
    denominator: Tensor

    def __init__(
        self,
        degrees: Sequence[int] = (5, 4),
        version: str = "A",
        approx_func: str = "gelu",
        trainable: bool = True,
        input_scaling: bool = False,
        *,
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
        self._shapes = (m + 1,), (n + (self.version == "C"),)
        self._add_state("numerator", self._shapes[0], trainable, device, dtype)
        self._add_state("denominator", self._shapes[1], trainable, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        from fourier_act.modules.rational_fit import fit

        start = fit(*TARGETS[self.approx_func], self.degrees, VERSIONS[self.version])
        with torch.no_grad():
            for state, values in zip((self.numerator, self.denominator), start, strict=True):
                assign(state, values)

    def bind(self) -> tuple[Op, Tensor]:
        p, d = parameter(self, "numerator"), parameter(self, "denominator")
        check_shape("numerator", p, self._shapes[0])
        check_shape("denominator", d, self._shapes[1])
        return _bind(p, d, self.degrees, self.version, self.input_scaling, self.training)

    def extra_repr(self) -> str:
        shown = f"degrees={self.degrees}, version={self.version!r}"
        shown += f", approx_func={self.approx_func!r}"
        shown += "" if self.trainable else ", trainable=False"
        return shown + (", input_scaling=True" if self.input_scaling else "")
