"""`recompute` for a block with frozen layers that have to be called, such as a quantised base.

Each tile of rows gets a checkpoint. Its replay calls snapshots of those layers and uses the tensors
that forward had, so nothing that happens to the model in between can change a gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from fourier_act.contract import private
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.modules.layers import Layer, TracedActivation, is_intercepted, is_ordinary
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.projections import Projection
from fourier_act.modules.twins import twin_of
from fourier_act.ops.blocks.tiles import tile_rows

# The block on some rows, given the number of rows before them, its table and its projections.
OnTile = Callable[..., Tensor]

_ROWWISE_TYPES = (
    *(nn.Linear, nn.Identity, nn.Sequential, Maxout),
    *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Mish, nn.Softplus, nn.Tanh, nn.Sigmoid),
)
_ROWWISE = {("bitsandbytes.nn.modules", name) for name in ("Linear4bit", "LinearFP4", "LinearNF4")}
_TORCHAO = {"Int8Tensor", "Int4Tensor", "Int4TilePackedTo4dTensor", "Float8Tensor", "NF4Tensor"}


@dataclass
class Pure:
    """A layer that is known to do nothing but give its result, for a compiler to call again."""

    layer: Layer

    def __call__(self, x: Tensor) -> Tensor:
        return self.layer(x)


def can_replay(layer: object) -> bool:
    """Whether it is frozen, unhooked, and known to treat each row of its input by itself."""
    if isinstance(layer, Projection):
        layer = layer.called
    if not isinstance(layer, nn.Module):
        return layer is None or isinstance(layer, Pure)
    if isinstance(layer, TracedActivation) and is_compiling():
        return not is_intercepted(layer)
    is_frozen = not any(each.requires_grad for each in layer.parameters())
    return is_frozen and all(_is_rowwise(m) and not is_intercepted(m) for m in layer.modules())


def _is_rowwise(module: nn.Module) -> bool:
    kind = type(module)
    if getattr(module, "rowwise", False) is True or (kind.__module__, kind.__name__) in _ROWWISE:
        return True
    is_known = kind in _ROWWISE_TYPES or kind.__module__ == "transformers.activations"
    return is_known and all(map(_leaves_input_alone, module.parameters(recurse=False)))


def _leaves_input_alone(weight: Tensor) -> bool:
    """A weight that quantises its input too may scale all rows by one number."""
    is_torchaos = (
        type(weight).__module__.startswith("torchao.") and type(weight).__name__ in _TORCHAO
    )
    return is_ordinary(weight) or (is_torchaos and not getattr(weight, "act_quant_kwargs", None))


def captured(layer: Layer | None) -> Layer | None:
    """Such a layer as it is now, to be called again in backward."""
    if not isinstance(layer, nn.Module) or is_compiling() or not torch.is_grad_enabled():
        return layer
    twin = twin_of(layer)
    tensors = [*twin.parameters(), *twin.buffers()]
    versions = list(map(private.version, tensors))

    def call(x: Tensor) -> Any:
        if list(map(private.version, tensors)) != versions:
            raise RuntimeError(
                f"a tensor of a {type(twin).__name__} has been modified by an inplace operation, "
                "and a block with recompute=True needs it for backward. Call backward first"
            )
        return twin(x)

    return call


def recomputed(
    function: OnTile, x: Tensor, table: Tensor | None, projections: Sequence[Projection | None]
) -> Tensor:
    """function(x, 0, table, *projections), keeping only x."""
    width = 0 if is_compiling() else output_width(projections[0])
    size = tile_rows(x, width, recompute=True) if width else 0
    projections = [each and replace(each, called=captured(each.called)) for each in projections]
    tensors = [table, *(tensor for each in projections if each for tensor in each.tensors)]
    dtypes = [None if each is None else each.dtype for each in tensors]

    def on_tile(tile: Tensor, start: int, *tensors: Any) -> Tensor:
        given = map(_in_dtype, tensors, dtypes)
        table, layers = next(given), []
        for each in projections:
            layers.append(each and replace(each, tensors=tuple(next(given) for _ in each.tensors)))
        return function(tile, start, table, *layers)

    # As the checkpoint's arguments, the tensors cannot be changed in place unnoticed.
    run = partial(checkpoint, on_tile, use_reentrant=False) if torch.is_grad_enabled() else on_tile
    if not size:
        return run(x, 0, *tensors)
    tensors = list(map(_for_adding_up, tensors))
    tiles = torch.split(x.reshape(-1, x.shape[-1]), size)
    outputs = [run(tile, index * size, *tensors) for index, tile in enumerate(tiles)]
    # A copy, so as to be no view: changing one in place loses FSDP's hook.
    return torch.cat(outputs).view(*x.shape[:-1], -1).clone()


def output_width(projection: Any) -> int:
    """0 if it is not known."""
    weight = projection.tensors[0]
    return getattr(projection.called, "out_features", 0) if weight is None else len(weight)


def _for_adding_up(tensor: Tensor | None) -> Tensor | None:
    """Autograd adds up the tiles' gradients in the tensor's dtype, or in that of a cached cast."""
    if tensor is None or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return tensor.to(COMPUTE_DTYPE[tensor.dtype]).view_as(tensor)  # Autocast caches only leaves.


def _in_dtype(tensor: Any, dtype: torch.dtype | None) -> Any:
    return None if tensor is None else tensor.to(dtype)
