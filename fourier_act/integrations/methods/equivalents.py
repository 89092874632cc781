"""What runs in the place of another library's activation, which itself stays in the model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fourier_act.fuser import CannotFuse, Fused, examine, fused_view, run_fused
from fourier_act.integrations.inspection.traits import comparable, known_formula, settings_of
from fourier_act.modules.layers import Layer, is_intercepted
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.recompute import Pure
from fourier_act.modules.twins import own_class


@dataclass(frozen=True, slots=True)
class Known:
    """Our module, for a function or a library's class that is known to compute its formula."""

    ours: nn.Module
    code: Any = None  # the forward of the module's class, unless it is for a function
    settings: tuple[tuple[str, Any], ...] = ()

    def in_place_of(self, layer: Any) -> Layer:
        if self.code is None:
            return self.ours
        is_same = isinstance(layer, nn.Module) and not is_intercepted(layer) and self._equals(layer)
        return self.ours if is_same else layer

    def forward(self, module: nn.Module, own: Any, x: Tensor) -> Any:
        return self.ours(x) if self._equals(module) else own(module, x)

    def _equals(self, layer: nn.Module) -> bool:
        kind = type(layer)
        if kind.forward is not self.code and own_class(kind).forward is not self.code:
            return False
        for name, value in self.settings:
            now = layer.__dict__.get(name)
            if now is not value and comparable(now) != comparable(value):
                return False
        return True


@dataclass(frozen=True, slots=True)
class Traced:
    """`fuse`, for any other module. It follows the module's code at each call."""

    def in_place_of(self, layer: Any) -> Layer:
        if not isinstance(layer, nn.Module) or is_ours(layer) or is_intercepted(layer):
            return layer  # type: ignore[no-any-return]
        return Pure(layer) if is_compiling() else fused_view(layer)

    def forward(self, module: nn.Module, own: Any, x: Tensor) -> Any:
        return run_fused(module, partial(own, module), x)


Equivalent = Known | Traced


def equivalent_of(layer: Any) -> Equivalent | None:
    """None for one of ours, and for one that no kernel computes."""
    if is_ours(layer):
        return None
    if (formula := known_formula(layer)) is not None:
        if not isinstance(layer, nn.Module):
            return Known(formula.module())
        return Known(formula.module(), own_class(type(layer)).forward, settings_of(layer))
    if not isinstance(layer, nn.Module):
        return None
    try:
        return Traced() if isinstance(layer, Fused) or not examine(layer).inplace else None
    except CannotFuse:
        return None
