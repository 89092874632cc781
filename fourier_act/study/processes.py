"""The processes that train one run together: one, or those that torchrun started."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fourier_act.study.errors import StudyError

Value = TypeVar("Value")


class Processes(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def total(self, values: Tensor) -> list[float]:
        """The sum over the processes."""
        if self.size > 1:
            dist.all_reduce(values)
        return values.tolist()

    def from_first(self, function: Callable[[], Value]) -> Value:
        """Call it in the first process alone. All get its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = function()
            except (StudyError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: Value = outcome[0]
        return result


def default_device() -> torch.device:
    """The GPU, if this machine has one for each of its processes."""
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    enough = torch.cuda.is_available() and torch.cuda.device_count() >= needed
    return torch.device("cuda" if enough else "cpu")


@contextmanager
def join_processes(device: torch.device | None) -> Iterator[Processes]:
    device = device or default_device()
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Processes(device)
        return
    if device.type == "cuda":
        local = int(os.environ["LOCAL_RANK"])
        if device.index is not None:
            raise StudyError("under torchrun each process takes its own GPU: give --device cuda")
        if local >= torch.cuda.device_count():
            raise StudyError("torchrun started more processes than this machine has GPUs")
        device = torch.device("cuda", local)
        torch.cuda.set_device(device)
    with ExitStack() as stack:
        if not dist.is_initialized():  # A script that runs several commands brings its own group.
            dist.init_process_group(dist.get_default_backend_for_device(device))
            stack.callback(dist.destroy_process_group)
        yield Processes(device, dist.get_rank(), size)
