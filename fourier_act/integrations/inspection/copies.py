"""Throwaway copies of modules, for running a model's code without leaving a mark on it."""

import copy
import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType

import torch
from torch import Tensor, nn

from fourier_act.contract import private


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


def shallow_copy(module: nn.Module, convert: Callable[[Tensor], object]) -> nn.Module:
    """A copy with no hooks, converted tensors, and containers of its own to store things in."""
    twin: nn.Module = object.__new__(unfused(type(module)))
    options = {"recurse": False, "remove_duplicate": False}
    tensors = [*module.named_parameters("", **options), *module.named_buffers("", **options)]
    for name, value in [*vars(module).items(), *tensors]:
        if type(value) in (list, dict, set, OrderedDict):
            value = copy.copy(value)
        elif isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        vars(twin)[name] = convert(value) if isinstance(value, Tensor) else value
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
