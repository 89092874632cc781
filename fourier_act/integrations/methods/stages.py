"""A method that has been read, as stages that each take the one before's result.

They hold paths and no part of the model. So a layer that is wrapped, hooked or replaced later is
looked at as it then is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fourier_act.contract.clamp import Limits
from fourier_act.integrations.inspection.projections import is_linear_convolution
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.integrations.methods.equivalents import Equivalent
from fourier_act.integrations.methods.reading import Facts, find
from fourier_act.modules.layers import dropout_rate, is_fusable, is_intercepted, is_ordinary
from fourier_act.modules.mlp import apply_dropout, run_block
from fourier_act.modules.projections import of_weight

Layers = dict[Any, Any]  # by path
Step = Path | Callable[[Tensor], Tensor]  # a layer or a function
Dropout = Path | float  # a layer, or the rate of a call of F.dropout


@dataclass(slots=True)
class Called:
    step: Step

    def run(self, layers: Layers, x: Tensor, given: Tensor) -> Any:
        return (layers[self.step] if isinstance(self.step, tuple) else self.step)(x)


@dataclass(slots=True)
class Dropped:
    rate: float

    def run(self, layers: Layers, x: Tensor, given: Tensor) -> Tensor:
        return nn.functional.dropout(x, self.rate)


@dataclass(slots=True)
class InputAdded:
    def run(self, layers: Layers, x: Tensor, given: Tensor) -> Tensor:
        return x + given


@dataclass(slots=True)
class BlockStage:
    """An MLP or a gate. A path is empty where it has no such layer."""

    place: Path  # the activation's site
    activation: Step
    equivalent: Equivalent | None
    recompute: bool
    first: Path = ()
    up: Path = ()
    dropout: Dropout = 0.0
    last: Path = ()
    output_dropout: Dropout = 0.0
    limits: Limits = ()
    packed: int = 0
    is_convolutional: bool = False

    def run(self, layers: Layers, x: Tensor, given: Tensor) -> Tensor:
        step, get = self.activation, layers.get
        activation = layers[step] if isinstance(step, tuple) else step
        if self.equivalent is not None and is_ordinary(x) and not x.is_quantized:
            activation = self.equivalent.in_place_of(activation)
        first, last = get(self.first), get(self.last)
        dropout, after = (
            get(self.dropout, self.dropout),
            get(self.output_dropout, self.output_dropout),
        )
        if self.is_convolutional:
            output = _convolved(x, first, activation, dropout, last, self.recompute)
            return apply_dropout(output, after)
        up, recompute = get(self.up), self.recompute
        return run_block(
            x, first, up, activation, dropout, last, after, recompute, self.limits, self.packed
        )


Stage = Called | Dropped | InputAdded | BlockStage


@dataclass(slots=True)
class Reading:
    """What a method's code does while the facts hold. With a refusal, it has no stages."""

    code: Any
    facts: Facts
    stages: list[Stage] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)  # of its layers and other objects
    refusal: str = ""

    @property
    def blocks(self) -> list[BlockStage]:
        return [stage for stage in self.stages if isinstance(stage, BlockStage)]

    def layers_if_it_holds(self, module: nn.Module, x: Tensor) -> Layers | None:
        layers = {}
        try:
            for path in self.paths:
                layers[path] = layer = find(module, path)
                if layer is None:
                    return None
        except AttributeError:
            return None
        return layers if self.facts.hold(module, x) else None

    def is_safe_from_hooks(self, layers: Layers) -> bool:
        """A hook could change a value that the method has yet to read."""
        return not self.facts.are_read_late or not any(
            isinstance(each, nn.Module) and is_intercepted(each) for each in layers.values()
        )

    def run(self, layers: Layers, given: Tensor) -> Any:
        x = given
        for stage in self.stages:
            x = stage.run(layers, x, given)
        return x


def _convolved(
    x: Tensor, first: Any, activation: Any, dropout: Any, last: Any, recompute: bool
) -> Tensor:
    """Two 1x1 convolutions are Linears on a view that has its channels last."""
    is_batched = is_ordinary(x) and x.dim() == getattr(first, "weight", x).dim()
    if not (is_batched and suit_any_axis(first, activation, dropout, last)):
        return last(apply_dropout(activation(first(x)), dropout))  # type: ignore[no-any-return]
    fc1, fc2 = (of_weight(each.weight.flatten(1), each.bias) for each in (first, last))
    rows = x.movedim(1, -1)
    output = run_block(rows, fc1, None, activation, dropout, fc2, 0.0, recompute).movedim(-1, 1)
    # The layout that the convolutions would have given, on which a view may count.
    is_channels_first = x.dim() == 3 or (x.stride(1) != 1 and first.weight.stride(-1) == 1)
    return output.contiguous() if is_channels_first else output


def suit_any_axis(first: Any, activation: Any, dropout: Any, last: Any) -> bool:
    """Whether these convolutions, and what is between them, give the same with channels last."""
    if not is_fusable(activation) or dropout_rate(dropout) is None:
        return False
    if getattr(activation, "channels", None) or activation.bind()[0].rows:
        return False
    return all(is_linear_convolution(each) and not is_intercepted(each) for each in (first, last))
