"""A whole call in standard operators: row statistics, functor, gate and dropout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fourier_act.contract.clamp import gate_product, held_gate
from fourier_act.contract.formulas import evaluate, is_noisy, philox
from fourier_act.contract.op import (
    COMPUTE_DTYPE,
    ROWS_CENTERED,
    SCALED_BOUND,
    Gradients,
    Op,
    Wanted,
    halves,
)


def _mean(x: Tensor) -> Tensor:
    """Of each row, also where the sum overflows."""
    mean, scale = x.mean(-1, keepdim=True), 2.0**24
    return torch.where(mean.abs() < math.inf, mean, (x / scale).mean(-1, keepdim=True) * scale)


def normalise_rows(op: Op, x: Tensor) -> Tensor:
    if op.rows == ROWS_CENTERED:
        return x - op.centering * _mean(x)
    if x.shape[-1] == 0:
        return x
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    span = high - low
    flat = span < torch.finfo(torch.float32).tiny ** 0.5
    position = (x - low) / torch.where(flat, 1, span)
    return torch.where(flat, 0, (2 * position - 1) * SCALED_BOUND)


def columns_of(op: Op, x: Tensor, table: Tensor | None) -> tuple[Tensor, ...]:
    if table is None:
        return ()
    if table.dim() == 2:
        trailing = x.dim() - 1 - op.axis % x.dim()
        table = table.reshape(table.shape[0], *[1] * trailing, table.shape[1])
    return table.to(x.dtype).unbind(-1)


def forward(
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    functor: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`functor(op, x, table)`, if given, runs in place of the functor's formula."""
    if op.packed:
        x, up = halves(op.packed, x)
    inner = held_gate(op.clamp, x.to(COMPUTE_DTYPE[x.dtype]))
    if op.rows:
        inner = normalise_rows(op, inner)
    noise = None
    if seed is not None and is_noisy(op):
        draws = philox.bits(seed, philox.NOISE_STREAM, x, op.first)
        noise = (draws.to(inner.dtype) + 0.5) / philox.LEVELS
    if functor is None:
        output = evaluate(op, inner, columns_of(op, inner, table), noise)
    else:
        output = functor(op, inner, table)
    if up is not None:
        output = gate_product(op.clamp, output, up.to(inner.dtype) if op.clamp else up)
    if seed is not None and op.dropout:
        draws = philox.bits(seed, philox.DROPOUT_STREAM, x, op.first)
        kept = draws >= philox.drop_threshold(op.dropout)
        output = output * kept * philox.keep_scale(op.dropout)
    return x.clone() if output is x else output.to(x.dtype)


def gradients(
    op: Op,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    grad: Tensor,
    wanted: Wanted,
    functor: Callable[..., Tensor] | None = None,
) -> Gradients:
    """The backward pass by autograd. In grad mode the results are differentiable in turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A fresh alias of each operand keeps the gradients apart when x and up are one tensor.
        operands = [
            alias(tensor, create_graph) if want and tensor is not None else tensor
            for tensor, want in zip((x, table, up), wanted, strict=False)
        ]
        value = forward(op, *operands, seed, functor)  # type: ignore[arg-type, call-arg]
    inputs = [t for t, want in zip(operands, wanted, strict=False) if want and t is not None]
    if inputs and value.requires_grad:
        found = list(
            torch.autograd.grad(
                value, inputs, grad, create_graph=create_graph, materialize_grads=True
            )
        )
    else:
        found = [torch.zeros_like(tensor) for tensor in inputs]
    dx, dtable, dup = (found.pop(0) if want else None for want in wanted[:3])
    return Gradients(
        dx,
        dtable,
        dup,
        (value if create_graph else value.detach()) if wanted.value else None,
        column_sums(dx) if wanted.dx_sums and dx is not None else None,
        column_sums(dup) if wanted.dup_sums and dup is not None else None,
    )


def alias(tensor: Tensor, connected: bool) -> Tensor:
    """A tensor of its own to differentiate in. If `connected`, gradients flow on from it."""
    if connected and tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_()


def column_sums(tensor: Tensor) -> Tensor:
    # Not by flatten, which batched gradients lack. An empty list of axes would mean all of them.
    return tensor.unsqueeze(0).sum(list(range(tensor.dim())), dtype=COMPUTE_DTYPE[tensor.dtype])
