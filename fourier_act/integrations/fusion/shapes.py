"""The shapes of MLP, each with its forward.

A shape holds only the paths of its layers, and looks them up at each call. So a layer that is
wrapped, hooked or replaced later is called as it then is.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fourier_act.contract import private
from fourier_act.contract.clamp import Clamp, limits_of
from fourier_act.contract.op import GATE_FIRST, GATE_LAST, INTERLEAVED
from fourier_act.integrations.fusion.equivalents import Equivalent, Known
from fourier_act.integrations.inspection.projections import is_linear_convolution
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.modules.base import parameter
from fourier_act.modules.layers import (
    Layer,
    dropout_rate,
    is_fusable,
    is_intercepted,
    is_ordinary,
)
from fourier_act.modules.mlp import apply_dropout, feed_forward, run_block
from fourier_act.modules.parallel import on_columns_of
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.projections import of_weight
from fourier_act.ops.distributed.local_shards import distributed_weight

Dropout = Path | float  # a layer, or the rate of a call of F.dropout


def find(module: Any, path: Path) -> Any:
    for name in path:
        module = module.__dict__[name] if name in module.__dict__ else parameter(module, name)
    return module


def _has_layer(module: nn.Module, path: Path) -> bool:
    return path[-1] in private.children(find(module, path[:-1]))


@dataclass(frozen=True)
class Mlp:
    """What the shapes share. A path is empty where the MLP has no such layer."""

    act: Path
    equivalent: Equivalent | None = None
    function: Any = field(default=None, compare=False)  # called until a submodule takes its place
    first: Path = ()
    dropout: Dropout = 0.0
    last: Path = ()
    output_dropout: Dropout = 0.0
    linear_class: Any = None  # a subclass of nn.Linear that is known to equal it
    recompute: bool = False

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        raise NotImplementedError

    def activation(self, module: nn.Module, x: Tensor) -> Layer:
        is_a_call = self.function is not None and not _has_layer(module, self.act)
        layer: Layer = self.function if is_a_call else find(module, self.act)
        is_hooked = isinstance(layer, nn.Module) and is_intercepted(layer)
        if self.equivalent is None or is_hooked or not is_ordinary(x):
            return layer
        if is_a_call and isinstance(self.equivalent, Known):
            return self.equivalent.ours
        return self.equivalent.in_place_of(layer)

    def projection(self, module: nn.Module, path: Path, x: Tensor) -> Any:
        if not path:
            return None
        layer = find(module, path)
        if type(layer) is self.linear_class and is_ordinary(x) and not is_intercepted(layer):
            return of_weight(layer.weight, layer.bias)
        return layer

    def run(
        self, module: nn.Module, x: Tensor, first: Any, up: Any, act: Any, *gate: Any
    ) -> Tensor:
        last, dropout = self.projection(module, self.last, x), _dropout(module, self.dropout)
        output_dropout = _dropout(module, self.output_dropout)
        return run_block(x, first, up, act, dropout, last, output_dropout, self.recompute, *gate)


def told_of_shards(projection: Any, activation: Layer, parts: int = 1) -> Layer:
    """Under tensor parallelism, a shared curve has to know that it gets one rank's columns."""
    if distributed_weight(projection) is None:
        return activation
    return partial(on_columns_of, projection, activation, parts=parts)


def _dropout(module: nn.Module, dropout: Dropout) -> Any:
    return dropout if isinstance(dropout, float) else find(module, dropout)


@dataclass(frozen=True)
class LoneActivation(Mlp):
    """A call of an activation function that is in no MLP."""

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        return self.activation(module, x)(x)


@dataclass(frozen=True)
class PlainMlp(Mlp):
    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        first = self.projection(module, self.first, x)
        return self.run(module, x, first, None, self.activation(module, x))


@dataclass(frozen=True)
class GatedMlp(Mlp):
    up: Path = ()
    clamp: Clamp | None = None

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        first, up = self.projection(module, self.first, x), self.projection(module, self.up, x)
        return self.run(module, x, first, up, self.activation(module, x), limits_of(self.clamp))


@dataclass(frozen=True)
class PackedMlp(Mlp):
    """One projection gives both halves of the gate. A mixture of experts fuses only the gate."""

    gate_first: bool = True
    interleaved: bool = False
    clamp: Clamp | None = None

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        first, activation = self.projection(module, self.first, x), self.activation(module, x)
        if self.equivalent is None and is_ours(activation):
            activation = told_of_shards(first, activation, parts=2)
        packed = INTERLEAVED if self.interleaved else GATE_FIRST if self.gate_first else GATE_LAST
        return self.run(module, x, first, None, activation, limits_of(self.clamp), packed)


@dataclass(frozen=True)
class ConvolutionalMlp(Mlp):
    """Two 1x1 convolutions, which are Linears on a view that has its channels last."""

    def forward(self, module: nn.Module, x: Tensor) -> Tensor:
        first, last = find(module, self.first), find(module, self.last)
        activation, dropout = self.activation(module, x), _dropout(module, self.dropout)
        if _suit_any_axis(x, first, activation, dropout, last):
            fc1, fc2 = _as_linear(first), _as_linear(last)
            rows = x.movedim(1, -1)
            output = feed_forward(rows, fc1, activation, fc2, dropout, recompute=self.recompute)
            output = output.movedim(-1, 1)
            # The layout that the convolutions would have given, on which a view may count.
            if x.dim() == 3 or (x.stride(1) != 1 and first.weight.stride(-1) == 1):
                output = output.contiguous()
        else:
            output = last(apply_dropout(activation(first(x)), dropout))
        return apply_dropout(output, _dropout(module, self.output_dropout))


def _as_linear(convolution: Any) -> Any:
    return of_weight(convolution.weight.flatten(1), convolution.bias)


def _suit_any_axis(x: Tensor, first: Any, activation: Any, dropout: Any, last: Any) -> bool:
    if not (is_ordinary(x) and is_fusable(activation)) or dropout_rate(dropout) is None:
        return False
    if getattr(activation, "channels", None) or activation.bind()[0].rows:
        return False
    are_plain = (is_linear_convolution(each) and not is_intercepted(each) for each in (first, last))
    return all(are_plain) and x.dim() == first.weight.dim()
