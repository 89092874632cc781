"""A layer as a projection: a base, and perhaps LoRA's low-rank terms.

The tensors and scales are read at each call, so the block follows every later change.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fourier_act.contract.op import Op
from fourier_act.contract.private import reader
from fourier_act.modules.layers import Layer, dropout_rate, is_intercepted, is_ordinary
from fourier_act.ops.blocks.autocast import is_autocast, product_dtype
from fourier_act.ops.blocks.products import Terms
from fourier_act.ops.router import activate

# Kept to notice a library that replaces it on the class.
_LINEAR_FORWARD = nn.Linear.forward

# Other libraries' classes go by name, which needs no import.
_CONV1D = "transformers.pytorch_utils", "Conv1D"
_FALCON = "transformers.models.falcon.modeling_falcon", "FalconLinear"
_LORA = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.torchao", "TorchaoLoraLinear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
}

_linear_tensors = reader("parameters", "weight", "bias")
_lora_layers = reader("modules", "base_layer", "lora_A", "lora_B", "lora_dropout")


@dataclass(slots=True)
class Projection:
    """Either the block multiplies by its base's weight, or that base is a layer to be called."""

    tensors: tuple[Any, ...]  # the (out, in) weight and the bias, then A and B of each term
    terms: Terms = ()
    called: Layer | None = None  # If there is one, the weight and the bias are None.

    def __call__(self, x: Tensor) -> Tensor:
        """In operators that autograd records one by one."""
        tensors, terms, called = self.tensors, self.terms, self.called
        y = linear(x, tensors[0], tensors[1]) if called is None else called(x)
        for (scale, rate), a, b in zip(terms, tensors[2::2], tensors[3::2], strict=True):
            dtype = product_dtype(x) if _may_cast(a, x) else a.dtype
            dropped = activate(Op("identity", dropout=rate), x) if rate else x
            low = linear(dropped.to(dtype), a.to(dtype)) * scale
            y = (y + linear(low, b.to(dtype))).to(y.dtype)
        return y


def of_weight(weight: Tensor, bias: Tensor | None = None) -> Projection:
    """For a linear map that is no module of its own."""
    if is_ordinary(weight) and (bias is None or is_ordinary(bias)) and weight.numel():
        return Projection((weight, bias))
    return Projection((None, None), (), lambda x: linear(x, weight, bias))


def projection_of(layer: Any, x: Tensor) -> Projection:
    """What a call of the layer on x would do now. Whatever is not known is called as it is."""
    if (tensors := weight_and_bias(layer)) is not None:
        return Projection(tensors)
    kind = type(layer)
    if kind is Projection:
        return layer  # type: ignore[no-any-return]
    is_lora = (kind.__module__, kind.__name__) in _LORA and _runs_its_own_code(layer)
    return (is_lora and _with_adapters(layer, x)) or Projection((None, None), (), layer)


def weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """Those of a layer whose call is nothing but F.linear with ordinary tensors."""
    kind = type(layer)
    if kind is nn.Linear and kind.forward is _LINEAR_FORWARD and not is_intercepted(layer):
        weight, bias = _linear_tensors(layer)
    elif _is_renamed_linear(layer):
        weight, bias = layer.weight, layer.bias
    elif (kind.__module__, kind.__name__) == _CONV1D and _runs_its_own_code(layer):
        weight, bias = layer.weight.t(), layer.bias
    else:
        return None
    is_plain = is_ordinary(weight) and (bias is None or is_ordinary(bias)) and weight.numel()
    return (weight, bias) if is_plain else None


def _is_renamed_linear(layer: Any) -> bool:
    """Whether it is of a subclass that computes the same. A parametrized one has submodules."""
    kind = type(layer)
    if not isinstance(layer, nn.Linear) or is_intercepted(layer) or list(layer.children()):
        return False
    is_falcons = (kind.__module__, kind.__name__) == _FALCON and _runs_its_own_code(layer)
    return is_falcons or kind.forward is _LINEAR_FORWARD


def _runs_its_own_code(layer: nn.Module) -> bool:
    """Whether nobody has hooked the layer, or replaced the forward of its class."""
    forward, library = type(layer).forward, type(layer).__module__.partition(".")[0]
    is_own = forward.__module__.startswith(f"{library}.") and not hasattr(forward, "__wrapped__")
    return is_own and not is_intercepted(layer)


def _with_adapters(layer: Any, x: Tensor) -> Projection | None:
    """PEFT's LoRA layer, with the adapters that are active. None for a variant such as DoRA."""
    if layer.disable_adapters and layer.merged:  # Its call unmerges them.
        return None
    base_layer, downs, ups, dropouts = _lora_layers(layer)
    base = projection_of(base_layer, x)
    if base.terms:
        return None
    if layer.disable_adapters or layer.merged:
        return base
    factors: tuple[Tensor, ...] = ()
    terms: Terms = ()
    for name in layer.active_adapters:
        if name not in downs:
            continue
        a, b = weight_and_bias(downs[name]), weight_and_bias(ups[name])
        scale, rate = layer.scaling[name], dropout_rate(dropouts[name])
        if a is None or b is None or rate is None or name in layer.lora_variant:
            return None
        if a[1] is not None or b[1] is not None or not isinstance(scale, int | float):
            return None
        if not layer.cast_input_dtype_enabled or a[0].dtype is not b[0].dtype:
            return None
        if not _may_cast(a[0], x):  # The block multiplies in one dtype.
            base = Projection((None, None), (), base_layer)
        factors, terms = (*factors, a[0], b[0]), (*terms, (float(scale), rate))
    return Projection((*base.tensors, *factors), terms, base.called)


def _may_cast(weight: Tensor, x: Tensor) -> bool:
    """Whether it may take x's dtype. In float16 with no autocast, its gradients would vanish."""
    dtype = weight.dtype
    is_widely_ranged = dtype is torch.float32 and x.dtype is torch.bfloat16
    return dtype is x.dtype or is_widely_ranged or is_autocast(x)
