"""What a forward did to its input, as data: free of shapes, dtypes and the tensors' values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.catalogue.primitives import Value
from fourier_act.catalogue.recording import Recording, record
from fourier_act.fuser.errors import CannotFuse
from fourier_act.fuser.operators import (
    ARITHMETIC,
    LOGIC,
    STEERED_BY_NUMBERS,
    Mask,
    as_number,
)


class Column(NamedTuple):
    """A tensor that does not depend on x: a parameter, a buffer, or the result of work on them."""

    column: int
    kind: str = "column"  # Tuples compare by their contents alone.


class StepResult(NamedTuple):
    """What a step made."""

    step: int


X = StepResult(-1)


class Step(NamedTuple):
    name: str
    function: Callable[..., Tensor]  # PyTorch's own, as the forward called it
    operands: tuple[Any, ...]  # each a StepResult, a Column or a Python value
    keywords: tuple[str, ...]  # the names of the last operands
    inplace: bool = False

    def call(self, function: Callable[..., Value], operands: list[Value]) -> Value:
        positional = len(operands) - len(self.keywords)
        named = dict(zip(self.keywords, operands[positional:], strict=True))
        return function(*operands[:positional], **named)


class Computation(NamedTuple):
    steps: tuple[Step, ...]
    result: StepResult

    def needed(self) -> dict[StepResult, Step]:
        """The steps that the result depends on, in order."""
        wanted, found = {self.result}, {}
        for index, step in reversed(list(enumerate(self.steps))):
            if StepResult(index) in wanted:
                found[StepResult(index)] = step
                wanted.update(step.operands)
        return dict(reversed(found.items()))

    def _operands(self) -> Iterator[Any]:
        return (operand for step in self.needed().values() for operand in step.operands)

    def columns(self) -> list[Column]:
        return list(dict.fromkeys(each for each in self._operands() if type(each) is Column))

    def numbers(self) -> list[float]:
        return list(dict.fromkeys(each for each in self._operands() if _is_number(each)))

    def replay(self, x: Tensor, columns: Mapping[Column, Tensor]) -> Tensor:
        """With the operators that the forward called, all in x's dtype."""
        values: dict[Any, Tensor] = {X: x, **columns}
        for result, step in self.needed().items():
            operands = [_read(each, values) for each in step.operands]
            if step.inplace:
                operands[0] = operands[0].clone()
            value = step.call(step.function, operands)
            values[result] = value.to(x.dtype) if value.is_floating_point() else value
        return values[self.result]

    def translate(
        self, x: Value, columns: Mapping[Column, Value], constants: Mapping[float, Value]
    ) -> Value:
        """As a definition's formula. `constants` stand for some of its numbers."""
        values: dict[Any, Value] = {X: x, **columns}
        for result, step in self.needed().items():
            operands = [_read(each, values) for each in step.operands]
            if step.name in ARITHMETIC and all(map(_is_number, operands)):  # as from `ones_like`
                first = torch.tensor(operands[0], dtype=torch.float64)
                values[result] = float(step.call(step.function, [first, *operands[1:]]))
                continue
            if step.name not in STEERED_BY_NUMBERS:
                operands = [constants.get(v, v) if _is_number(v) else v for v in operands]
            if step.name in ARITHMETIC:
                operands = [as_number(each) if type(each) is Mask else each for each in operands]
            try:
                values[result] = step.call(ARITHMETIC.get(step.name) or LOGIC[step.name], operands)
            except CannotFuse:
                raise
            except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
                reason = f"it calls {step.name} with arguments that no kernel takes"
                raise CannotFuse(reason) from error
        return as_number(values[self.result])

    def recorded(self) -> Recording:
        """The translation's primitives. Its arguments are "x", and each column as a string."""
        columns = self.columns()
        return record(
            lambda make: self.translate(make("x"), {c: make(str(c)) for c in columns}, {})
        )


def _is_number(operand: object) -> bool:
    return isinstance(operand, int | float) and not isinstance(operand, bool)


def _read(operand: Any, values: Mapping[Any, Value]) -> Value:
    return values[operand] if type(operand) in (StepResult, Column) else operand
