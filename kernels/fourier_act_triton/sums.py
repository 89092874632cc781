"""Parameter gradients and column sums: the same bits on every run, with no atomics.

A program keeps a running sum for each parameter and each element of its tile, in registers, and
reduces them once at its end. Where those would not fit, it reduces each term at once, and adds it
to slots of the workspace that no other program touches. `total_kernel` adds the chunks in float64.
"""

import triton.language as tl

from fourier_act_triton.runtime import Kernel, device_function, loop_bound
from fourier_act_triton.tiles import indices


@device_function
def by_channel(terms: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(terms, 2), 0)


@device_function
def by_table_row(terms: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return by_channel(terms) if PLAN.per_channel else tl.sum(terms)


@device_function
def add(sums: tl.tuple, j: tl.tensor, term: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """`sums` is (mask, running sums), or in memory (mask, slots, which exist, which hold a sum)."""
    if PLAN.sums_in_memory:
        mask, slots, exist, hold_sums = sums
        before = tl.load(slots + j, hold_sums, 0.0)
        tl.store(slots + j, before + by_table_row(tl.where(mask, term, 0.0), PLAN), exist)
    else:
        mask, running = sums
        updated = tl.where(mask, running[j] + term, running[j])
        sums = mask, running[:j] + (updated,) + running[j + 1 :]  # noqa: RUF005
    return sums


@device_function
def resumed(sums: tl.tuple) -> tl.tuple:
    """Sums in memory, ready to take a second term for each parameter from the same tile."""
    mask, slots, exist, _ = sums
    tl.debug_barrier()
    return mask, slots, exist, exist


@device_function
def _total(
    partial: tl.tensor,
    total: tl.tensor,
    chunks: tl.tensor,
    count: tl.tensor,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64)
    if first * COLUMNS < count:
        column = indices(first, COLUMNS)
        running = tl.full((CHUNKS, COLUMNS), 0.0, tl.float64)
        for start in range(0, loop_bound(chunks), CHUNKS):
            chunk = tl.arange(0, CHUNKS).to(tl.int64)[:, None] + start
            mask = (chunk < chunks) & (column < count)[None, :]
            running += tl.load(partial + (chunk * count + column[None, :]), mask, 0.0)
        tl.store(total + column, tl.sum(running, 0).to(total.dtype.element_ty), column < count)


@Kernel
def total_kernel(
    table_partial: tl.tensor,
    dx_partial: tl.tensor,
    dup_partial: tl.tensor,
    dtable: tl.tensor,
    dx_sums: tl.tensor,
    dup_sums: tl.tensor,
    table_chunks: tl.int64,
    table_count: tl.int64,
    chunks: tl.int64,
    channels: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    """Adds up each (chunks, count) part of the workspace that is given."""
    if table_partial is not None:
        _total(
            table_partial, dtable, table_chunks, table_count, PLAN.rows // PLAN.inner, PLAN.inner
        )
    if dx_partial is not None:
        _total(dx_partial, dx_sums, chunks, channels, PLAN.rows // PLAN.channels, PLAN.channels)
    if dup_partial is not None:
        _total(dup_partial, dup_sums, chunks, channels, PLAN.rows // PLAN.channels, PLAN.channels)
