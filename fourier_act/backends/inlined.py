"""A definition's kernels in standard operators, which Inductor fuses with their neighbours."""

import torch
from torch import Tensor

from fourier_act.backends import packed
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.formulas import derived, needs_seed
from fourier_act.contract.formulas.plain import column_sums, columns_of
from fourier_act.contract.op import COMPUTE_DTYPE, Gradients, Op, Wanted, halves


def takes(op: Op) -> bool:
    return op.functor in FUNCTORS and not (op.rows or op.clamp or needs_seed(op))


class Inlined:
    name = "inlined"

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        if op.packed:
            x, up = halves(op.packed, x)
        wide = x.to(COMPUTE_DTYPE[x.dtype])
        value = derived.value(op, wide, columns_of(op, wide, table))
        return (value if up is None else value * up).to(x.dtype, copy=True)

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
        if op.packed:
            return packed.joined_backward(self, op, x, table, seed, grad, wanted)
        if derived.is_arithmetic(op):
            # Inductor would keep a mask of bytes, which on a CPU costs 30 times the formula. With x
            # made to depend on the gradient, it keeps x, and later drops this choice.
            x = torch.where(x.new_ones((), dtype=torch.bool), x, grad)
        dtype, x = x.dtype, x.to(COMPUTE_DTYPE[x.dtype])
        grad, columns = grad.to(x.dtype), columns_of(op, x, table)
        value = derived.value(op, x, columns)
        slope, *terms = derived.derivatives(op, x, columns)
        inner = grad if up is None else grad * up
        dx, dup = inner * slope, grad * value
        dtable = None
        if wanted.dtable and table is not None:
            sums = [(inner * term).sum_to_size(columns[0].shape) for term in terms]
            dtable = torch.stack(sums, -1).view(table.shape)
        return Gradients(
            dx.to(dtype) if wanted.dx else None,
            dtable,
            dup.to(dtype) if wanted.dup else None,
            (value if up is None else value * up).to(dtype) if wanted.value else None,
            column_sums(dx) if wanted.dx_sums else None,
            column_sums(dup) if wanted.dup_sums else None,
        )


INLINED = Inlined()
