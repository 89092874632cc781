"""`recompute` for a block whose layers have to be called: a checkpoint around each tile of rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from fourier_act.contract.private import transforming
from fourier_act.modules.layers import Layer, is_rowwise, output_width
from fourier_act.ops.blocks import tiles
from fourier_act.ops.blocks.products import is_autocast
from fourier_act.ops.distributed import is_distributed

# The block on some rows, given how many elements the first projection has made before them.
OnTile = Callable[[Tensor, int], Tensor]


def recomputed(function: OnTile, x: Tensor, layers: Sequence[Any], may_tile: bool) -> Tensor:
    """function(x, 0), keeping only x. `layers` are those that it calls, the first one first."""
    if transforming():
        return function(x, 0)
    if is_compiling():
        return _checkpointed(function, x, 0)
    width = output_width(layers[0]) if may_tile and all(map(is_rowwise, layers)) else None
    rows = tiles.tile_rows(x, width, recompute=True) if width else 0
    replay = _Replay(function, layers, adds_up=rows > 0) if torch.is_grad_enabled() else None
    run = replay.run if replay else function
    if not (width and rows):
        return _checkpointed(run, x, 0)
    pieces = torch.split(tiles.as_rows(x), rows)
    outputs = [_checkpointed(run, tile, index * rows * width) for index, tile in enumerate(pieces)]
    # A copy, so as to be no view: changing one in place loses FSDP's hook.
    return torch.cat(outputs).view(*x.shape[:-1], -1).clone()


def _checkpointed(function: OnTile, x: Tensor, before: int) -> Tensor:
    if not torch.is_grad_enabled():
        return function(x, before)
    output: Tensor = checkpoint(function, x, before, use_reentrant=False)
    return output


class _Replay(nn.Module):
    """Calls the layers, in forward and again in backward, with the parameters they have now."""

    def __init__(self, function: OnTile, layers: Sequence[Layer], adds_up: bool) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
        # FSDP itself exchanges a sharded parameter for the whole one.
        self.given = {n: p for n, p in self.named_parameters() if not is_distributed(p)}
        self.modes = self._modes()
        # Autograd adds up a parameter's gradients in its dtype, so 16-bit ones go through float32.
        self.totals = {
            name: _reroute(_zeros_like(parameter), parameter)
            for name, parameter in self.given.items()
            if adds_up and parameter.requires_grad and parameter.element_size() < 4
        }

    def _modes(self) -> list[bool]:
        trained = [parameter.requires_grad for parameter in self.given.values()]
        return trained + [module.training for module in self.modules()]

    def run(self, tile: Tensor, before: int) -> Tensor:
        if self._modes() != self.modes:
            raise RuntimeError(
                "a block with recompute=True calls its layers again in backward, but since forward "
                "they were frozen, unfrozen, given another adapter or put in another mode. Call "
                "backward first"
            )
        now = dict(self.named_parameters())
        swapped: dict[str, Tensor] = {
            name: p for name, p in self.given.items() if now.get(name) is not p
        }
        for name, total in self.totals.items():
            swapped[name] = _reroute(self.given[name].detach(), total)
        with _uncached_autocast(tile):
            output: Tensor = torch.func.functional_call(self, swapped, (tile, before))
        return output

    def forward(self, tile: Tensor, before: int) -> Tensor:
        return self.function(tile, before)


class _Reroute(torch.autograd.Function):
    """Gives `value`, and sends its gradient to `target`, in the target's dtype."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, target: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


_reroute: Callable[[Tensor, Tensor], Tensor] = _Reroute.apply


def _zeros_like(parameter: Tensor) -> Tensor:
    """In float32, and taking no memory."""
    return parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape)


def _uncached_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A cached cast would add up the tiles' gradients in 16 bits."""
    if not is_autocast(x):
        return nullcontext()
    device = x.device.type
    return torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)
