"""The classes whose torch.nn namesakes take other arguments than their formulas do."""

from typing import Any

import torch
from torch import Tensor

from fourier_act.catalogue import definitions, variants
from fourier_act.contract.arguments import checked_argument, checked_choice, checked_integer
from fourier_act.contract.op import Op
from fourier_act.modules.base import parameter
from fourier_act.modules.builtin import BUILTIN
from fourier_act.modules.elementwise import Elementwise, WithBuiltin

__all__ = ["GELU", "Identity", "LeakyReLU", "PReLU", "Softplus"]

Device = torch.device | str | None

_GELU = {"none": Op("gelu"), "tanh": Op("gelu_tanh")}
_LARGEST = torch.finfo(torch.float32).max


def _one_of(name: str, value: Any, default: Any, alias: str, other: Any) -> Any:
    if other is not None and value != default:
        raise TypeError(f"{alias} is torch.nn's name for {name}, so give only one of them")
    return value if other is None else other


class GELU(Elementwise):
    """x Phi(x). Gaussian error linear unit (Hendrycks and Gimpel, 2016).

    With `approximate="tanh"` it computes `GELUTanh`. `inplace` is accepted and has no effect.
    """

    definition = definitions.gelu
    approximate = "none"

    def __init__(
        self,
        approximate: str = "none",
        *,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._set_up({}, device, dtype)
        self.approximate = checked_choice("approximate", approximate, _GELU)

    def bind(self) -> tuple[Op, Tensor | None]:
        return _GELU[self.approximate], None

    def extra_repr(self) -> str:
        return "" if self.approximate == "none" else f"approximate={self.approximate!r}"


class Softplus(Elementwise):
    """ln(1 + e^(beta x)) / beta. Softplus (Dugas et al., 2000).

    Where beta x is above `threshold` it is x itself. It needs none to stay finite, so by default
    there is none. `inplace` is accepted and has no effect.
    """

    definition = definitions.softplus
    beta = 1.0
    threshold: float | None = None

    def __init__(
        self,
        beta: float = 1.0,
        threshold: float | None = None,
        *,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._set_up({}, device, dtype)
        limits = variants.scaled_softplus.arguments
        self.beta = checked_argument("beta", beta, limits["beta"])
        if self.beta == 0:
            raise ValueError("beta must not be 0")
        if threshold is not None and threshold != torch.inf:
            self.threshold = checked_argument("threshold", threshold, limits["threshold"])

    def bind(self) -> tuple[Op, Tensor | None]:
        if self.beta == 1 and self.threshold is None:
            return super().bind()
        threshold = _LARGEST if self.threshold is None else self.threshold
        return Op("scaled_softplus", (), (float(self.beta), float(threshold))), None

    def extra_repr(self) -> str:
        is_default = self.beta == 1 and self.threshold is None
        return "" if is_default else f"beta={self.beta}, threshold={self.threshold}"


class LeakyReLU(WithBuiltin):
    """x if x > 0, else slope x. Leaky ReLU (Maas et al., 2013).

    `negative_slope` is torch.nn's name for `slope`. `inplace` is accepted and has no effect.
    """

    definition = definitions.leaky_relu
    builtin = BUILTIN["leaky_relu"]
    slope: float

    def __init__(
        self,
        slope: float = 0.01,
        inplace: bool = False,
        *,
        negative_slope: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        slope = _one_of("slope", slope, 0.01, "negative_slope", negative_slope)
        self._set_up({"slope": slope}, device, dtype)

    @property
    def negative_slope(self) -> float:
        return self.slope

    @negative_slope.setter
    def negative_slope(self, slope: float) -> None:
        self.slope = slope


class PReLU(WithBuiltin):
    """x if x > 0, else weight x. Parametric ReLU (He et al., 2015).

    `weight` is learnable. There is one value for each of `channels` along `axis`, by default the
    last, or one shared value if `channels` is None or 1. With `trainable=False` it is a buffer.

    `init` is torch.nn's name for `weight`. `num_parameters` is its name for `channels`, and makes
    the default axis 1, as it is there. `inplace` is accepted and has no effect.
    """

    definition = definitions.prelu
    builtin = BUILTIN["prelu"]
    weight: Tensor

    def __init__(
        self,
        channels: int | None = None,
        init: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight: float = 0.25,
        num_parameters: int | None = None,
        axis: int | None = None,
        trainable: bool = True,
        inplace: bool = False,
    ) -> None:
        weight = _one_of("weight", weight, 0.25, "init", init)
        channels = _one_of("channels", channels, None, "num_parameters", num_parameters)
        if channels is not None and checked_integer("channels", channels, low=1) == 1:
            channels = None
        if axis is None:
            axis = -1 if num_parameters is None else 1
        self._set_up({"weight": weight}, device, dtype, channels, axis, trainable)

    def _builtin_arguments(self) -> list[Any]:
        weight = parameter(self, "weight")
        return [weight] if weight.shape == (self.channels or 1,) else []


class Identity(WithBuiltin):
    """x. No nonlinearity. As nn.Identity does, it takes any arguments and ignores them."""

    definition = definitions.identity
    builtin = BUILTIN["identity"]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._set_up({}, None, None)
