"""What the CPU, Triton and CUDA backends share: allocation and the layout plan."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fourier_act.backends.layout import plan
from fourier_act.contract.formulas.plain import column_sums
from fourier_act.contract.op import Gradients, Op, Wanted, empty_gradients, empty_output


@dataclass(frozen=True, slots=True)
class Fused:
    name: str
    # (op, layout, x, table, up, seed, output)
    forward_kernel: Callable[..., None]
    # (op, layout, x, table, up, seed, grad, *Gradients)
    backward_kernel: Callable[..., None]

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        output = empty_output(op, x)
        if not x.numel():
            return output
        axis = None
        if table is not None:
            table, axis = table.contiguous(), op.axis if table.dim() == 2 else None
        layout, (x, up, _) = plan(op, (x, up, None), axis)
        self.forward_kernel(op, layout, x, table, up, seed, output)
        return output

    def backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients:
        axis = None
        if table is not None:
            table, axis = table.contiguous(), op.axis if table.dim() == 2 else None
        if wanted.dx_sums or wanted.dup_sums:
            if op.rows or axis not in (None, -1, x.dim() - 1):
                found = self.backward(op, x, table, up, seed, grad, Wanted(*wanted[:4]))
                return _with_column_sums(found, wanted)
            axis = -1
        found = empty_gradients(x, table, wanted)
        if not x.numel():
            return Gradients(*[None if tensor is None else tensor.zero_() for tensor in found])
        layout, operands = plan(op, (x, up, grad), axis)
        self.backward_kernel(op, layout, operands[0], table, operands[1], seed, operands[2], *found)
        return found


def _with_column_sums(found: Gradients, wanted: Wanted) -> Gradients:
    """Kernels sum over channels, so they cannot where the channels are not the last axis."""
    return found._replace(
        dx_sums=column_sums(found.dx) if wanted.dx_sums and found.dx is not None else None,
        dup_sums=column_sums(found.dup) if wanted.dup_sums and found.dup is not None else None,
    )
