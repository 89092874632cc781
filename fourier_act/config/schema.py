"""The type and range of every key, for pydantic: validation, and the JSON Schema."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    WrapValidator,
)
from torch import Tensor

from fourier_act.catalogue import CATALOGUE
from fourier_act.catalogue.definition import Argument
from fourier_act.config.fields import DEFAULT, KEYS, MODEL, NAME, WIDTH
from fourier_act.contract.arguments import canonical
from fourier_act.contract.formulas.fourier import MAX_HARMONICS
from fourier_act.contract.formulas.rational import MAX_DEGREE
from fourier_act.curves.limits import brief
from fourier_act.curves.targets import NAMES as CURVES
from fourier_act.modules.bases import NAMES as BASES
from fourier_act.modules.lookup import ALL_ACTIVATIONS, ELEMENTWISE_ACTIVATIONS, key_defaults
from fourier_act.modules.rational import TARGETS, VERSIONS


def _no_boolean(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError("it is a boolean")
    return value


def _number(kind: type, **limits: Any) -> Any:
    return Annotated[kind, Field(**limits), BeforeValidator(_no_boolean)]


def _choice_schema(choices: Collection[str]) -> dict[str, Any]:
    """The enum lets editors complete a name, and the pattern allows any letter case."""
    spellings = [
        "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"[{c}]" for c in choice)
        for choice in choices
    ]
    any_case = {"type": "string", "pattern": f"^({'|'.join(spellings)})$"}
    return {"anyOf": [{"enum": list(choices)}, any_case]}


def _choice(choices: Collection[str]) -> tuple[Any, str]:
    by_spelling = {canonical(choice): choice for choice in choices}

    def chosen(value: object) -> str:
        if not isinstance(value, str) or canonical(value) not in by_spelling:
            raise ValueError("it is unknown")
        return by_spelling[canonical(value)]

    kind = Annotated[str, BeforeValidator(chosen), WithJsonSchema(_choice_schema(choices))]
    return kind, f"one of {', '.join(choices)}"


def _real(argument: Argument) -> tuple[Any, str]:
    accepts = "a finite number"
    if argument.above is not None:
        accepts += f" above {argument.above}"
    if argument.at_least is not None:
        accepts += f" of at least {argument.at_least}"
    return _number(float, gt=argument.above, ge=argument.at_least, allow_inf_nan=False), accepts


def _pass_objects(value: object, validate: Callable[[object], object]) -> object:
    """From Python a start or a base may be a callable or an array, which the module checks."""
    return value if callable(value) or isinstance(value, Tensor | np.ndarray) else validate(value)


_DEGREE = _number(int, ge=1, le=MAX_DEGREE)
_OMEGA = _real(Argument(1.0, above=0))
_FLAG = (bool, "true or false")
_COUNT = (_number(int, ge=1), "an integer of at least 1")
_FINITE = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
_COEFFICIENTS = Annotated[list[_FINITE], Field(min_length=3, max_length=2 * MAX_HARMONICS + 1)]

# Each key's type, and what it accepts in words.
TYPES: dict[str, tuple[Any, str]] = {
    **{
        definition.config_key(name): _real(argument)
        for definition in CATALOGUE.values()
        for name, argument in definition.arguments.items()
    },
    WIDTH: _COUNT,
    "sine_omega": _OMEGA,
    "maxout_pieces": _COUNT,
    "raf_degrees": (
        tuple[_DEGREE, _DEGREE],  # type: ignore[valid-type]
        f"a list of two integers from 1 to {MAX_DEGREE}",
    ),
    "raf_version": _choice(VERSIONS),
    "raf_approx_func": _choice(TARGETS),
    "raf_groups": _COUNT,
    "raf_trainable": _FLAG,
    "raf_input_scaling": _FLAG,
    "fourier_harmonics": (
        _number(int, ge=1, le=MAX_HARMONICS),
        f"an integer from 1 to {MAX_HARMONICS}",
    ),
    "fourier_omega": _OMEGA,
    "fourier_init": (
        Annotated[_choice(CURVES)[0] | _COEFFICIENTS, WrapValidator(_pass_objects)],
        f"a list of 3 to {2 * MAX_HARMONICS + 1} coefficients, or {_choice(CURVES)[1]}",
    ),
    "fourier_trainable": _FLAG,
    "fourier_learn_omega": _FLAG,
    "fourier_per_channel": _FLAG,
    "fourier_base": (
        Annotated[_choice(BASES)[0], WrapValidator(_pass_objects)],
        _choice(BASES)[1],
    ),
}


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(TYPES[key][0])


def validated(keys: dict[str, Any]) -> dict[str, Any]:
    """The values in their proper types; or one error that names every faulty key."""
    values, faults = {}, []
    for key, value in keys.items():
        try:
            values[key] = _adapter(key).validate_python(value)
        except ValidationError:
            faults.append(f"{key} must be {TYPES[key][1]}, got {brief(value)}")
    if faults:
        raise ValueError("; ".join(faults))
    start = values.get("fourier_init")
    if isinstance(start, list) or (isinstance(start, Tensor | np.ndarray) and start.ndim == 1):
        harmonics = values.setdefault("fourier_harmonics", len(start) // 2)
        if len(start) != 2 * harmonics + 1:
            raise ValueError(
                f"fourier_init must hold 2 * fourier_harmonics + 1 = {2 * harmonics + 1} "
                f"coefficients, got {len(start)}"
            )
    return values


def _or_null(schema: dict[str, Any], description: str, default: object) -> dict[str, Any]:
    default = list(default) if isinstance(default, tuple) else default
    return {"description": description, "default": default, "anyOf": [schema, {"type": "null"}]}


def json_schema() -> dict[str, Any]:
    keys = {
        key: _or_null(_adapter(key).json_schema(), f"Takes {TYPES[key][1]}.", default)
        for name in ELEMENTWISE_ACTIVATIONS
        for key, default in key_defaults(name).items()
    }
    fields = {
        NAME: _or_null(_choice_schema(ALL_ACTIVATIONS), "The activation or gated block.", DEFAULT),
        KEYS: _or_null(
            {"type": "object", "properties": keys, "additionalProperties": False},
            "The activation's settings. Those of other activations are ignored.",
            None,
        ),
        WIDTH: _or_null(_adapter(WIDTH).json_schema(), "The activation's channels.", None),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "fourier-act configuration",
        "type": "object",
        "$ref": "#/$defs/fields",
        "properties": {MODEL: {"$ref": "#/$defs/fields"}},
        "$defs": {"fields": {"properties": fields}},
    }
