"""The row-statistics skeleton.

It passes over each row for its statistics, again for the functor, and a third time for dx. A row
that fits one tile stays in registers throughout, and a longer one is read again. A few long rows
are cut into parts, a program to each. Each pass is then a launch, which leaves tallies for the
next.
"""

import triton.language as tl

from fourier_act_triton import plan
from fourier_act_triton.call import unpack
from fourier_act_triton.runtime import Kernel, device_function, loop_bound
from fourier_act_triton.tiles import (
    apply,
    in_elements,
    locate,
    read,
    read_operands,
    read_parameters,
    split,
    write,
)

MEASURE_PASS, FUNCTOR_PASS, DX_PASS, EVERY_PASS, MAX_PARTS = map(
    tl.constexpr,
    (plan.MEASURE_PASS, plan.FUNCTOR_PASS, plan.DX_PASS, plan.EVERY_PASS, plan.MAX_PARTS),
)
# What a part leaves for later launches: the three of `_measure`, then the four of `_collect`.
TALLIES = tl.constexpr(7)


@device_function
def _row_sum(terms: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, terms, 0.0), 2, keep_dims=True).to(tl.float64)


@device_function
def _measure(found: tl.tuple, x: tl.tensor, mask: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Takes a tile into each row's (sum, minimum, maximum)."""
    total, low, high = found
    if PLAN.centered:
        # In float64, so that a constant row is exactly its mean.
        total += _row_sum(x.to(tl.float64), mask)
    else:
        # Triton's extremes pass over NaN. As both infinities, it makes its whole row NaN.
        inf = tl.full((), float("inf"), x.dtype)
        lows = tl.where(mask, tl.where(x == x, x, -inf), inf)
        highs = tl.where(mask, tl.where(x == x, x, inf), -inf)
        low = tl.minimum(low, tl.min(lows, 2, keep_dims=True))
        high = tl.maximum(high, tl.max(highs, 2, keep_dims=True))
    return total, low, high


@device_function
def _statistics(
    found: tl.tuple, inner: tl.tensor, centering: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    """(shift, the weight of an element in it), or (minimum, maximum, 1 / span or 0 if flat)."""
    total, low, high = found
    if PLAN.centered:
        count = inner.to(tl.float64)
        statistics: tl.tuple = (total / count * centering).to(low.dtype), centering / count
    else:
        span = high.to(tl.float64) - low.to(tl.float64)
        statistics = low, high, tl.where(span < 2.0**-63, 0.0, 1.0 / span).to(low.dtype)
    return statistics


@device_function
def _mapped(x: tl.tensor, statistics: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.centered:
        mapped = x - statistics[0]
    else:
        low, high, inverse = statistics
        # In this form the middle of the row is exactly 0, where a formula may have a kink.
        mapped = ((x - low) - (high - x)) * inverse * 3.0
    return mapped


@device_function
def _collect(
    moments: tl.tuple,
    x: tl.tensor,
    by_mapped: tl.tensor,
    mask: tl.tensor,
    statistics: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """Takes a tile into the gradients of each row's statistics, and its counts of tied extremes."""
    first, second, lows, highs = moments
    if PLAN.centered:
        first += _row_sum(by_mapped, mask)
    else:
        low, high, inverse = statistics
        first += _row_sum(by_mapped * ((high - x) * inverse), mask)
        second += _row_sum(by_mapped * ((x - low) * inverse), mask)
        lows += _row_sum((x == low).to(tl.float32), mask)
        highs += _row_sum((x == high).to(tl.float32), mask)
    return first, second, lows, highs


@device_function
def _unmapped(
    x: tl.tensor, by_mapped: tl.tensor, moments: tl.tuple, statistics: tl.tuple, PLAN: tl.constexpr
) -> tl.tensor:
    """The gradient of x, from that of the mapped x."""
    first, second, lows, highs = moments
    if PLAN.centered:
        by_x = by_mapped - (first * statistics[1]).to(x.dtype)
    else:
        low, high, inverse = statistics
        by_x = by_mapped - tl.where(x == low, (first / lows).to(x.dtype), 0.0)
        by_x -= tl.where(x == high, (second / highs).to(x.dtype), 0.0)
        by_x = tl.where(high - low < 2.0**-63, 0.0, by_x * (6.0 * inverse))
    return by_x


@device_function
def _leave(tallies: tl.tensor, found: tl.tuple) -> None:
    for j in tl.static_range(len(found)):
        tl.store(tallies + j, tl.sum(found[j]).to(tl.float64))  # of its one element


@device_function
def _of_parts(tallies: tl.tensor, parts: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """One tally of each of a row's parts, along the last axis."""
    part = tl.arange(0, MAX_PARTS)[None, None, :]
    return tl.load(tallies + part * TALLIES, part < parts, otherwise)


@device_function
def _sum_of_parts(tallies: tl.tensor, parts: tl.tensor) -> tl.tensor:
    return tl.sum(_of_parts(tallies, parts, 0.0), 2, keep_dims=True)


@device_function
def _measured_parts(tallies: tl.tensor, parts: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    low = tl.min(_of_parts(tallies + 1, parts, float("inf")), 2, keep_dims=True)
    high = tl.max(_of_parts(tallies + 2, parts, -float("inf")), 2, keep_dims=True)
    return _sum_of_parts(tallies, parts), low.to(dtype), high.to(dtype)


@Kernel
def rows_kernel(
    x: tl.tensor,
    table: tl.tensor,
    up: tl.tensor,
    seed: tl.tensor,
    grad: tl.tensor,
    dx: tl.tensor,
    dup: tl.tensor,
    value: tl.tensor,
    table_sums: tl.tensor,
    tallies: tl.tensor,
    numbers: tl.tuple,
    threshold: tl.int64,
    first_counter: tl.int64,
    outer: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    x_stride: tl.int64,
    up_stride: tl.int64,
    grad_stride: tl.int64,
    steps: tl.int64,
    parts: tl.int64,
    inner_tiles: tl.int64,
    PLAN: tl.constexpr,
) -> None:
    """The arguments are those of `elementwise_kernel`, with one channel and no column sums.

    With rows in parts, `steps` counts a part's tiles and not a program's rows.
    """
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty.is_fp64() else tl.float32
    PASS: tl.constexpr = PLAN.row_pass
    ALL: tl.constexpr = PASS == EVERY_PASS
    program = tl.program_id(0).to(tl.int64)
    inner = in_elements(inner, PLAN)
    shape, channel = (outer, tl.full((), 1, tl.int64), inner), tl.full((1,), 0, tl.int64)
    keep_scale, centering, constants = unpack(numbers, dtype)
    key = program if seed is None else tl.load(seed)
    settings = read_parameters(table, PLAN), constants, (key, first_counter), threshold, keep_scale
    tensors, strides = (x, up, grad), (x_stride, up_stride, grad_stride)
    zeros = tl.full((PLAN.rows, 1, 1), 0.0, tl.float64)
    inf = tl.full((PLAN.rows, 1, 1), float("inf"), dtype)

    if ALL:
        first_row_tile, start, tiles = program * steps, tl.full((), 0, tl.int64), inner_tiles
    else:
        first_row_tile, part = split(program, parts)
        start, tiles = part * steps, tl.minimum(steps, inner_tiles - part * steps)
        own_tallies, row_tallies = tallies + program * TALLIES, tallies + (program - part) * TALLIES

    for step in range(loop_bound(steps) if PLAN.stepping and ALL else 1):
        row_tile = first_row_tile + step
        if ALL or PASS == MEASURE_PASS:
            found = zeros, inf, -inf
            for tile in range(1 if PLAN.whole else loop_bound(tiles)):
                place = locate(row_tile, channel, start + tile, shape, PLAN)
                found = _measure(found, read(x, x_stride, place, PLAN), place[3], PLAN)
            if PASS == MEASURE_PASS:
                _leave(own_tallies, found)
        else:
            found = _measured_parts(row_tallies, parts, dtype)
        statistics = _statistics(found, inner, centering, PLAN)

        if ALL or PASS == FUNCTOR_PASS:
            moments: tl.tuple = zeros, zeros, zeros, zeros
            for tile in range(1 if PLAN.whole else loop_bound(tiles)):
                place = locate(row_tile, channel, start + tile, shape, PLAN)
                raw, gate, upstream = read_operands(tensors, strides, place, PLAN)
                if table_sums is None:
                    sums: tl.tuple = ()
                else:
                    tl.debug_barrier()  # the last tile's sums become visible to every thread
                    slots, exist = table_sums + program * PLAN.width, tl.full((), 1, tl.int1)
                    sums = place[3], slots, exist, tl.full((), 0, tl.int64) + step + tile > 0
                operands = _mapped(raw, statistics, PLAN), gate, upstream
                by_mapped = apply(tensors, operands, place, settings, value, dup, sums, PLAN)[0]
                if dx is not None:
                    moments = _collect(moments, raw, by_mapped, place[3], statistics, PLAN)
                    if PLAN.whole:
                        write(dx, _unmapped(raw, by_mapped, moments, statistics, PLAN), place)
            if PASS == FUNCTOR_PASS and dx is not None:
                _leave(own_tallies + 3, moments)
        elif PASS == DX_PASS:
            moments = ()
            for j in tl.static_range(3, TALLIES):
                moments += (_sum_of_parts(row_tallies + j, parts),)

        if dx is not None and not PLAN.whole and (ALL or PASS == DX_PASS):
            for tile in range(loop_bound(tiles)):
                place = locate(row_tile, channel, start + tile, shape, PLAN)
                raw, gate, upstream = read_operands(tensors, strides, place, PLAN)
                operands = _mapped(raw, statistics, PLAN), gate, upstream
                by_mapped = apply(tensors, operands, place, settings, None, None, (), PLAN)[0]
                write(dx, _unmapped(raw, by_mapped, moments, statistics, PLAN), place)
