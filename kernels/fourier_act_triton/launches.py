"""The host's side of a call: the workspace, and its launches. Nothing waits for the device."""

import torch
from torch import Tensor

from fourier_act_triton.call import Call
from fourier_act_triton.elementwise import elementwise_kernel
from fourier_act_triton.maxout import maxout_kernel
from fourier_act_triton.plan import (
    DX_PASS,
    FUNCTOR_PASS,
    MEASURE_PASS,
    Layout,
    divide_up,
    plan_launch,
    plan_maxout,
    plan_pass,
    plan_total,
)
from fourier_act_triton.rows import TALLIES, rows_kernel
from fourier_act_triton.sums import total_kernel


def _workspace(total: Tensor | None, chunks: int, wide: bool = False) -> Tensor | None:
    """Where the chunks leave their sums. A single chunk needs no second launch."""
    if total is None or (chunks == 1 and not wide):
        return total
    return total.new_empty((chunks, total.numel()), dtype=torch.float64 if wide else None)


def activate(
    stream: int,
    call: Call,
    layout: Layout,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    grad: Tensor | None,
    dx: Tensor | None,
    dtable: Tensor | None,
    dup: Tensor | None,
    value: Tensor | None,
    dx_sums: Tensor | None,
    dup_sums: Tensor | None,
) -> None:
    """Fills each result that is given. The forward pass has no `grad`, and only `value`."""
    itemsize, queue = x.element_size(), (x.get_device(), stream)
    per_channel = table is not None and table.dim() == 2 and layout[1] > 1
    column_sums = (dx_sums is not None) + (dup_sums is not None)
    plan, programs, chunks, counts = plan_launch(
        call.functor, layout, itemsize, call.statistics, call.drops, per_channel,
        dtable is not None, column_sums, call.packed, call.clamps,
    )  # fmt: skip
    table_chunks = chunks if per_channel else programs
    # A row may have any number of tiles, which is too long a run for float32.
    table_partial = _workspace(dtable, table_chunks, wide=call.statistics > 0)
    dx_partial, dup_partial = _workspace(dx_sums, chunks), _workspace(dup_sums, chunks)
    tensors = x, table, up, seed, grad, dx, dup, value, table_partial
    numbers = (
        call.wide if itemsize == 8 else call.narrow,
        call.threshold,
        call.first_counter,
        *counts,
    )
    if not call.statistics:
        elementwise_kernel.launch(
            queue, programs, plan, (*tensors, dx_partial, dup_partial), numbers
        )
    elif programs == chunks:
        rows_kernel.launch(queue, programs, plan, (*tensors, None), numbers)
    else:
        tallies = x.new_empty((programs, TALLIES.value), dtype=torch.float64)
        for row_pass in (MEASURE_PASS, FUNCTOR_PASS, DX_PASS)[: 2 if dx is None else 3]:
            rows_kernel.launch(
                queue, programs, plan_pass(plan, row_pass), (*tensors, tallies), numbers
            )

    table_count = 0 if dtable is None or table_partial is dtable else dtable.numel()
    channels = layout[1] if column_sums and chunks > 1 else 0
    if table_count or channels:
        plan = plan_total(per_channel)
        programs = max(divide_up(table_count, plan.inner), divide_up(channels, plan.channels))
        table_partial = table_partial if table_count else None
        column_partials = (dx_partial, dup_partial) if channels else (None, None)
        total_kernel.launch(
            queue, programs, plan, (table_partial, *column_partials, dtable, dx_sums, dup_sums),
            (table_chunks, table_count, chunks, channels),
        )  # fmt: skip


def maxout(stream: int, layout: Layout, x: Tensor, grad: Tensor | None, result: Tensor) -> None:
    """Fills `result` with dx where there is a `grad`, and otherwise with the output."""
    plan, programs, _, counts = plan_maxout(*layout[:3], x.element_size())
    maxout_kernel.launch((x.get_device(), stream), programs, plan, (x, grad, result), counts)
