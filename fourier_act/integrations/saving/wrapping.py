"""Wraps methods of other libraries, once we need to and the user has imported them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

# By module, class and method. A wrapper gets the library's own method as its first argument.
Wrappers = dict[tuple[str, str, str], Callable[..., Any]]
_waiting: Wrappers = {}


def wrap_when_imported(wrappers: Wrappers) -> None:
    """Nothing is wrapped until one of the two functions below is called."""
    _waiting.update(wrappers)


def extend_imported_libraries() -> None:
    for key in list(_waiting):
        module, class_name, name = key
        owner = getattr(sys.modules.get(module), class_name, None)
        if owner is not None and (wrapper := _waiting.pop(key, None)):
            _wrap(owner, name, wrapper)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    found = getattr(owner, name)
    function = getattr(found, "__func__", found)

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, method if function is found else classmethod(method))


def extend_libraries() -> None:
    """Also those that are imported later, which shows as soon as they build a module."""
    _watch_new_modules()
    extend_imported_libraries()


@functools.cache
def _watch_new_modules() -> None:
    def on_new_submodule(owner: nn.Module, name: str, submodule: Any) -> None:
        if not is_compiling():
            extend_imported_libraries()

    nn.modules.module.register_module_module_registration_hook(on_new_submodule)
