"""Sends a block's call to its Function, or straight to its forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourier_act.backends import requested
from fourier_act.contract.op import Op
from fourier_act.contract.private import transforming
from fourier_act.ops import compiled, dispatch
from fourier_act.ops.blocks import function, passes, sealed
from fourier_act.ops.blocks.passes import OPERANDS, Operands
from fourier_act.ops.blocks.products import is_autocast, product_dtype
from fourier_act.ops.dispatch import PLAIN
from fourier_act.ops.registered import Registered
from fourier_act.ops.router import activate, prepare


def block(op: Op, operands: Operands, recompute: bool = False) -> Tensor:
    """With `recompute`, which needs the first and the last weight, only x is kept for backward."""
    if is_dynamo_compiling():
        if not compiled.takes(*operands):
            return passes.forward(activate, op, operands, 0)[0]
        output: Tensor = (_recorded_recomputing if recompute else _recorded)(
            *operands, requested.name, *op
        )
        return output
    rows = passes.tile_rows(op, operands, recompute)
    if rows and transforming():
        rows = 0
    if not (rows or torch.is_grad_enabled()):
        return passes.forward(activate, op, operands, 0)[0]
    backend = dispatch.for_forward(requested.name, op, *operands[:3])
    return _run(function.BlockSettings(backend, op, rows, recompute, False), operands)


def _when_compiled(recompute: bool, name: str, op: Op, *tensors: Tensor | None) -> Tensor:
    operands = Operands(*tensors)
    x, weight = operands.x, operands.first_weight
    hidden = x.numel() if weight is None else x.numel() // x.shape[-1] * weight.shape[0]
    backend = compiled.backend_for(name, op, hidden, *operands[:3], in_block=True)
    is_sealed = recompute and isinstance(backend, Registered)
    return _run(function.BlockSettings(backend, op, 0, recompute, is_sealed), operands)


_recorded = compiled.operator("block", OPERANDS, partial(_when_compiled, False))
_recorded_recomputing = compiled.operator("recomputing", OPERANDS, partial(_when_compiled, True))


def _run(settings: function.BlockSettings, operands: Operands) -> Tensor:
    backend = settings.backend
    table, seed = prepare(settings.op, operands.x, operands.table, operands.seed)
    operands = _autocast(operands._replace(table=table, seed=seed))
    if backend is PLAIN or not _trains(operands):
        if settings.is_sealed:
            return sealed.forward(backend.name, settings.op, operands)
        return passes.forward(passes.checked(backend), settings.op, operands, settings.rows)[0]
    if not (settings.recompute or _trains(operands[:-2])):
        # Only the last projection trains, and its input is less to keep than a gate's two.
        value = _run(settings._replace(rows=0), Operands(*operands[:-2]))
        return torch.nn.functional.linear(value, *operands[-2:])
    output: Tensor = function.apply(settings, *operands)[0]
    return output


def _trains(tensors: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _autocast(operands: Operands) -> Operands:
    """The products' operands, as autocast would give them to each nn.Linear."""
    if not is_autocast(operands.x):
        return operands

    def cast(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(product_dtype(tensor))

    x = operands.x if operands.first_weight is None else cast(operands.x)
    return Operands(x, *operands[1:4], *map(cast, operands[4:]))
