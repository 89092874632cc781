"""Turns what a method computes into stages, and gathers the layers of each MLP into a block."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourier_act.contract.clamp import Clamp, limits_of
from fourier_act.contract.op import GATE_FIRST, GATE_LAST, INTERLEAVED
from fourier_act.integrations.inspection.projections import is_dense, is_linear_convolution
from fourier_act.integrations.inspection.tracing import FORMULA, Path, with_settings
from fourier_act.integrations.inspection.traits import is_function, works_in_place
from fourier_act.integrations.methods.equivalents import equivalent_of
from fourier_act.integrations.methods.reading import (
    ARITHMETIC,
    CodeOf,
    NotAnMlp,
    Reader,
    Value,
    find,
    half,
)
from fourier_act.integrations.methods.stages import (
    BlockStage,
    Called,
    Dropout,
    Dropped,
    InputAdded,
    Reading,
    Stage,
    Step,
)
from fourier_act.modules.layers import dropout_rate

# The activations that are to run in blocks, and whether each block keeps only its input.
Places = Mapping[Path, bool]

_SUMS, _PRODUCTS = (operator.add, torch.add), (operator.mul, torch.mul)
_NO_SHAPE = "it has none of the shapes of an MLP"


def read(module: nn.Module, code: Any, places: Places, device: str, code_of: CodeOf) -> Reading:
    reader = Reader(module, places, device, code_of)
    try:
        stages = _Parser(reader, places).stages(reader.read(code))
    except NotAnMlp as refusal:
        return Reading(code, reader.facts, refusal=str(refusal))
    return Reading(code, reader.facts, stages, sorted(reader.objects))


@dataclass(frozen=True)
class _Arithmetic:
    """Operators on one tensor and numbers. A list holds the index of an earlier result."""

    steps: tuple[tuple[Any, tuple[Any, ...], dict[str, Any]], ...]

    def __call__(self, x: Tensor) -> Tensor:
        results = [x]
        for function, args, kwargs in self.steps:
            operands = [results[each[0]] if isinstance(each, list) else each for each in args]
            results.append(function(*operands, **kwargs))
        return results[-1]


class _Parser:
    def __init__(self, reader: Reader, places: Places) -> None:
        self.reader, self.places = reader, places

    def stages(self, result: Value) -> list[Stage]:
        stages: list[Stage] = []
        while result.source is not None:
            stage, result = self._last_stage(result)
            stages.insert(0, stage)
        gathered: list[Stage] = []
        while stages:
            stage = stages.pop(0)
            gathered.append(
                self._gather(gathered, stage, stages) if type(stage) is BlockStage else stage
            )
        if not any(type(stage) is BlockStage for stage in gathered):
            raise NotAnMlp(_NO_SHAPE)
        return gathered

    def _layer(self, step: Any) -> Any:
        return find(self.reader.module, step) if type(step) is tuple else step

    def _last_stage(self, value: Value) -> tuple[Stage, Value]:
        """The stage that gives this value, and its input."""
        if value.source is F.dropout and len(value.operands) == 1:
            return Dropped(float(value.kwargs["p"] * value.kwargs["training"])), value.args[0]
        if single := _function_of_one(value):
            step, place, operand = single
            return self._block(step, place) or Called(step), operand
        for one, other in _both_ways(value):
            if value.source in _SUMS and other.source is None:
                return InputAdded(), one
            if value.source in _PRODUCTS and (gate := self._gate(one, other)):
                return gate
        raise NotAnMlp(_NO_SHAPE)

    def _block(self, step: Step, place: Path) -> BlockStage | None:
        if place not in self.places:
            return None
        return BlockStage(place, step, equivalent_of(self._layer(step)), self.places[place])

    def _gate(self, activated: Value, up: Value) -> tuple[BlockStage, Value] | None:
        limits: dict[str, float] = {}
        activated = _within(activated, limits, "activation_max", _upper_limit)
        single = _function_of_one(activated)
        if single is None or (block := self._block(*single[:2])) is None:
            return None
        gate = _within(single[2], limits, "gate_max", _upper_limit)
        up = _within(_within(up, limits, "up_offset", _offset), limits, "up_limit", _limit_each_way)
        if len(gate.operands) != 1 or len(up.operands) != 1 or gate.args[0] is not up.args[0]:
            return None
        if gate.source is up.source is half and gate.args[1:] == (1 - up.args[1], up.args[2]):
            _, is_last, is_interleaved = gate.args
            if is_last and is_interleaved:
                return None
            block.packed = INTERLEAVED if is_interleaved else GATE_LAST if is_last else GATE_FIRST
        elif gate is not up and all(is_dense(self._layer(each.source)) for each in (gate, up)):
            block.first, block.up = gate.source, up.source
        else:
            return None
        try:
            block.limits = limits_of(Clamp(**limits))
        except ValueError:
            return None
        return block, gate.args[0]

    def _gather(self, before: list[Stage], block: BlockStage, after: list[Stage]) -> BlockStage:
        """Moves the projections and dropouts on both sides into the block."""
        idle = 0
        while idle < len(before) and self._is(before[-1 - idle], _is_identity):
            idle += 1
        if not block.first and idle < len(before) and self._is(before[-1 - idle], _starts_an_mlp):
            for _ in range(idle):
                self._skip(before.pop())
            block.first = _path(before.pop())
            block.is_convolutional = not is_dense(self._layer(block.first))
        # Without a projection before it, a change in place could be meant for other code.
        is_private = block.first or (before and self._is(before[-1], _has_weights))
        if not is_private and works_in_place(self._layer(block.activation)):
            raise NotAnMlp("its activation overwrites a tensor that others may read")

        while after and self._is(after[0], _is_identity):
            self._skip(after.pop(0))
        block.dropout = self._dropout(after)
        while after and self._is(after[0], _is_identity):
            self._skip(after.pop(0))
        if after and self._is(
            after[0], is_linear_convolution if block.is_convolutional else is_dense
        ):
            block.last = _path(after.pop(0))
            block.output_dropout = self._dropout(after)
        if block.is_convolutional and (block.packed or not block.last):
            raise NotAnMlp(_NO_SHAPE)
        return block

    def _is(self, stage: Stage, test: Any) -> bool:
        """Whether it calls a layer of which the test holds."""
        return type(stage) is Called and type(stage.step) is tuple and test(self._layer(stage.step))

    def _skip(self, identity: Stage) -> None:
        path = _path(identity)
        self.reader.facts.note(path, _does_nothing, self._layer(path))

    def _dropout(self, stages: list[Stage]) -> Dropout:
        """Takes the first of the stages, if that is one."""
        if stages and isinstance(first := stages[0], Dropped):
            del stages[0]
            return first.rate
        if stages and self._is(stages[0], lambda layer: type(layer) is nn.Dropout):
            return _path(stages.pop(0))
        return 0.0


def _path(stage: Any) -> Path:
    path: Path = stage.step
    return path


def _is_identity(layer: Any) -> bool:
    return type(layer) is nn.Identity and _does_nothing(layer)


def _does_nothing(layer: Any) -> bool:
    return isinstance(layer, nn.Module) and dropout_rate(layer) == 0


def _has_weights(layer: nn.Module) -> bool:
    return bool(list(layer.parameters()))


def _starts_an_mlp(layer: Any) -> bool:
    """The narrow convolutions of a squeeze-excite gate have nothing to gain."""
    widens = is_linear_convolution(layer) and layer.out_channels > layer.in_channels
    return widens or is_dense(layer)


def _both_ways(value: Value) -> list[tuple[Value, Value]]:
    if len(value.args) != 2 or len(value.operands) != 2 or value.kwargs:
        return []
    return [(value.args[0], value.args[1]), (value.args[1], value.args[0])]


def _function_of_one(value: Value) -> tuple[Step, Path, Value] | None:
    """If it is a layer's result, or a formula of one value: that step, its site and its operand."""
    if type(value.source) is tuple:
        return value.source, value.place, value.args[0]
    parts, operands = [value], set[Value]()
    for part in parts:
        for operand in part.operands:
            if not _is_elementwise(operand):
                operands.add(operand)
            elif not any(operand is each for each in parts):
                parts.append(operand)
    if not _is_elementwise(value) or len(operands) != 1:
        return None
    (operand,) = operands
    if len(parts) == 1 and value.place:
        return with_settings(value.source, value.args[1:], value.kwargs), value.place, operand
    if any(part.kwargs.get("inplace") for part in parts):
        raise NotAnMlp("it changes a tensor in place")
    in_order = [operand, *(each for each in value.reader.values if each in set(parts))]
    index = {each: [number] for number, each in enumerate(in_order)}
    steps = [
        (part.source, tuple(index[a] if type(a) is Value else a for a in part.args), part.kwargs)
        for part in in_order[1:]
    ]
    calls = [part.place for part in in_order[1:] if part.place]
    place = (*calls[0][:-1], calls[0][-1] + FORMULA) if calls else ()
    return _Arithmetic(tuple(steps)), place, operand


def _is_elementwise(value: Value) -> bool:
    is_known = is_function(value.source) or value.source in ARITHMETIC
    return is_known and not any(type(each) is Value for each in value.kwargs.values())


def _within(value: Value, limits: dict[str, float], name: str, limit_of: Any) -> Value:
    """The operand of that one of a gate's limits, if the value is its result."""
    if len(value.operands) != 1 or type(limit := limit_of(value)) not in (int, float):
        return value
    limits[name] = limit
    return value.operands[0]


def _bounds(value: Value) -> tuple[Any, Any]:
    if value.source is not torch.clamp:
        return None, None
    given = {**dict(zip(("min", "max"), value.args[1:], strict=False)), **value.kwargs}
    return given.get("min"), given.get("max")


def _upper_limit(value: Value) -> Any:
    low, high = _bounds(value)
    return high if low is None else None


def _limit_each_way(value: Value) -> Any:
    low, high = _bounds(value)
    return high if low is not None and high is not None and -low == high > 0 else None


def _offset(value: Value) -> Any:
    numbers = [each for each in value.args if type(each) is not Value]
    return numbers[0] if value.source in _SUMS and len(numbers) == 1 and not value.kwargs else None
