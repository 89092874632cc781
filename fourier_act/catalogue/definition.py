"""What an activation's definition holds, and the decorator that makes one."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fourier_act.catalogue.primitives import Value

NOISY = "_noisy"  # ends the name of a functor with training noise


@dataclass(frozen=True)
class Argument:
    """An argument of a formula: its default, the values it accepts, and its configuration key."""

    default: float
    above: float | None = None
    at_least: float | None = None
    key: str | None = None


class Constant(Argument):
    """A number that is fixed when the module is made."""


class Learnable(Argument):
    """A parameter, shared or one per channel, which starts at `default`."""


class Centering(Argument):
    """The formula sees x less this multiple of x's mean over the last axis."""


class Noise(NamedTuple):
    """Draws from U(0, 1). A formula with an argument `noise` gets them in training, else None."""

    per_element: Value
    per_call: Value


class Definition:
    """One activation, as data. Its kernels go by `functor_name`, or else by the formula's name."""

    def __init__(
        self,
        formula: Callable[..., Value],
        arguments: dict[str, float | Argument],
        class_name: str | None = None,
        slope: Callable[..., Value] | None = None,
        functor_name: str | None = None,
    ) -> None:
        self.formula = formula
        self.slope = slope
        self.name = formula.__name__
        self.class_name = class_name or self.name.title().replace("_", "")
        self.__doc__, self.__module__ = formula.__doc__, formula.__module__
        self.built_in = formula.__module__.startswith(f"{__package__}.")
        self.arguments = {
            name: value if isinstance(value, Argument) else Constant(value)
            for name, value in arguments.items()
        }
        self.learnable, self.constants = self._names_of(Learnable), self._names_of(Constant)
        self.centering = next(iter(self._names_of(Centering)), None)
        self.noisy = "noise" in inspect.signature(formula).parameters

        name = functor_name or self.name
        self.functor = Functor(name, self, noisy=False)
        self.training_functor = Functor(name + NOISY, self, True) if self.noisy else self.functor

    def _names_of(self, kind: type[Argument]) -> tuple[str, ...]:
        return tuple(name for name, each in self.arguments.items() if isinstance(each, kind))

    def config_key(self, argument: str) -> str:
        return self.arguments[argument].key or f"{self.name}_{argument}"

    def __repr__(self) -> str:
        return f"<definition of {self.name}>"


@dataclass(frozen=True)
class Functor:
    """A definition as kernels see it: with its training noise or without."""

    name: str
    definition: Definition
    noisy: bool

    @property
    def width(self) -> int:
        """Columns of the parameter table: the learnable arguments, then the draw per call."""
        return len(self.definition.learnable) + self.noisy

    def keywords(
        self, columns: Sequence[Value], constants: Sequence[Value], noise: Value
    ) -> dict[str, Value]:
        """The formula's arguments after x."""
        definition = self.definition
        keywords = {name: columns[j] for j, name in enumerate(definition.learnable)}
        keywords.update({name: constants[j] for j, name in enumerate(definition.constants)})
        if definition.noisy:
            keywords["noise"] = Noise(noise, columns[-1]) if self.noisy else None
        return keywords


FUNCTORS: dict[str, Functor] = {}


def register(definition: Definition) -> Definition:
    """Make its functors known to the backends."""
    for functor in (definition.functor, definition.training_functor):
        FUNCTORS.setdefault(functor.name, functor)
    return definition


def activation(
    class_name: str | None = None,
    /,
    *,
    slope_formula: Callable[..., Value] | None = None,
    **arguments: float | Argument,
) -> Callable[[Callable[..., Value]], Definition]:
    """Defines a built-in activation. The arguments are those of `fourier_act.activation`."""
    return lambda formula: register(Definition(formula, arguments, class_name, slope_formula))
