"""Records what a user's formula does, so that it keeps the meaning that it had when it was made.

The Python function itself may read globals and attributes that change later.
"""

import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fourier_act.catalogue import primitives
from fourier_act.catalogue.primitives import Value

# A number, or the name of an argument or of an earlier step.
Operand = float | str


class Recording(NamedTuple):
    steps: tuple[tuple[str, tuple[Operand, ...]], ...]  # (operation, operands); step n is named "n"
    result: Operand | tuple[Operand, ...]

    def replay(self, arguments: Mapping[str, Value]) -> Value:
        values = dict(arguments)
        taken = self._where_taken(arguments) if _is_differentiated(arguments) else {}
        for index, (operation, operands) in enumerate(self.steps):
            given = [_read(each, values) for each in operands]
            if (mask := taken.get(str(index))) is not None:
                # Autograd gives a step that is not taken the gradient 0, which its slope may turn
                # into NaN. A choice drops that before it meets any gradient that counts.
                given = [
                    value if taken.get(name) is mask else _only_where(mask, value)
                    for name, value in zip(operands, given, strict=True)
                ]
            values[str(index)] = _apply(operation, given)
        if isinstance(self.result, tuple):
            return tuple([_read(each, values) for each in self.result])
        return _read(self.result, values)

    def _where_taken(self, arguments: Mapping[str, Value]) -> dict[Operand, Value]:
        """For each step that the result's gradient reaches: a mask of where, or None for all."""
        conditions = self._conditions(arguments)
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        taken: dict[Operand, Value] = dict.fromkeys(results)
        for index in range(len(self.steps) - 1, -1, -1):
            if str(index) not in taken:
                continue
            (operation, operands), mask = self.steps[index], taken[str(index)]
            reached = [(each, mask) for each in operands]
            if operation == "where":
                chosen = conditions[str(operands[0])]
                sides = (chosen, ~chosen) if mask is None else (mask & chosen, mask & ~chosen)
                reached = list(zip(operands[1:], sides, strict=True))
            for operand, part in reached:
                if _is_step(operand):
                    taken[operand] = _either(taken[operand], part) if operand in taken else part
        return taken

    def _conditions(self, arguments: Mapping[str, Value]) -> dict[str, Value]:
        """The condition of each choice, and the steps that those need."""
        needed = {operands[0] for operation, operands in self.steps if operation == "where"}
        for index in range(len(self.steps) - 1, -1, -1):
            if str(index) in needed:
                needed.update(self.steps[index][1])
        values = dict(arguments)
        for index, (operation, operands) in enumerate(self.steps):
            if str(index) in needed:
                values[str(index)] = _apply(operation, [_read(each, values) for each in operands])
        return values


def record(formula: Callable[[Callable[[str], Value]], Value]) -> Recording:
    """`formula` is given a function that makes the stand-in for an argument, from its name."""
    steps: list[tuple[str, tuple[Operand, ...]]] = []
    result = formula(lambda name: _Recorded(name, steps))
    ending = tuple(map(_operand, result)) if isinstance(result, tuple) else _operand(result)
    return Recording(tuple(steps), ending)


def _is_differentiated(arguments: Mapping[str, Value]) -> bool:
    if primitives.is_symbol(arguments["x"]):
        return False
    import torch

    return torch.is_grad_enabled()


def _is_step(operand: Operand) -> bool:
    return isinstance(operand, str) and operand.isdigit()


def _either(first: Value, second: Value) -> Value:
    if first is None or second is None:
        return None
    return first if first is second else first | second


def _only_where(mask: Value, value: Value) -> Value:
    """The same value, which takes a gradient only where the mask is set."""
    if isinstance(value, int | float) or not value.is_floating_point():
        return value
    return primitives.where(mask, value, value.detach())


def _read(operand: Operand, values: Mapping[str, Value]) -> Value:
    return values[operand] if isinstance(operand, str) else operand


def _apply(operation: str, operands: list[Value]) -> Value:
    if operation.startswith("__"):
        return getattr(operator, operation)(*operands)
    if hasattr(primitives, operation):
        return getattr(primitives, operation)(*operands)
    return getattr(operands[0], operation)(*operands[1:])  # which a symbol refuses, and says why


def _operand(value: object) -> Operand:
    if isinstance(value, _Recorded):
        return value.name
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise TypeError(f"a formula may use only its arguments and finite numbers, got {value!r}")


class _Recorded:
    """Stands in for a tensor."""

    def __init__(self, name: str, steps: list[tuple[str, tuple[Operand, ...]]]) -> None:
        self.name, self.steps = name, steps

    def step(self, operation: str, *operands: object) -> "_Recorded":
        self.steps.append((operation, tuple(map(_operand, operands))))
        return _Recorded(str(len(self.steps) - 1), self.steps)

    def choose(self, then: Value, otherwise: Value) -> "_Recorded":
        return self.step("where", self, then, otherwise)

    def in_float32(self, single: Value) -> "_Recorded":
        return self.step("by_precision", single, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch with if, and, or, min or max; use where")

    def __getattr__(self, name: str) -> Callable[..., "_Recorded"]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *others: self.step(name, self, *others)


def _operator(name: str, reflected: bool = False) -> Any:
    if reflected:
        return lambda self, other: self.step(f"__{name}__", other, self)
    return lambda self, *other: self.step(f"__{name}__", self, *other)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
for _name in (*_ARITHMETIC, "pos", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "and", "or"):
    setattr(_Recorded, f"__{_name}__", _operator(_name))
for _name in _ARITHMETIC:
    setattr(_Recorded, f"__r{_name}__", _operator(_name, reflected=True))
