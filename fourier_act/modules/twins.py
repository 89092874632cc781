"""Throwaway copies of modules, whose code can run without leaving a mark on the model."""

import copy
from collections import deque
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.contract import private

_MOST_COPIED = 1000  # A longer container is data, and what it holds is not copied.


def own_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The model's own class, for the subclass that `patch` or `fuse` has given a module."""
    own: type[nn.Module] = getattr(kind, "unfused_class", kind)
    return own


def twin_of(
    module: nn.Module,
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    *,
    keeps_hooks: bool = False,
    keeps_patches: bool = False,
    is_shared: Callable[[nn.Module], bool] = lambda submodule: False,
) -> nn.Module:
    """A copy with the module's tensors, converted, and containers of its own to store things in.

    Its submodules are twins too, but for those that it `is_shared` with.
    """
    twins: dict[int, Any] = {}

    def of_module(original: nn.Module) -> nn.Module:
        kind = type(original) if keeps_patches else own_class(type(original))
        twins[id(original)] = twin = object.__new__(kind)
        children = set(original.children())

        def of_value(value: Any, is_entry: bool = False) -> Any:
            if id(value) in twins:
                return twins[id(value)]
            if isinstance(value, Tensor):
                return twins.setdefault(id(value), convert(value))
            if isinstance(value, nn.Module) and value in children:
                is_kept = is_shared(value) or isinstance(value, torch.jit.ScriptModule)
                return value if is_kept else of_module(value)
            if isinstance(value, MethodType) and value.__self__ is original:
                return MethodType(value.__func__, twin)
            if _is_plain_container(value) and isinstance(value, dict) and not is_entry:
                table = copy.copy(value)
                table.update({key: of_value(each, True) for key, each in value.items()})
                return table
            return scratch_copy(value)

        vars(twin).update({name: of_value(value) for name, value in vars(original).items()})
        if not keeps_hooks:
            vars(twin).pop("forward", None)
            private.drop_hooks(twin)
        return twin

    return of_module(module)


def _is_plain_container(value: Any) -> bool:
    is_container = isinstance(value, dict | list | set | deque)
    return is_container and type(value).__module__ in ("builtins", "collections")


def scratch_copy(value: Any, depth: int = 3) -> Any:
    """A container or a plain object, such as a meter, that code can store things in for nothing."""
    if not depth or callable(value) or isinstance(value, Tensor):
        return value
    if _is_plain_container(value):
        twin: Any = copy.copy(value)
        if len(twin) <= _MOST_COPIED and not isinstance(twin, set):
            for key in list(twin) if isinstance(twin, dict) else range(len(twin)):
                twin[key] = scratch_copy(twin[key], depth - 1)
        return twin
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ or kind is SimpleNamespace
    if is_plain and hasattr(value, "__dict__") and not hasattr(kind, "__del__"):
        twin = kind.__new__(kind)
        vars(twin).update(scratch_copy(vars(value), depth))
        return twin
    return value
