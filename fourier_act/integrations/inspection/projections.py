"""The layers that mix channels: Linears, convolutions, and what stands in for them."""

from typing import Any, NamedTuple

from torch import nn

from fourier_act.modules.parameters import is_ours

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Mixing(NamedTuple):
    """How a projection mixes channels."""

    inputs: int | None = None
    outputs: int | None = None
    axis: int = -1  # of the channels: 1 for a convolution
    pointwise: bool = True
    depthwise: bool = False


def mixing_of(layer: Any) -> Mixing | None:
    """None if the layer is not a projection. LoRA, quantised and sharded ones count."""
    if not isinstance(layer, nn.Module) or is_ours(layer):
        return None
    if isinstance(layer, _CONVOLUTIONS + _TRANSPOSED):
        pointwise = all(size == 1 for size in layer.kernel_size)
        depthwise = 1 < layer.groups == layer.in_channels
        return Mixing(layer.in_channels or None, layer.out_channels, 1, pointwise, depthwise)
    children, sizes = dict(layer.named_children()), vars(layer)
    if "base_layer" in children:
        return mixing_of(children["base_layer"])
    tensors = dict([*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)])
    if "nf" in sizes and "weight" in tensors:  # transformers' Conv1D
        return Mixing(sizes.get("nx"), sizes["nf"])
    is_sized = "in_features" in sizes and "out_features" in sizes
    if is_sized and (isinstance(layer, nn.Linear) or (tensors and not children)):
        return Mixing(sizes["in_features"] or None, sizes["out_features"])
    is_matrix = "weight" in tensors and tensors["weight"].dim() == 2 and not children
    return Mixing() if is_matrix and not type(layer).__module__.startswith("torch.") else None


def is_dense(layer: Any) -> bool:
    """Whether it projects the last axis."""
    mixing = mixing_of(layer)
    return mixing is not None and mixing.axis == -1


def is_linear_convolution(layer: Any) -> bool:
    """Whether it is a plain convolution that applies one Linear to each position."""
    return (
        type(layer) in _CONVOLUTIONS
        and layer.groups == 1
        and layer.kernel_size == layer.stride == (1,) * len(layer.stride)
        and layer.padding in ("same", "valid", (0,) * len(layer.stride))
    )
