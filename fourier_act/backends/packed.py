"""The backward pass of a packed gate, for a call whose halves are computed apart."""

from torch import Tensor

from fourier_act.backends.interface import Backend
from fourier_act.contract.op import Gradients, Op, Wanted, halves, joined


def joined_backward(
    backend: Backend,
    op: Op,
    x: Tensor,
    table: Tensor | None,
    seed: Tensor | None,
    grad: Tensor,
    wanted: Wanted,
) -> Gradients:
    def join(gate: Tensor | None, up: Tensor | None) -> Tensor | None:
        return None if gate is None or up is None else joined(op.packed, gate, up)

    gate, up = halves(op.packed, x)
    wanted = wanted._replace(dup=wanted.dx, dup_sums=wanted.dx_sums)
    found = backend.backward(op._replace(packed=0), gate, table, up, seed, grad, wanted)
    value = None if found.value is None else found.value.contiguous()
    sums = join(found.dx_sums, found.dup_sums)
    return Gradients(join(found.dx, found.dup), found.dtable, None, value, sums)
