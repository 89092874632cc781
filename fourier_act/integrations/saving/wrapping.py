"""Wraps methods of other libraries, once a model has new activations or a user asks for it."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from fourier_act.integrations.versions import require

# No model of these can exist before they are imported, and nothing else of theirs is needed.
_ONLY_IF_IMPORTED = ("diffusers",)


class Wrapper(NamedTuple):
    method: str  # as module:Class.name or module:name
    function: Callable[..., Any]  # which gets the library's own method as its first argument
    needed_for: str | None  # what would go wrong silently if the method had another name
    reason: str


_waiting: list[Wrapper] = []


def declare(wrappers: Iterable[Wrapper]) -> None:
    """Nothing is wrapped until `extend_libraries` is called."""
    _waiting.extend(wrappers)


def extend_libraries() -> None:
    """Import the libraries that are installed, and wrap what is not wrapped yet."""
    present = set(filter(_imports, {_library_of(each) for each in _waiting}))
    for wrapper in [each for each in _waiting if _library_of(each) in present]:
        module, _, path = wrapper.method.partition(":")
        class_name, _, name = path.rpartition(".")
        owner = sys.modules[module] if _imports(module) else None
        owner = getattr(owner, class_name, None) if class_name else owner
        if owner is not None and hasattr(owner, name):
            _waiting.remove(wrapper)
            setattr(owner, name, _wrapped(getattr(owner, name), wrapper.function))


def _library_of(wrapper: Wrapper) -> str:
    return wrapper.method.partition(".")[0]


def _imports(module: str) -> bool:
    if module in _ONLY_IF_IMPORTED and module not in sys.modules:
        return False
    try:
        with torch.device("cpu"):  # The caller may be building a model on the meta device.
            importlib.import_module(module)
    except Exception:  # A library that is absent or broken must not stop a patch.
        return False
    return True


def _wrapped(found: Any, wrapper: Callable[..., Any]) -> Any:
    function = getattr(found, "__func__", found)

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    return method if function is found else classmethod(method)


def check_wrapped(library: str, feature: str) -> None:
    """Raise unless this release of the library has every method that the feature rests on."""
    require(library, feature)
    extend_libraries()
    if gone := [each.method for each in _waiting if each.needed_for == feature]:
        raise RuntimeError(
            f"{feature} needs {', '.join(gone)}, which {library} "
            f"{sys.modules[library].__version__} does not have. "
            f"Upgrade fourier-act, or install an older {library}"
        )


def by_name(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, whether they were given by position or by name."""
    return dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Tells the wrappers that a library's method reaches what the outer one knows."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
