"""The kernels' random stream in standard operators: Philox4x32-10 (Salmon et al., 2011)."""

import torch
from torch import Tensor

DROPOUT_STREAM, NOISE_STREAM = range(2)
LEVELS = 1 << 16

_WORD = 0xFFFFFFFF


def drop_threshold(dropout: float) -> int:
    """An element is kept when its 16 bits are at least this."""
    return int(dropout * LEVELS + 0.5)


def keep_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """The high and low words of a product. The factors exceed 2^31, so this fits int64."""
    product = word * (factor - (1 << 32))
    return (product >> 32) + word, product & _WORD


def bits(seed: Tensor, stream: int, like: Tensor, first: int = 0) -> Tensor:
    """16 random bits for each element of `like`, by its row-major index counted from `first`."""
    counter = torch.arange((like.numel() + 7) // 8, device=seed.device) + first // 8
    a, b = counter & _WORD, counter >> 32
    c, d = torch.full_like(counter, stream), torch.zeros_like(counter)
    key_low, key_high = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = _multiply(a, 0xD2511F53), _multiply(c, 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    halves = [half for word in (a, b, c, d) for half in (word & 0xFFFF, word >> 16)]
    return torch.stack(halves, 1).flatten()[: like.numel()].view(like.shape)
