"""Validators of the numbers, flags and names that users pass. Each error names the argument."""

import difflib
import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch

from fourier_act.catalogue.definition import Argument
from fourier_act.contract.op import COMPUTE_DTYPE

_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
# What papers and other libraries call some activations. Their spelling would lead to the wrong one.
_KNOWN_AS = {
    "fact": "fourier",
    "siren": "sine",
    "rational": "raf",
    "linear": "identity",
    "squared_relu": "relu2",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


def check_range(
    name: str,
    number: float,
    at_least: float | None = None,
    at_most: float | None = None,
    above: float | None = None,
) -> None:
    if at_most is not None and at_least is not None and not at_least <= number <= at_most:
        raise ValueError(f"{name} must be from {at_least} to {at_most}, got {number}")
    if at_least is not None and not number >= at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {number}")
    if above is not None and not number > above:
        raise ValueError(f"{name} must be above {above}, got {number}")


def checked_integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    check_range(name, number, low, high)
    return number


def _checked_real(name: str, value: object) -> float:
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def checked_argument(name: str, value: object, argument: Argument) -> float:
    """A number for a kernel, within the limits that its definition declares."""
    number = _checked_real(name, value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    check_range(name, number, argument.at_least, above=argument.above)
    if number != 0 and not _SMALLEST <= abs(number) <= _LARGEST:
        raise ValueError(f"{name} must fit float32, got {number}")
    return number


def checked_dropout(value: object) -> float:
    rate = _checked_real("dropout", value)
    check_range("dropout", rate, 0, 1)
    return rate


def checked_flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def checked_choice(name: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    if isinstance(value, str):
        for choice in choices:
            if canonical(choice) == canonical(value):
                return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in COMPUTE_DTYPE:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, got {dtype}")


def canonical(word: object) -> str:
    return str(word).strip().lower()


def suggestion(word: str, choices: Collection[str], cutoff: float = 0.6) -> str:
    """A question that offers the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def nearest_name(word: str, names: Collection[str]) -> str | None:
    """The activation that was probably meant. Short names resemble each other by chance."""
    if word in _KNOWN_AS:
        return _KNOWN_AS[word] if _KNOWN_AS[word] in names else None
    return next(iter(difflib.get_close_matches(word, names, n=1, cutoff=0.7)), None)


def unknown_name(argument: str, given: str, names: Collection[str]) -> str:
    """The start of an error. There are too many names to list."""
    nearest = nearest_name(canonical(given), names)
    return f"{argument} is {given!r}, which is unknown." + f" Did you mean {nearest}?" * bool(
        nearest
    )
