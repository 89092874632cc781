"""The autograd Function of the blocks: the pass between the matrix products, and the last product.

The first products stay with autograd, which frees each hidden-size tensor as early as it can and
keeps the block's input only for a weight that trains. Only their bias gradients are taken over.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act import backends
from fourier_act.contract.op import Op, Wanted
from fourier_act.ops.autograd import gradients
from fourier_act.ops.direct import backend_of, specialised
from fourier_act.ops.router import prepare
from fourier_act.ops.tensors import transforming


class Projected(NamedTuple):
    """A projection's output, and its bias if autograd was told nothing of it."""

    output: Tensor
    detached_bias: Tensor | None = None

    def reattached(self) -> Tensor:
        """The output, with a gradient that reaches the bias through autograd after all."""
        if self.detached_bias is None:
            return self.output
        zero = self.detached_bias - self.detached_bias.detach()
        return self.output + zero.to(self.output.dtype)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Projected:
    """A linear map that leaves its bias gradient to the backward kernel's column sums."""
    if bias is None or not (bias.requires_grad and torch.is_grad_enabled()) or transforming():
        return Projected(torch.nn.functional.linear(x, weight, bias))
    return Projected(torch.nn.functional.linear(x, weight, bias.detach()), bias)


def activate_projected(
    op: Op,
    x: Projected,
    table: Tensor | None,
    up: Projected | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """dropout(f(x; table) * up), and with a weight its linear map, for operands of a backend."""
    up_output, up_bias = (None, None) if up is None else (up.output, up.detached_bias)
    op = specialised(op)
    table, seed = prepare(op, x.output, table, up_output)
    backend = backend_of(backends.requested.name, op, x.output, table, up_output)
    if torch.compiler.is_compiling():
        # Given one tensor twice, as with tied layers, Dynamo fails or (2.11) loses a gradient.
        up_output, up_bias, bias = _alias(up_output), _alias(up_bias), _alias(bias)
    output: Tensor = _Block.apply(
        x.output, table, up_output, x.detached_bias, up_bias, weight, bias, seed, backend, op
    )
    return output


def _alias(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.view_as(tensor)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _weight_gradient(grad: Tensor, value: Tensor, transposed: bool) -> Tensor:
    """Laid out as the weight is, so that autograd can adopt it without a copy."""
    return _rows(value).t().mm(grad).t() if transposed else grad.t().mm(_rows(value))


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        x_bias: Tensor | None,
        up_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        backend: backends.Backend,
        op: Op,
    ) -> Tensor:
        ctx.save_for_backward(x, table, up, x_bias, up_bias, weight, seed)
        ctx.backend, ctx.op = backend, op
        ctx.transposed = weight is not None and not weight.is_contiguous()
        value = backend.forward(op, x, table, up, seed)
        # Detached, so as to be no view: changing one in place is refused, or loses FSDP's hook.
        return value if weight is None else torch.nn.functional.linear(value, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, table, up, x_bias, up_bias, weight, seed = ctx.saved_tensors
        dx, dtable, dup, dx_bias, dup_bias, dweight, dbias = ctx.needs_input_grad[:7]
        if torch.is_grad_enabled():  # a higher derivative depends on the biases too
            x = Projected(x, x_bias).reattached()
            up = None if up is None else Projected(up, up_bias).reattached()
        wanted = Wanted(dx or dx_bias, dtable, dup or dup_bias, dweight, dx_bias, dup_bias)

        if weight is not None:
            grad = _rows(grad)
        # The cast matters where backward runs under an autocast that forward did not.
        upstream = grad if weight is None else grad.mm(weight).to(x.dtype).view(x.shape)
        found = gradients(ctx.backend, ctx.op, x, table, up, seed, upstream, wanted)
        del upstream
        return (
            found.dx if dx else None,
            found.dtable,
            found.dup if dup else None,
            None if found.dx_sums is None else found.dx_sums.to(x_bias.dtype),
            None if found.dup_sums is None else found.dup_sums.to(up_bias.dtype),
            None if found.value is None else _weight_gradient(grad, found.value, ctx.transposed),
            grad.sum(0) if dbias else None,
            None,
            None,
            None,
        )
