"""How many rows a tile has. It goes by shape, dtype and device, and not by the thread count."""

import torch
from torch import Tensor

MIB = 2**20
# A CPU's float32 hidden tensor above this size has left the cache before its last use.
LARGEST_UNTILED = 32 * MIB
# The bytes of a tile of one hidden tensor, and its least rows, below which the products slow down.
FOR_SPEED = 4 * MIB, 1024
FOR_MEMORY_ON_CPU = 8 * MIB, 256
FOR_MEMORY_ELSEWHERE = 64 * MIB, 1024
FEWEST_ROWS = FOR_MEMORY_ON_CPU[1]


def tile_rows(x: Tensor, width: int, recompute: bool) -> int:
    """For x's rows, projected to this width. 0 stands for one tile."""
    rows = x.numel() // x.shape[-1]
    if rows <= FEWEST_ROWS:
        return 0
    row_bytes = width * x.element_size()
    if recompute:
        size, least = FOR_MEMORY_ON_CPU if x.is_cpu else FOR_MEMORY_ELSEWHERE
    elif x.is_cpu and x.dtype is torch.float32 and rows * row_bytes > LARGEST_UNTILED:
        size, least = FOR_SPEED
    else:
        return 0
    count = -(-rows // max(size // row_bytes, least))
    # Tiles are of about one size, and start where a draw of eight random numbers does.
    return 0 if count == 1 else -(-rows // (8 * count)) * 8
