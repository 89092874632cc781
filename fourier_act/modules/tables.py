"""An activation's parameters as the table that a kernel takes."""

from functools import cache

import torch
from torch import Tensor

from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.contract.private import transforming
from fourier_act.ops.dispatch import in_memory
from fourier_act.ops.distributed import unsharded

# PyTorch sums fewer than 32,768 elements on one thread, and so always in one order.
_SERIAL_SUM = 16384


def spread(value: Tensor, channels: int) -> Tensor:
    """One value for each channel. Its gradient is the same at any number of threads."""
    value = unsharded(value)  # DTensor cannot expand an axis that is split
    if channels <= _SERIAL_SUM:
        return value.expand(channels)
    starts = range(0, channels, _SERIAL_SUM)
    return torch.cat([value.expand(min(_SERIAL_SUM, channels - start)) for start in starts])


def spread_groups(rows: Tensor, shape: tuple[int, int], channels: int) -> Tensor:
    """As `spread`, for a table of this shape that has a row for each equal group of channels."""
    (groups, width), rows = shape, unsharded(rows).unsqueeze(1)
    size, step = channels // groups, max(1, _SERIAL_SUM // (groups * width))
    pieces = [rows.expand(groups, min(step, size - start), width) for start in range(0, size, step)]
    return torch.cat(pieces, 1).view(channels, width)


def table_of(columns: list[Tensor], per_channel: bool) -> Tensor | None:
    """The table of these columns, all of shape (1,) or, per channel, (channels,)."""
    if not columns:
        return None
    if len(columns) == 1:
        return columns[0].unsqueeze(-1) if per_channel else columns[0]
    # Not axis -1, for which torch 2.11 misplaces the shards of DTensors.
    return torch.stack(columns, 1) if per_channel else torch.cat(columns)


def constant_table(values: tuple[float, ...], x: Tensor | None) -> Tensor:
    """Fixed numbers as a table for x, or for the CPU if there is none."""
    if x is None:
        return torch.tensor(values, dtype=torch.float64, device="cpu")
    # The checks of the call refuse any other dtype.
    dtype = COMPUTE_DTYPE.get(x.dtype, torch.float32)
    if in_memory(x) and not transforming():
        return _kept_table(values, dtype, x.device)
    return torch.tensor(values, dtype=dtype, device=x.device)


@cache
def _kept_table(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may have to save it for backward
        return torch.tensor(values, dtype=dtype, device=device)
