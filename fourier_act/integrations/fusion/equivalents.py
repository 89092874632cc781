"""What runs in the place of another library's activation, which itself stays in the model.

Pickled models name these classes.
"""

from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.traits import Formula, Traits
from fourier_act.modules.fuse import fused_view, run_fused
from fourier_act.modules.layers import HUB_KERNEL, Layer
from fourier_act.modules.parameters import is_ours

FUSIONS = "_fusions"  # the attribute in which a module holds those of its methods


@dataclass(frozen=True)
class Known:
    """Our module, for a function or a library's class that is known to compute its formula."""

    formula: Formula
    ours: nn.Module = field(compare=False)
    code: Any = field(compare=False)  # the function, or the forward of the module's class
    settings: tuple[tuple[str, Any], ...] = field(default=(), compare=False)

    def in_place_of(self, layer: Any) -> Layer:
        return self.ours if self._equals(layer) else layer

    def forward(self, module: nn.Module, own: Any, x: Tensor) -> Any:
        return self.ours(x) if self._equals(module) else own(module, x)

    def _equals(self, layer: Any) -> bool:
        if not isinstance(layer, nn.Module):
            return layer is self.code
        if unfused(type(layer)).forward is not self.code:
            return False
        for name, value in self.settings:
            now = layer.__dict__.get(name)
            if now is not value and _comparable(now) != _comparable(value):
                return False
        return True


def _comparable(setting: Any) -> Any:
    """A copy of a module has other objects for its partial functions and bound methods."""
    if isinstance(setting, partial):
        return setting.func, setting.args, setting.keywords
    return setting.__func__ if isinstance(setting, MethodType) else setting


@dataclass(frozen=True)
class Traced:
    """`fuse`, for any other module. It follows the module's code at each call."""

    def in_place_of(self, layer: Any) -> Layer:
        is_foreign = isinstance(layer, nn.Module) and not is_ours(layer)
        return fused_view(layer) if is_foreign and not is_compiling() else layer  # type: ignore[no-any-return]

    def forward(self, module: nn.Module, own: Any, x: Tensor) -> Any:
        return run_fused(module, partial(own, module), x)


Equivalent = Known | Traced


def equivalent_of(layer: Any, traits: Traits) -> Equivalent | None:
    if not (traits.formula and traits.exact):
        return Traced() if traits.traced else None
    if not isinstance(layer, nn.Module):
        return Known(traits.formula, traits.formula.module(), layer)
    common = {*vars(nn.Module()), FUSIONS, HUB_KERNEL, "forward"}
    settings = tuple(each for each in vars(layer).items() if each[0] not in common)
    return Known(traits.formula, traits.formula.module(), unfused(type(layer)).forward, settings)
