"""The feed-forward blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.contract.arguments import (
    check_dtype,
    checked_choice,
    checked_dropout,
    checked_flag,
    checked_integer,
)
from fourier_act.contract.private import reader
from fourier_act.modules import lookup
from fourier_act.modules.base import refuse_torchscript
from fourier_act.modules.layers import check_activation
from fourier_act.modules.mlp import run_block

__all__ = ["FeedForward", "GatedFFN", "make_gated_ffn"]

ProjectionFactory = Callable[[int, int, bool], nn.Module]

_plain_layers = reader("modules", "fc1", "act", "drop", "fc2")
_gated_layers = reader("modules", "gate_proj", "up_proj", "act_fn", "down_proj", "drop")


class FeedForward(nn.Module):
    """fc2(dropout(act(fc1(x)))), with one fused pass each way between the matrix products.

    `activation` is a name or a module, which may be shared between blocks and is used as it is.
    `proj_factory(in_features, out_features, bias)` makes the projections in place of nn.Linear.
    With `recompute` the block keeps only its input for backward, and projects it again there.
    """

    recompute = False  # for a block that was pickled without one

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str | nn.Module = "silu",
        bias: bool = True,
        dropout: float = 0.0,
        proj_factory: ProjectionFactory | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.recompute = checked_flag("recompute", recompute)
        parts = _Parts(hidden_size, intermediate_size, bias, proj_factory, device, dtype)
        self.hidden_size, self.intermediate_size = parts.hidden_size, parts.intermediate_size
        act, drop = parts.activation(activation), nn.Dropout(checked_dropout(dropout))
        self.fc1 = parts.projection(self.hidden_size, self.intermediate_size)
        self.act = act
        self.drop = drop
        self.fc2 = parts.projection(self.intermediate_size, self.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        fc1, act, drop, fc2 = _plain_layers(self)
        return run_block(x, fc1, None, act, drop, fc2, 0.0, self.recompute)

    def extra_repr(self) -> str:
        return "recompute=True" if self.recompute else ""

    __prepare_scriptable__ = refuse_torchscript


class GatedFFN(nn.Module):
    """dropout(down_proj(act_fn(gate_proj(x)) * up_proj(x))), with the gate as one pass each way.

    The arguments are those of FeedForward.
    """

    recompute = False

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str | nn.Module = "silu",
        bias: bool = False,
        dropout: float = 0.0,
        proj_factory: ProjectionFactory | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        self.recompute = checked_flag("recompute", recompute)
        parts = _Parts(hidden_size, intermediate_size, bias, proj_factory, device, dtype)
        self.hidden_size, self.intermediate_size = parts.hidden_size, parts.intermediate_size
        act, drop = parts.activation(activation), nn.Dropout(checked_dropout(dropout))
        self.gate_proj = parts.projection(self.hidden_size, self.intermediate_size)
        self.up_proj = parts.projection(self.hidden_size, self.intermediate_size)
        self.down_proj = parts.projection(self.intermediate_size, self.hidden_size)
        self.act_fn = act
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        gate_proj, up_proj, act_fn, down_proj, drop = _gated_layers(self)
        return run_block(x, gate_proj, up_proj, act_fn, 0.0, down_proj, drop, self.recompute)

    extra_repr = FeedForward.extra_repr
    __prepare_scriptable__ = refuse_torchscript


def make_gated_ffn(
    name: str, hidden_size: int, intermediate_size: int, *arguments: Any, **keywords: Any
) -> GatedFFN:
    """The block named swiglu, geglu or reglu. The rest is as for GatedFFN, from `bias` on."""
    activation = lookup.GATES[checked_choice("name", name, lookup.GATES)]
    return GatedFFN(hidden_size, intermediate_size, activation, *arguments, **keywords)


class _Parts:
    """Checks a block's arguments, and makes its layers."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool,
        factory: ProjectionFactory | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.hidden_size = checked_integer("hidden_size", hidden_size, low=1)
        self.intermediate_size = checked_integer("intermediate_size", intermediate_size, low=1)
        self.bias = checked_flag("bias", bias)
        if factory is not None and (isinstance(factory, nn.Module) or not callable(factory)):
            raise TypeError(
                "proj_factory must be a class or function of (in_features, out_features, bias), "
                f"got {factory!r}"
            )
        check_dtype(dtype)
        self.factory, self.device, self.dtype = factory, device, dtype

    def projection(self, inputs: int, outputs: int) -> nn.Module:
        if self.factory is None:
            return nn.Linear(inputs, outputs, self.bias, self.device, self.dtype)
        projection = self.factory(inputs, outputs, self.bias)
        if not isinstance(projection, nn.Module):
            raise TypeError(f"proj_factory must return a module, got {projection!r}")
        if self.device is None and self.dtype is None:
            return projection
        return projection.to(device=self.device, dtype=self.dtype)

    def activation(self, activation: str | nn.Module) -> nn.Module:
        check_activation(activation)
        if isinstance(activation, nn.Module):
            return activation
        return lookup.build(
            activation, self.intermediate_size, device=self.device, dtype=self.dtype
        )
