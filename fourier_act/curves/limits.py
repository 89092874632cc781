"""Limits on what is read from a user's file, so that a wrong or endless one is refused quickly."""

import json
import reprlib
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import IO, Any

MEBIBYTE = 2**20
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 128 * MEBIBYTE, 1_000_000, 32
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxlist, _SHORT.maxstring, _SHORT.maxother = 2, 8, 80, 80


def brief(value: object) -> str:
    """A repr for an error message, which is short however large the value is."""
    text = _SHORT.repr(value)
    return text if len(text) <= 400 else f"{text[:400]}..."


def read_at_most(file: IO[bytes], limit: int = MAX_BYTES) -> bytes:
    content = file.read(limit + 1)
    if len(content) > limit:
        raise ValueError(f"it is larger than the limit of {limit // MEBIBYTE} MiB")
    return content


def check_extent(
    root: object, children: Callable[[Any], Iterable[object]], limit: int = MAX_VALUES
) -> None:
    """A part that is shared counts each time that it is used, as it does for whoever walks it."""
    level, left = [root], limit
    for _ in range(MAX_DEPTH + 1):
        level = list(islice(chain.from_iterable(map(children, level)), left + 1))
        left -= len(level)
        if left < 0:
            raise ValueError(f"it expands to more than {limit:,} values")
        if not level:
            return
    raise ValueError(TOO_DEEP)


def parse_json(content: bytes, pairs: Callable[[list[tuple[str, Any]]], object] = dict) -> Any:
    """Given bytes, the parser works out the encoding and drops a byte order mark."""
    try:
        value = json.loads(content, object_pairs_hook=pairs)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_extent(value, _members, len(content))  # JSON shares nothing, so only its depth can fail.
    return value


def _members(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()
