"""Work on sample tensors, in the middle of somebody's forward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Returned = TypeVar("Returned")


def on_a_new_thread(function: Callable[..., Returned], *arguments: Any) -> Returned:
    """On a new thread, which has none of the caller's modes, autocast or saved-tensor hooks."""
    from concurrent.futures import ThreadPoolExecutor

    # That one is the whole process's, and samples make NaN on purpose.
    with torch.autograd.set_detect_anomaly(False), ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()
