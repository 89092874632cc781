"""The row-statistics skeleton.

It passes over each row for its statistics, again for the functor, and a third time for dx. A row
that fits one tile stays in registers throughout, and a longer one is read again.
"""

import triton.language as tl

from fourier_act_triton.call import unpack
from fourier_act_triton.runtime import device_function, kernel, loop_bound
from fourier_act_triton.tiles import apply, in_elements, locate, read, read_parameters, write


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


@kernel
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
    dx_sums: tl.tensor,
    dup_sums: tl.tensor,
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
    channel_tiles: tl.int64,
    inner_tiles: tl.int64,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The arguments are those of `elementwise_kernel`, with one channel and no column sums."""
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty.is_fp64() else tl.float32
    program = tl.program_id(0).to(tl.int64)
    inner = in_elements(inner, PLAN)
    shape, channel = (outer, tl.full((), 1, tl.int64), inner), tl.full((1,), 0, tl.int64)
    keep_scale, centering, constants = unpack(numbers, dtype)
    key = program if seed is None else tl.load(seed)
    settings = read_parameters(table, PLAN), constants, (key, first_counter), threshold, keep_scale
    operands = up, up_stride, grad, grad_stride
    start, zeros = tl.full((), 0, tl.int64), tl.full((PLAN.rows, 1, 1), 0.0, tl.float64)
    inf = tl.full((PLAN.rows, 1, 1), float("inf"), dtype)

    for step in range(loop_bound(steps) if PLAN.stepping else 1):
        row_tile = program * steps + step
        found = zeros, inf, -inf
        for tile in range(1 if PLAN.whole else loop_bound(inner_tiles)):
            place = locate(row_tile, channel, start + tile, shape, PLAN)
            found = _measure(found, read(x, x_stride, place, PLAN), place[3], PLAN)
        statistics = _statistics(found, inner, centering, PLAN)

        moments = zeros, zeros, zeros, zeros
        for tile in range(1 if PLAN.whole else loop_bound(inner_tiles)):
            place = locate(row_tile, channel, start + tile, shape, PLAN)
            raw = read(x, x_stride, place, PLAN)
            if table_sums is None:
                sums: tl.tuple = ()
            else:
                tl.debug_barrier()  # the last tile's sums become visible to every thread
                slots, exist = table_sums + program * PLAN.width, tl.full((), 1, tl.int1)
                sums = place[3], slots, exist, start + step + tile > 0
            mapped = _mapped(raw, statistics, PLAN)
            by_mapped = apply(
                mapped, place, operands, settings, value, dup, sums, VALUE, BACKWARD, PLAN
            )[0]
            if dx is not None:
                moments = _collect(moments, raw, by_mapped, place[3], statistics, PLAN)
                if PLAN.whole:
                    write(dx, _unmapped(raw, by_mapped, moments, statistics, PLAN), place)

        if dx is not None and not PLAN.whole:
            for tile in range(loop_bound(inner_tiles)):
                place = locate(row_tile, channel, start + tile, shape, PLAN)
                raw = read(x, x_stride, place, PLAN)
                mapped = _mapped(raw, statistics, PLAN)
                by_mapped = apply(
                    mapped, place, operands, settings, None, None, (), VALUE, BACKWARD, PLAN
                )[0]
                write(dx, _unmapped(raw, by_mapped, moments, statistics, PLAN), place)
