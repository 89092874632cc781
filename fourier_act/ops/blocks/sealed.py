"""A block with `recompute`, as one operator each way.

A compiler that saw its products would keep the hidden tensors after all, and its tiles would tie
the graph to one size.
"""

from typing import Any

import torch
from torch import Tensor

from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.ops import registered
from fourier_act.ops.blocks import passes
from fourier_act.ops.blocks.passes import OPERANDS, Operands
from fourier_act.ops.blocks.products import without_autocast

_OPERANDS = ", ".join(OPERANDS)
_COUNT = len(Operands._fields)


def forward(name: str, op: Op, operands: Operands) -> Tensor:
    output: Tensor = torch.ops.fourier_act.block_forward(*operands, name, *op)
    return output


def backward(name: str, op: Op, operands: Operands, grad: Tensor, needs: Operands) -> Operands:
    found = iter(torch.ops.fourier_act.block_backward(grad, list(needs), *operands, name, *op))
    return Operands(*[next(found) if needed else None for needed in needs])


def _unpack(arguments: tuple[Any, ...]) -> tuple[registered.Registered, Op, Operands, int]:
    """Each tile goes by way of the registered operators, which check it."""
    operands, (name, op) = Operands(*arguments[:_COUNT]), registered.unpack(arguments[_COUNT:])
    return registered.Registered(name), op, operands, passes.tile_rows(op, operands, recompute=True)


def _forward(*arguments: Any) -> Tensor:
    backend, op, operands, rows = _unpack(arguments)
    with torch.no_grad(), without_autocast(operands.x):
        return passes.forward(backend.forward, op, operands, rows)[0].contiguous()


def _backward(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    backend, op, operands, rows = _unpack(arguments)
    with torch.no_grad(), without_autocast(grad):
        found = passes.backward(backend, op, operands, rows, grad, Operands(*needs))
    shapes = _backward_shapes(grad.to("meta"), needs, *arguments)
    return [
        each.to(like.dtype).contiguous()
        for each, like in zip([each for each in found if each is not None], shapes, strict=True)
    ]


def _forward_shape(*arguments: Any) -> Tensor:
    operands = Operands(*arguments[:_COUNT])
    output: Tensor = operands.x.new_empty((*operands.x.shape[:-1], operands.last_weight.shape[0]))
    return output


def _backward_shapes(grad: Tensor, needs: list[bool], *arguments: Any) -> list[Tensor]:
    operands = Operands(*arguments[:_COUNT])
    # The last bias is not kept.
    shapes = [*[() if t is None else t.shape for t in operands[:-1]], grad.shape[-1:]]
    dtypes = Operands(*[grad.dtype] * _COUNT)._replace(table=COMPUTE_DTYPE[grad.dtype])
    return [
        grad.new_empty(shape, dtype=dtype)
        for shape, dtype, needed in zip(shapes, dtypes, needs, strict=True)
        if needed
    ]


registered.register(
    "block_forward", f"({_OPERANDS}, {registered.SETTINGS}) -> Tensor", _forward, _forward_shape
)
registered.register(
    "block_backward",
    f"(Tensor grad, bool[{_COUNT}] needs, {_OPERANDS}, {registered.SETTINGS}) -> Tensor[]",
    _backward,
    _backward_shapes,
)
