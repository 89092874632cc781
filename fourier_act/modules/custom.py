"""`fourier_act.activation`: a user's formula as a fused function and module class."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fourier_act.catalogue.definition import Argument, Definition, Noise, register
from fourier_act.catalogue.primitives import Value
from fourier_act.catalogue.recording import Recording, record
from fourier_act.contract.arguments import checked_argument
from fourier_act.modules.elementwise import Elementwise
from fourier_act.modules.generated import make_class, make_function

MAX_CONSTANTS = 8
MAX_LEARNABLE = 8
# The generated classes and functions use these names themselves.
RESERVED_NAMES = ("axis", "channels", "device", "dtype", "inplace", "trainable", "training")

Formula = Callable[..., Value]


class CustomActivation:
    """Call it as the activation's function. `module` is its class."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.__doc__, self.__module__ = definition.__doc__, definition.__module__
        self.function = make_function(definition)

    @functools.cached_property
    def module(self) -> type[Elementwise]:
        return make_class(self.definition)

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> str:
        """Pickled and copied by name, as a function is."""
        return self.definition.formula.__qualname__

    def __repr__(self) -> str:
        return f"<activation {self.definition.name}>"


def activation(
    class_name: str | None = None,
    /,
    *,
    slope_formula: Formula | None = None,
    **arguments: float | Argument,
) -> Callable[[Formula], CustomActivation]:
    """Turn a formula into a fused activation.

    Each keyword declares one of the formula's arguments after x: a number is a constant's default,
    and `Learnable(start)` is a parameter. `slope_formula` takes the same arguments and replaces the
    derivative in x, where one written by hand is faster or more stable. It may return a tuple,
    which goes on with the derivatives in the learnable arguments.

    The formula is run once, here. A global that it reads keeps the value that it has now.
    """
    if class_name is not None and not isinstance(class_name, str):
        raise TypeError("write @activation() with parentheses; class_name must be a string")

    def define(formula: Formula) -> CustomActivation:
        declared = Definition(formula, arguments, class_name, slope_formula)
        _check_declarations(declared)
        try:
            definition = fixed(declared)
        except (AttributeError, TypeError) as error:
            raise TypeError(
                f"{declared.name} cannot be fused: {error}. A formula runs on symbols, so write "
                "it with arithmetic, abs and fourier_act.primitives, not with torch, NumPy or math"
            ) from error
        return CustomActivation(register(definition))

    return define


def _check_declarations(definition: Definition) -> None:
    name, declared = definition.name, definition.learnable + definition.constants
    taken = [each for each in inspect.signature(definition.formula).parameters if each != "noise"]
    if set(declared) != set(taken[1:]):
        raise TypeError(
            f"{name} takes {taken[1:]} after x, but the decorator declares {list(declared)}; "
            "give each one a number or a Learnable"
        )
    if len(definition.learnable) > MAX_LEARNABLE or len(definition.constants) > MAX_CONSTANTS:
        raise ValueError(
            f"{name} may have at most {MAX_LEARNABLE} learnable arguments "
            f"and {MAX_CONSTANTS} constants"
        )
    for argument, limits in definition.arguments.items():
        if argument in (*RESERVED_NAMES, "self", "x") or argument.startswith("_"):
            raise ValueError(f"{name} may not name an argument {argument}: it is reserved")
        checked_argument(argument, limits.default, limits)


def fixed(declared: Definition) -> Definition:
    """The definition as it is now, under a name that only the very same one shares."""
    from fourier_act.codegen.derive import derive  # It loads SymPy, which takes a while.

    value = _recordings(declared, declared.formula)
    slope = _recordings(declared, declared.slope) if declared.slope else None
    identity = value, slope, declared.learnable, declared.constants, declared.centering
    definition = Definition(
        _replaying(declared.formula, value),
        dict(declared.arguments),
        declared.class_name,
        _replaying(declared.formula, slope) if slope else None,
        f"user_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}",
    )
    for functor in (definition.functor, definition.training_functor):
        derive(functor)  # which refuses what no kernel can compute
    return definition


def _recordings(definition: Definition, formula: Formula) -> list[Recording]:
    """Without training noise, and then with it if the formula takes any."""

    def run(stand_in: Callable[[str], Value], noisy: bool) -> Value:
        keywords = {name: stand_in(name) for name in definition.learnable + definition.constants}
        if definition.noisy:
            draws = [stand_in(f"noise.{field}") for field in Noise._fields]
            keywords["noise"] = Noise(*draws) if noisy else None
        return formula(stand_in("x"), **keywords)

    return [record(functools.partial(run, noisy=n)) for n in sorted({False, definition.noisy})]


def _replaying(original: Formula, recordings: list[Recording]) -> Formula:
    @functools.wraps(original)
    def formula(x: Value, noise: Noise | None = None, **keywords: Value) -> Value:
        if noise is None:
            return recordings[0].replay({"x": x, **keywords})
        draws = {"noise.per_element": noise.per_element, "noise.per_call": noise.per_call}
        return recordings[1].replay({"x": x, **draws, **keywords})

    return formula
