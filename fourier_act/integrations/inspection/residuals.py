"""A residual curve as its two parts: a series, which places may share, and each place's base."""

from typing import Any, TypeGuard

from torch import Tensor, nn

from fourier_act.integrations.inspection.traits import name_of
from fourier_act.modules.fourier import FourierActivation


class ActivationFunction(nn.Module):
    """A function as the base of a curve. Pickled models name this class."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.function(x)
        return output

    def extra_repr(self) -> str:
        settings = getattr(self.function, "keywords", {})
        return ", ".join(
            [name_of(self.function), *(f"{key}={value!r}" for key, value in settings.items())]
        )


def as_module(layer: Any) -> nn.Module:
    return layer if isinstance(layer, nn.Module) else ActivationFunction(layer)


def is_residual(layer: object) -> TypeGuard[FourierActivation]:
    return isinstance(layer, FourierActivation) and layer.base is not None


def owner_of_state(layer: Any) -> object:
    """The same for all the modules that put one series on different bases."""
    return layer.state_owner if is_residual(layer) else layer


class Sharing:
    """Joins residual curves that were copied or built one by one, and belong to one series."""

    def __init__(self) -> None:
        self._first: dict[object, FourierActivation] = {}

    def joined(self, curve: nn.Module, series: object) -> nn.Module:
        if not is_residual(curve) or curve.base is None:
            return curve
        first = self._first.setdefault(series, curve)
        return curve if first.state_owner is curve.state_owner else first.on(curve.base)
