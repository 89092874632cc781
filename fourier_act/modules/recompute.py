"""`recompute` for a block whose layers have to be called: a checkpoint around each tile of rows."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from fourier_act.contract.private import has_hooks, transforming
from fourier_act.modules.layers import Layer
from fourier_act.ops.blocks import tiles
from fourier_act.ops.blocks.products import is_autocast

# The block on some rows, given how many elements the first projection has made before them.
OnTile = Callable[[Tensor, int], Tensor]

# By first layer: the layers that were probed, and their hidden width if they can be tiled.
_probed: "WeakKeyDictionary[nn.Module, tuple[Any, int | None]]" = WeakKeyDictionary()


def checkpointed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """It keeps only its arguments, and replays whatever is random in it."""
    if not torch.is_grad_enabled() or transforming():
        return function(*arguments)
    output: Tensor = checkpoint(function, *arguments, use_reentrant=False)
    return output


def in_tiles(function: OnTile, x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """`layers` are those that the function calls, the first projection first."""
    width = None if is_compiling() or transforming() else _tileable_width(function, x, layers)
    rows = tiles.tile_rows(x, width, recompute=True) if width else 0
    if not (width and rows):
        return checkpointed(function, x, 0)
    owner = _Owner(function, layers)
    # Autograd adds up a parameter's gradients in its dtype, so 16-bit ones go by way of float32.
    totals = {
        name: (parameter, _Reroute.apply(_zeros_like(parameter), parameter))
        for name, parameter in owner.named_parameters()
        if parameter.requires_grad and parameter.element_size() < 4 and torch.is_grad_enabled()
    }

    def run(tile: Tensor, before: int) -> Tensor:
        rerouted = {name: _Reroute.apply(p.detach(), total) for name, (p, total) in totals.items()}
        with _uncached_autocast(x):
            output: Tensor = torch.func.functional_call(owner, rerouted, (tile, before))
        return output

    pieces = torch.split(tiles.as_rows(x), rows)
    outputs = [checkpointed(run, tile, index * rows * width) for index, tile in enumerate(pieces)]
    # A copy, so as to be no view: changing one in place loses FSDP's hook.
    return torch.cat(outputs).view(*x.shape[:-1], -1).clone()


class _Owner(nn.Module):
    def __init__(self, function: OnTile, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))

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


def _zeros_like(parameter: Tensor) -> Tensor:
    """In float32, and taking no memory."""
    return parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape)


def _uncached_autocast(x: Tensor) -> Any:
    """A cached cast would add up the tiles' gradients in 16 bits."""
    if not is_autocast(x):
        return nullcontext()
    device = x.device.type
    return torch.autocast(device, torch.get_autocast_dtype(device), cache_enabled=False)


def _tileable_width(function: OnTile, x: Tensor, layers: Sequence[Layer]) -> int | None:
    """The first projection's width, if the layers are known to treat each row by itself."""
    first = layers[0]
    if x.is_meta or x.dim() < 2 or x.shape[:-1].numel() <= tiles.FEWEST_ROWS:
        return None
    modules = [m for layer in layers if isinstance(layer, nn.Module) for m in layer.modules()]
    if any(map(has_hooks, modules)):  # A hook expects the whole batch, in its shape.
        return None
    if not isinstance(first, nn.Module):
        return _probe(function, x, first)
    state = [(id(module), type(module), module.training) for module in modules]
    if first not in _probed or _probed[first][0] != state:
        _probed[first] = state, _probe(function, x, first)
    return _probed[first][1]


def _probe(function: OnTile, x: Tensor, first: Layer) -> int | None:
    """The hidden width, if a row's result stays the same when the other rows change.

    It does not under a scale for the whole tensor, as some quantised layers have.
    """
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(8, x.shape[-1], generator=generator, device="cpu").to(x)
    changed = torch.cat([sample[:4], 3 * sample[4:].flip(-1)])

    def run(layer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        devices = [] if x.is_cpu else [x.device]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=x.device.type):
            return layer(rows)

    try:
        ours, theirs = (run(lambda rows: function(rows, 0), each) for each in (sample, changed))
        is_rowwise = len(ours) == len(sample) and torch.equal(ours[:4], theirs[:4])
        return run(first, sample).shape[-1] if is_rowwise else None
    except (RuntimeError, ValueError, IndexError, AssertionError):  # It needs x's own shape.
        return None
