"""A definition, and where each of its arguments comes from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.catalogue.definition import Definition
from fourier_act.fuser.programs import Column


class ArgumentSource(NamedTuple):
    """`factor` times a column or its reciprocal. With no column, `factor` alone."""

    column: Column | None
    factor: float = 1.0
    inverted: bool = False

    def read(self, values: Tensor) -> Tensor:
        """From its column's values."""
        values = values.reciprocal() if self.inverted else values
        return values if self.factor == 1 else self.factor * values

    def value(self, columns: Mapping[Column, Tensor], like: Tensor) -> Tensor:
        if self.column is None:
            return torch.full((1,), self.factor, dtype=like.dtype)
        return self.read(columns[self.column])


class BoundDefinition(NamedTuple):
    definition: Definition
    sources: dict[str, ArgumentSource]

    def evaluate(self, x: Tensor, columns: Mapping[Column, Tensor]) -> Tensor:
        arguments: dict[str, Any] = {
            name: source.value(columns, x) for name, source in self.sources.items()
        }
        value: Tensor = self.definition.formula(x, **arguments)
        return value
