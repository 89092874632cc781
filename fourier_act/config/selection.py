"""Finds what a configuration selects: a name, that activation's keys, and a width."""

import numbers
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from fourier_act.config.fields import DEFAULT, FIELDS, KEYS, MODEL, NAME
from fourier_act.contract.arguments import canonical, suggestion
from fourier_act.curves.limits import brief
from fourier_act.modules.lookup import ALL_KEYS, checked_name, entry_for

# How alike a field's name must be to one of ours to count as a misspelling of it.
MISSPELT = 0.9


class Selection(NamedTuple):
    name: str
    keys: dict[str, Any]  # validated, and only those of this activation
    width: Any


def _values(level: object, field: str) -> list[Any]:
    if isinstance(level, Mapping):
        return [level[key] for key in level if canonical(key) == field]
    return [getattr(level, field, None)]


def _field(levels: list[object], field: str) -> Any:
    found = [value for level in levels for value in _values(level, field) if value is not None]
    if any(value != found[0] for value in found[1:]):
        raise ValueError(f"{field} is given more than once, with different values: {brief(found)}")
    return found[0] if found else None


def _warn_of_strays(level: object) -> None:
    """Other fields are allowed, but these ones would silently leave a default in place."""
    for key in level if isinstance(level, Mapping) else ():
        field = canonical(key)
        if field in ALL_KEYS:
            warnings.warn(f"{key} is ignored here; it belongs in {KEYS}", stacklevel=4)
        elif field not in FIELDS and (nearest := suggestion(field, (NAME, KEYS), MISSPELT)):
            warnings.warn(f"the configuration's field {key} is ignored.{nearest}", stacklevel=4)


def _attributes(keys: object) -> dict[str, Any]:
    """An object's keys, which may also be slots, properties or defaults on its class."""
    names = [*getattr(keys, "__dict__", ()), *(key for key in ALL_KEYS if hasattr(keys, key))]
    if not (names or hasattr(keys, "__dict__")):
        raise ValueError(f"{KEYS} must be a mapping of keys to values, got {brief(keys)}")
    return {name: getattr(keys, name) for name in names if not name.startswith("_")}


def _known_keys(keys: object, name: str) -> dict[str, Any]:
    if keys is None:
        return {}
    if not isinstance(keys, Mapping):
        keys = _attributes(keys)
    known = {}
    for given, value in keys.items():
        key = canonical(given)
        if key not in ALL_KEYS:
            own = entry_for(name).keys
            nearest = suggestion(key, ALL_KEYS, 0.8) or suggestion(key, own)
            raise ValueError(
                f"{brief(given)} is not a key of {KEYS}.{nearest or suggestion(key, ALL_KEYS)} "
                f"{name} takes {', '.join(own) or 'no keys'}."
            )
        if key in known:
            raise ValueError(f"{key} is given more than once in {KEYS}")
        known[key] = value
    return known


def _levels(config: object) -> list[object]:
    if isinstance(config, os.PathLike):
        raise TypeError("config_or_name is a path; read the file with load_config first")
    levels = [*_values(config, MODEL), config]
    unlikely = config is None or isinstance(config, numbers.Number | Sequence) or callable(config)
    if unlikely and _field(levels, NAME) is None:  # A named tuple or a class can be a config.
        raise TypeError(
            f"config_or_name must be a name, a mapping or an object with {NAME}, "
            f"got {brief(config)}"
        )
    return levels


def validated(keys: dict[str, Any]) -> dict[str, Any]:
    if not keys:
        return keys  # without loading pydantic
    from fourier_act.config import schema

    return schema.validated(keys)


def select(config_or_name: object, overrides: Mapping[str, Any]) -> Selection:
    if isinstance(config_or_name, str):
        name, keys, width = checked_name(config_or_name), {}, None
    else:
        levels = _levels(config_or_name)
        for level in levels:
            _warn_of_strays(level)
        name, keys, width = (_field(levels, field) for field in FIELDS)
        if name is None and keys:
            warnings.warn(f"{KEYS} is given without {NAME}, so {DEFAULT} is used", stacklevel=3)
        if isinstance(name, Collection) and not isinstance(name, str):
            raise ValueError(f"{NAME} is {brief(name)}, which is not a name")
        name = DEFAULT if name is None else checked_name(name, NAME)
    keys = _known_keys(keys, name) | _known_keys(overrides, name)
    own = {key: keys[key] for key in entry_for(name).keys if keys.get(key) is not None}
    return Selection(name, validated(own), width)
