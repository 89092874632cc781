"""Throwaway copies of modules, for running a model's code without leaving a mark on it."""

import copy
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.contract import private

_MOST_COPIED = 1000  # A longer container is data, and what it holds is not copied.


@contextmanager
def quietly() -> Iterator[None]:
    """On the CPU, with no warnings or logs, and no use of the user's seed."""
    disabled = logging.root.manager.disable
    with warnings.catch_warnings(), torch.random.fork_rng([]), torch.device("cpu"):
        warnings.simplefilter("ignore")
        logging.disable()
        try:
            yield
        finally:
            logging.disable(disabled)


def unfused(kind: type[nn.Module]) -> type[nn.Module]:
    """The model's own class, for the subclass that a fused module has."""
    own: type[nn.Module] = getattr(kind, "unfused_class", kind)
    return own


def scratch_copy(value: Any, depth: int = 3) -> Any:
    """A container or a plain object, such as a meter, that code can store things in for nothing."""
    if not depth or callable(value) or isinstance(value, Tensor):
        return value
    if isinstance(value, dict | list | set | deque):
        if type(value).__module__ not in ("builtins", "collections"):
            return value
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


def with_scratch_globals(function: Any, names: set[str]) -> Any:
    """The function, with such copies of these globals."""
    if not isinstance(function, FunctionType):
        return function
    scope = function.__globals__
    scope = {**scope, **{name: scratch_copy(scope[name]) for name in names & scope.keys()}}
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def shallow_copy(module: nn.Module, convert: Callable[[Tensor], object]) -> nn.Module:
    """A copy with no hooks, converted tensors, and containers of its own to store things in."""
    twin: nn.Module = object.__new__(unfused(type(module)))
    options = {"recurse": False, "remove_duplicate": False}
    tensors = [*module.named_parameters("", **options), *module.named_buffers("", **options)]
    for name, value in [*vars(module).items(), *tensors]:
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        vars(twin)[name] = convert(value) if isinstance(value, Tensor) else scratch_copy(value)
    vars(twin).pop("forward", None)
    private.drop_hooks(twin)
    return twin


def numeric_copy(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """The same for a module and all below it, in eval mode."""
    twin = shallow_copy(module, convert)
    children = private.children(twin)
    for name, child in children.items():
        children[name] = None if child is None else numeric_copy(child, convert)
    twin.training = False
    return twin
