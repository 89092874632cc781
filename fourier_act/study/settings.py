"""All that decides a run's outcome."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator
from torch import nn

from fourier_act.config import get_activation
from fourier_act.curves.curve import Curve
from fourier_act.modules.base import Activation
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.lookup import GATES
from fourier_act.study.recipes import Recipe, Record


class _StoredCurve(Record):
    omega: float
    coefficients: tuple[float, ...]


def _read_curve(value: object) -> Curve:
    if isinstance(value, Curve):
        return value
    stored = _StoredCurve.model_validate(value)
    return Curve.of(stored.coefficients, stored.omega)


def _write_curve(curve: Curve) -> dict[str, Any]:
    return {"omega": curve.omega, "coefficients": curve.coefficients.tolist()}


SavedCurve = Annotated[Curve, PlainValidator(_read_curve), PlainSerializer(_write_curve)]


class ActivationChoice(Record):
    name: str
    keys: dict[str, Any] = Field(default_factory=dict)  # those of ffn_activation_config
    start: SavedCurve | None = None  # the first Fourier curve, so that no other file is needed
    frozen: bool = False

    def build(self, channels: int) -> nn.Module:
        """The module, which for a gated block is the one on its gate."""
        module: nn.Module
        if self.start is None:
            module = get_activation(GATES.get(self.name, self.name), channels, **self.keys)
        else:
            module = FourierActivation(
                self.start.harmonics, self.start.omega, self.start.coefficients
            )
        if not self.frozen:
            return module
        return module.freeze() if isinstance(module, Activation) else module.requires_grad_(False)


class Settings(Record):
    preset: str
    recipe: Recipe
    activation: ActivationChoice
    label: str  # what `compare` and `plot` call the activation
    seed: int
    precision: Literal["float32", "bfloat16"]
    data: str  # "digits", or a folder
    data_digest: str  # of the training and validation images
    machine: dict[str, str | int]  # where the run began

    @property
    def experiment(self) -> str:
        """The model and the data, for a title."""
        data = Path(self.data).name
        return data if data == self.preset else f"{self.preset} on {data}"

    def differences(self, other: "Settings", ignore: set[str]) -> list[str]:
        """Each setting that is not the same in `other`, with its two values."""
        ours, theirs = (dict(_flat(each.model_dump(exclude=ignore))) for each in (self, other))
        return [
            f"{key} is {ours.get(key)} in one and {theirs.get(key)} in the other"
            for key in ours | theirs
            if ours.get(key) != theirs.get(key)
        ]


def _flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value
