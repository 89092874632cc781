"""What the CPU, Triton and CUDA backends share: allocation and the layout plan."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fourier_act.backends import packed
from fourier_act.backends.interface import Backend
from fourier_act.backends.layout import Layout, plan
from fourier_act.contract.checks import check_memory
from fourier_act.contract.formulas.plain import column_sums
from fourier_act.contract.op import (
    GATE_FIRST,
    INTERLEAVED,
    MAXOUT,
    Gradients,
    Op,
    Wanted,
    halves,
    joined,
)
from fourier_act.contract.results import (
    empty_gradients,
    empty_like,
    empty_output,
    empty_sums,
    laid_out,
)


@dataclass(frozen=True, slots=True)
class KernelBackend:
    name: str
    # (op, layout, x, table, up, seed, output)
    forward_kernel: Callable[..., None]
    # (op, layout, x, table, up, seed, grad, *Gradients)
    backward_kernel: Callable[..., None]
    # Whether the kernels take row statistics along an axis that is not the innermost.
    strided_rows: bool = False
    # Whether they take interleaved halves as they lie.
    interleaves: bool = False

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        check_memory(x, table, up, seed)
        if op.packed:
            return self._packed_forward(op, x, table, seed)
        output = empty_output(op, x)
        if not x.numel():
            return output
        table = None if table is None else table.contiguous()
        planned = plan(op, (x, up, None), _channel_axis(op, table), self.strided_rows)
        if planned is None:
            return output.copy_(self.forward(op, x.contiguous(), table, up, seed))
        layout, (x, up, _) = planned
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
        check_memory(grad, x, table, up, seed)
        if op.packed:
            return self._packed_backward(op, x, table, seed, grad, wanted)
        table, axis = None if table is None else table.contiguous(), _channel_axis(op, table)
        if wanted.dx_sums or wanted.dup_sums:
            innermost = x.stride(-1) == 1 or x.is_contiguous()
            if op.rows or axis not in (None, -1, x.dim() - 1) or not innermost:
                found = self.backward(op, x, table, up, seed, grad, Wanted(*wanted[:4]))
                return _with_column_sums(found, wanted)
            axis = -1
        found = empty_gradients(op, x, table, wanted)
        if not x.numel():
            return Gradients(*[None if tensor is None else tensor.zero_() for tensor in found])
        planned = plan(op, (x, up, grad), axis, self.strided_rows)
        if planned is None:
            found = self.backward(op, x.contiguous(), table, up, seed, grad, wanted)
            return laid_out(op, x, table, found)
        layout, (x, up, grad_rows) = planned
        self.backward_kernel(op, layout, x, table, up, seed, grad_rows, *found)
        return found

    def _walks_packed(self, op: Op, x: Tensor, table: Tensor | None, seed: Tensor | None) -> bool:
        """Whether a kernel can take the halves where they lie, and write their gradients so."""
        if seed is not None or op.rows or (op.packed == INTERLEAVED and not self.interleaves):
            return False
        return _channel_axis(op, table) in (None, -1, x.dim() - 1) and x.numel() > 0

    def _packed_forward(
        self, op: Op, x: Tensor, table: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        if op.packed != INTERLEAVED or not self._walks_packed(op, x, table, seed):
            gate, up = halves(op.packed, x)
            return self.forward(op._replace(packed=0), gate, table, up, seed).contiguous()
        x, table = x.contiguous(), None if table is None else table.contiguous()
        (gate, up), output = halves(op.packed, x), empty_output(op, x)
        layout = _packed_layout(x, _channel_axis(op, table) is not None)
        self.forward_kernel(op, layout, gate, table, up, None, output)
        return output

    def _packed_backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients:
        """The kernel writes both halves of dx where they belong."""
        if not self._walks_packed(op, x, table, seed):
            return packed.joined_backward(self, op, x, table, seed, grad, wanted)
        x, table = x.contiguous(), None if table is None else table.contiguous()
        dx, dtable, _, _, sums, _ = empty_gradients(op, x, table, wanted._replace(value=False))
        gate, up = halves(op.packed, x)
        dgate, dup = (None, None) if dx is None else halves(op.packed, dx)
        side_by_side = GATE_FIRST if op.packed == INTERLEAVED else op.packed
        both_sums = (None, None) if sums is None else halves(side_by_side, sums)
        layout = _packed_layout(x, _channel_axis(op, table) is not None or wanted.dx_sums)
        results = dgate, dtable, dup, None, *both_sums
        self.backward_kernel(op, layout, gate, table, up, None, grad.contiguous(), *results)
        if sums is not None and op.packed == INTERLEAVED:
            sums = joined(INTERLEAVED, *halves(side_by_side, sums))
        value = self.forward(op, x, table, None, None) if wanted.value else None
        return Gradients(dx, dtable, None, value, sums)

    def planned_for(self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None) -> Backend:
        """This backend, made quicker for operands of just these shapes and strides."""
        if (
            not x.numel()
            or op.packed
            or op.functor == MAXOUT
            or not (table is None or table.is_contiguous())
        ):
            return self
        planned = plan(op, (x, up, None), _channel_axis(op, table), self.strided_rows)
        if planned is None or planned[1][0] is not x or planned[1][1] is not up:
            return self
        return _Planned(self, op, x, table, up, planned[0])


class _Planned:
    """Backward keeps the plan if it meets the same strides, with a gradient laid out as x is."""

    def __init__(
        self,
        backend: KernelBackend,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        layout: Layout,
    ) -> None:
        self.backend, self.name, self.layout = backend, backend.name, layout
        self.empty = torch.empty_like if x.is_contiguous() else empty_like
        self.strides, self.up_strides = x.stride(), None if up is None else up.stride()
        self.backward_layout = (*layout[:5], layout[3])
        # For a pass that sums its gradients over all axes but the last.
        self.summing_layout = None
        if x.dim() == 2 and x.is_contiguous() and not op.rows and op.axis == -1:
            rows, width = x.shape
            if up is None or up.is_contiguous():
                self.summing_layout = rows, width, 1, width, width, width

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        check_memory(x, table, up, seed)
        output = self.empty(x)
        self.backend.forward_kernel(op, self.layout, x, table, up, seed, output)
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
        dx, dtable, dup, value, dx_sums, dup_sums = wanted
        layout = self.summing_layout if dx_sums or dup_sums else self.backward_layout
        if (
            layout is None
            or not x.stride() == grad.stride() == self.strides
            or not (up is None or up.stride() == self.up_strides)
            or not (table is None or table.is_contiguous())
        ):
            return self.backend.backward(op, x, table, up, seed, grad, wanted)
        check_memory(grad, x, table, up, seed)
        empty = self.empty
        found = (
            empty(x) if dx else None,
            torch.empty_like(table) if dtable and table is not None else None,
            empty(x) if dup else None,
            empty(x) if value else None,
            empty_sums(x) if dx_sums else None,
            empty_sums(x) if dup_sums else None,
        )
        self.backend.backward_kernel(op, layout, x, table, up, seed, grad, *found)
        return tuple.__new__(Gradients, found)  # in half of its constructor's time


def _channel_axis(op: Op, table: Tensor | None) -> int | None:
    return op.axis if table is not None and table.dim() == 2 else None


def _packed_layout(x: Tensor, by_channel: bool) -> Layout:
    width = x.shape[-1] // 2
    channels = width if by_channel else 1
    return x.numel() // (2 * width), channels, width // channels, 2 * width, 2 * width, width


def _with_column_sums(found: Gradients, wanted: Wanted) -> Gradients:
    """Kernels sum over channels, so they cannot where the channels are not the last axis."""
    return found._replace(
        dx_sums=column_sums(found.dx) if wanted.dx_sums and found.dx is not None else None,
        dup_sums=column_sums(found.dup) if wanted.dup_sums and found.dup is not None else None,
    )
