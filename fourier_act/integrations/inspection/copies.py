"""Running a model's code without leaving a mark on the process."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch

from fourier_act.modules.twins import scratch_copy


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


def with_scratch_globals(function: Any, names: set[str]) -> Any:
    """The function, with such copies of these globals."""
    if not isinstance(function, FunctionType):
        return function
    scope = function.__globals__
    scope = {**scope, **{name: scratch_copy(scope[name]) for name in names & scope.keys()}}
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
