"""The host's side of a call: the workspace, and one launch or two. Nothing waits for the device."""

import torch
from torch import Tensor

from fourier_act_triton import runtime
from fourier_act_triton.call import Call
from fourier_act_triton.elementwise import elementwise_kernel
from fourier_act_triton.maxout import maxout_kernel
from fourier_act_triton.plan import (
    TILE_GROWTH,
    WARPS,
    Layout,
    divide_up,
    plan_launch,
    plan_maxout,
)
from fourier_act_triton.rows import rows_kernel
from fourier_act_triton.sums import total_kernel

TOTAL_TILE = 2048


def _workspace(total: Tensor | None, chunks: int, wide: bool = False) -> Tensor | None:
    """Where the chunks leave their sums. A single chunk needs no second launch."""
    if total is None or (chunks == 1 and not wide):
        return total
    return total.new_empty((chunks, total.numel()), dtype=torch.float64 if wide else None)


def activate(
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
    functor, itemsize, device = call.functor, x.element_size(), x.get_device()
    per_channel = table is not None and table.dim() == 2 and layout[1] > 1
    column_sums = (dx_sums is not None) + (dup_sums is not None)
    plan, programs, chunks, counts = plan_launch(
        functor, layout, itemsize, call.statistics, call.drops, per_channel, dtable is not None,
        column_sums, call.packed,
    )  # fmt: skip
    table_chunks = chunks if per_channel else programs
    # A row may have any number of tiles, which is too long a run for float32.
    table_partial = _workspace(dtable, table_chunks, wide=call.statistics > 0)
    dx_partial, dup_partial = _workspace(dx_sums, chunks), _workspace(dup_sums, chunks)
    runtime.launch(
        rows_kernel if call.statistics else elementwise_kernel, programs, plan.warps, device,
        x, table, up, seed, grad, dx, dup, value, table_partial, dx_partial, dup_partial,
        call.wide if itemsize == 8 else call.narrow, call.threshold, call.first_counter, *counts,
        functor.value, functor.backward, plan,
    )  # fmt: skip

    table_count = 0 if dtable is None or table_partial is dtable else dtable.numel()
    channels = layout[1] if column_sums and chunks > 1 else 0
    if table_count or channels:
        # A shared table has few columns and many chunks, so each column gets a program.
        columns = 8 * TILE_GROWTH
        table_columns = columns if per_channel else TILE_GROWTH
        programs = max(divide_up(table_count, table_columns), divide_up(channels, columns))
        runtime.launch(
            total_kernel, programs, WARPS, device,
            table_partial if table_count else None,
            dx_partial if channels else None,
            dup_partial if channels else None,
            dtable, dx_sums, dup_sums, table_chunks, table_count, chunks, channels,
            table_columns, columns, TOTAL_TILE,
        )  # fmt: skip


def maxout(layout: Layout, x: Tensor, grad: Tensor | None, result: Tensor) -> None:
    """Fills `result` with dx where there is a `grad`, and otherwise with the output."""
    plan, programs, _, counts = plan_maxout(*layout[:3], x.element_size())
    runtime.launch(maxout_kernel, programs, WARPS, x.get_device(), x, grad, result, *counts, plan)
