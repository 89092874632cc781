"""Maxout: its function and its module."""

import torch
from torch import Tensor, nn

from fourier_act.contract.arguments import check_dtype, checked_integer
from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import MAXOUT, Op
from fourier_act.modules.base import refuse_torchscript
from fourier_act.ops import proxies
from fourier_act.ops.nested import split_last_axis
from fourier_act.ops.router import activate

__all__ = ["Maxout"]

_SELECT = Op(MAXOUT)


def maxout(x: Tensor, weight: Tensor, bias: Tensor | None = None, pieces: int = 2) -> Tensor:
    """The largest of `pieces` affine maps. `weight` and `bias` hold them one after another."""
    if proxies.is_proxy(x):
        return proxies.record(maxout, x, weight, bias, pieces)
    pieces = checked_integer("pieces", pieces, low=1)
    check_floating("weight", weight)
    if weight.dim() != 2 or weight.shape[0] % pieces:
        raise ValueError(
            f"weight must have shape ({pieces} * outputs, inputs) for {pieces} pieces, "
            f"got {tuple(weight.shape)}"
        )
    _check_input(x, weight.shape[1])
    if x.device != weight.device:
        raise ValueError(f"weight must be on x's device, {x.device}, got {weight.device}")
    if bias is not None:
        check_floating("bias", bias)
        if bias.shape != weight.shape[:1] or bias.device != x.device:
            raise ValueError(
                f"bias must have shape ({weight.shape[0]},) and device {x.device}, "
                f"got {tuple(bias.shape)} and {bias.device}"
            )
    projected = nn.functional.linear(x, weight, bias)
    return activate(_SELECT, split_last_axis(projected, pieces, weight.shape[0] // pieces))


def _check_input(x: Tensor, dim: int) -> None:
    if proxies.is_proxy(x):
        return
    check_floating("x", x)
    if x.dim() == 0 or x.size(-1) != dim:
        raise ValueError(f"x must have {dim} channels on its last axis, got shape {tuple(x.shape)}")


class Maxout(nn.Module):
    """The largest of `pieces` affine maps. Maxout (Goodfellow et al., 2013).

    `proj` maps the `dim` channels of the last axis to (pieces, dim). It is an ordinary Linear: it
    follows autocast, and a cast to 16 bits. `inplace` is accepted and has no effect.
    """

    def __init__(
        self,
        dim: int,
        pieces: int = 2,
        *,
        inplace: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = checked_integer("dim", dim, low=1)
        self.pieces = checked_integer("pieces", pieces, low=1)
        check_dtype(dtype)
        self.proj = nn.Linear(self.dim, self.pieces * self.dim, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        self.proj.reset_parameters()

    __prepare_scriptable__ = refuse_torchscript

    def forward(self, x: Tensor) -> Tensor:
        _check_input(x, self.dim)
        return activate(_SELECT, split_last_axis(self.proj(x), self.pieces, self.dim))

    def extra_repr(self) -> str:
        return f"dim={self.dim}, pieces={self.pieces}"
