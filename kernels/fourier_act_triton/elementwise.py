"""The elementwise skeleton. The forward pass is the backward pass with only `value` wanted."""

import triton.language as tl

from fourier_act_triton.call import unpack
from fourier_act_triton.runtime import Kernel, loop_bound
from fourier_act_triton.sums import by_channel, by_table_row
from fourier_act_triton.tiles import (
    apply,
    in_elements,
    indices,
    locate,
    locate_pairs,
    read,
    read_operands,
    read_pairs,
    read_parameters,
    split,
    write,
    write_pairs,
)


@Kernel
def elementwise_kernel(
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
    PLAN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.float64 if x.dtype.element_ty.is_fp64() else tl.float32
    program = tl.program_id(0).to(tl.int64)
    chunk, channel_tile = program, tl.full((), 0, tl.int64)
    if PLAN.columns or PLAN.per_channel:
        chunk, channel_tile = split(program, channel_tiles)
    channel = indices(channel_tile, PLAN.channels)
    if PLAN.columns:
        channels = in_elements(channels, PLAN)
    else:
        inner = in_elements(inner, PLAN)
    shape, tensors = (outer, channels, inner), (x, up, grad)

    if PLAN.per_channel:
        table += (tl.minimum(channel, channels - 1) * PLAN.width)[None, :, None]
    keep_scale, _, constants = unpack(numbers, dtype)
    key = program if seed is None else tl.load(seed)
    settings = read_parameters(table, PLAN), constants, (key, first_counter), threshold, keep_scale

    zeros = tl.full((PLAN.rows, PLAN.channels, PLAN.inner), 0.0, dtype)
    dx_running, dup_running, running = zeros, zeros, ()
    if table_sums is not None:
        if PLAN.per_channel:
            slots, exist = (
                table_sums + (chunk * channels + channel) * PLAN.width,
                channel < channels,
            )
        else:
            slots, exist = table_sums + program * PLAN.width, tl.full((), 1, tl.int1)
        if not PLAN.sums_in_memory:
            WIDTH: tl.constexpr = PLAN.width
            running = (zeros,) * WIDTH

    first = chunk * steps if PLAN.stepping else chunk
    for step in tl.range(0, loop_bound(steps) if PLAN.stepping else 1, num_stages=PLAN.stages):
        tile = first + step
        if PLAN.flat:
            row_tile, inner_tile = channel_tile, tile
        elif PLAN.whole:
            row_tile, inner_tile = tile, tl.full((), 0, tl.int64)
        else:
            row_tile, inner_tile = split(tile, inner_tiles)
        place = locate(row_tile, channel, inner_tile, shape, PLAN)
        mask = place[3]
        if table_sums is None:
            sums: tl.tuple = ()
        elif PLAN.sums_in_memory:
            tl.debug_barrier()  # the last step's sums become visible to every thread
            # Not `&`, whose result Triton 3.9's interpreter refuses as a mask.
            sums = mask, slots, exist, tl.where(tile > first, exist, False)
        else:
            sums = mask, running

        if PLAN.interleaved:
            pairs = locate_pairs(
                row_tile, channel_tile if PLAN.columns else inner_tile, shape, PLAN
            )
            even, odd = read_pairs(x, pairs, PLAN)
            operands = even, odd, even if grad is None else read(grad, grad_stride, place, PLAN)
        else:
            operands = read_operands(tensors, (x_stride, up_stride, grad_stride), place, PLAN)
        by_x, by_up, sums = apply(tensors, operands, place, settings, value, dup, sums, PLAN)
        if dx is not None:
            if PLAN.interleaved:
                write_pairs(dx, by_x, by_up, pairs)
            else:
                write(dx, by_x, place)
        if len(running) > 0:
            running = sums[1]
        if dx_sums is not None:
            dx_running = tl.where(mask, dx_running + by_x, dx_running)
        if dup_sums is not None:
            dup_running = tl.where(mask, dup_running + by_up, dup_running)

    for j in tl.static_range(len(running)):
        tl.store(slots + j, by_table_row(running[j], PLAN), exist)
    if dx_sums is not None:
        tl.store(dx_sums + chunk * channels + channel, by_channel(dx_running), channel < channels)
    if dup_sums is not None:
        tl.store(dup_sums + chunk * channels + channel, by_channel(dup_running), channel < channels)
