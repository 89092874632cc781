"""Runs a GPU backend's kernels on the device of x, and on PyTorch's current stream there."""

from collections.abc import Callable
from typing import Any

from fourier_act.contract import private


def on_device_of_x(launch: Callable[..., None], *leading: object) -> Callable[..., None]:
    """`launch` takes the stream, then `leading`, and then a kernel's arguments."""
    enter, leave, current_stream = private.cuda_calls()

    def run(*arguments: Any) -> None:
        index = arguments[2].get_device()
        previous = enter(index)
        try:
            launch(current_stream(index), *leading, *arguments)
        finally:
            leave(previous)

    return run
