"""All that decides a run's outcome."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator
from torch import nn

from fourier_act.config import get_activation
from fourier_act.curves.curve import Base, Curve
from fourier_act.modules import bases
from fourier_act.modules.base import Activation
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.lookup import GATES
from fourier_act.study.recipes import Recipe, Record


class _StoredBase(Record):
    name: str
    arguments: dict[str, float]


class _StoredCurve(Record):
    omega: float
    coefficients: tuple[float, ...]
    base: _StoredBase | None = None


def _read_curve(value: object) -> Curve:
    if isinstance(value, Curve):
        return value
    stored = _StoredCurve.model_validate(value)
    base = None if stored.base is None else Base(stored.base.name, stored.base.arguments)
    return Curve.of(stored.coefficients, stored.omega, base=base)


def _write_curve(curve: Curve) -> dict[str, Any]:
    base = {} if curve.base is None else {"base": curve.base._asdict()}
    return {"omega": curve.omega, "coefficients": curve.coefficients.tolist(), **base}


SavedCurve = Annotated[Curve, PlainValidator(_read_curve), PlainSerializer(_write_curve)]


def single_curve(module: nn.Module | None) -> Curve | None:
    """The module as a curve, if one row of coefficients is all that it can learn."""
    if not isinstance(module, FourierActivation) or module.channels or module.learn_omega:
        return None
    base = None if module.base is None else bases.described(module.base)
    if base is not None and base.arguments is None:
        return None
    return Curve.of(module.coefficients, module.omega, base=base)


def module_of(curve: Curve) -> FourierActivation:
    base = None if curve.base is None else bases.rebuilt(curve.base, None)
    return FourierActivation(
        curve.harmonics, curve.omega, curve.coefficients, curve.channels, base=base
    )


class ActivationChoice(Record):
    name: str
    keys: dict[str, Any] = Field(default_factory=dict)  # those of ffn_activation_config
    # The first Fourier curve, so that no other file is needed, if it is one row of numbers.
    start: SavedCurve | None = None
    frozen: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether all blocks get one instance."""
        return self.name == "fourier" and not self.keys.get("fourier_per_channel")

    def build(self, channels: int) -> nn.Module:
        """The module, which for a gated block is the one on its gate."""
        module: nn.Module
        if self.start is None:
            module = get_activation(GATES.get(self.name, self.name), channels, **self.keys)
        else:
            module = module_of(self.start)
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
