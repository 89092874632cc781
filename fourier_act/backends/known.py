"""The kinds of call that have passed their checks. A model makes the same few at every step.

Checking a call, choosing its backend and planning its layout cost more than a small kernel does.
"""

from typing import Any, TypeVar

Value = TypeVar("Value")

CALLS: dict[Any, Any] = {}
_MOST = 4096


def remember(kind: Any, value: Value) -> Value:
    if len(CALLS) >= _MOST:
        CALLS.clear()
    CALLS[kind] = value
    return value
