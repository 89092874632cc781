"""An activation's parameters as the table that a kernel takes."""

import torch
from torch import Tensor

# PyTorch sums fewer than 32,768 elements on one thread, and so always in one order.
_SERIAL_SUM = 16384


def spread(value: Tensor, channels: int) -> Tensor:
    """One value for each channel. Its gradient is the same at any number of threads."""
    if not isinstance(value, Tensor):  # a torch.fx proxy has no shape
        return value.expand(channels)
    if value.shape[0] == channels:
        return value
    if channels <= _SERIAL_SUM:
        return value.expand(channels)
    starts = range(0, channels, _SERIAL_SUM)
    return torch.cat([value.expand(min(_SERIAL_SUM, channels - start)) for start in starts])


def table_of(columns: list[Tensor], channels: int | None) -> Tensor | None:
    """The table of these columns, each of shape (1,) or (channels,)."""
    if not columns:
        return None
    if len(columns) == 1:
        return columns[0] if channels is None else spread(columns[0], channels).unsqueeze(-1)
    if channels is None:
        return torch.cat(columns)
    # Not axis -1, for which torch 2.11 misplaces the shards of DTensors.
    return torch.stack([spread(column, channels) for column in columns], 1)
