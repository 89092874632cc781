"""What the skeletons do with one tile: find it, read it, apply the functor and write it."""

import triton.language as tl

from fourier_act_triton.clamp import clamped_up, limited
from fourier_act_triton.runtime import convert, device_function


@device_function
def indices(tile: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Along one axis, in 64 bits."""
    return tile * size + tl.arange(0, size).to(tl.int64)


@device_function
def split(index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The quotient and remainder of a tile's number, which fits 32 bits and divides fast there."""
    quotient = (index.to(tl.uint32) // count.to(tl.uint32)).to(tl.int64)
    return quotient, index - quotient * count


@device_function
def in_elements(count: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """From units of the alignment. The product tells the compiler that it may use vectors."""
    return count.to(tl.int64) * PLAN.alignment


@device_function
def locate(
    row_tile: tl.tensor,
    channel: tl.tensor,
    inner_tile: tl.tensor,
    shape: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """A tile's place: (row, offset in the row, index in the results, mask) for each element."""
    outer, channels, inner = shape
    if PLAN.flat:
        index = indices(inner_tile, PLAN.inner)[None, None, :]
        place = index, index, index, index < inner
    else:
        row = indices(row_tile, PLAN.rows)[:, None, None]
        column = channel[None, :, None]
        inside = column < channels
        if PLAN.columns:
            length = channels
        else:
            position = indices(inner_tile, PLAN.inner)[None, None, :]
            column, length = column * inner + position, channels * inner
            inside = inside & (position < inner)
        place = (
            row,
            column,
            row * (length * 2 if PLAN.packed else length) + column,
            (row < outer) & inside,
        )
    return place


@device_function
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In the compute dtype. Lanes outside the mask hold anything, so all sums must mask them."""
    loaded = tl.load(pointers, mask)
    return loaded if loaded.dtype.is_fp64() else convert(loaded, tl.float32)


@device_function
def read(tensor: tl.tensor, stride: tl.tensor, place: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    row, column, index, mask = place
    return load(tensor + (index if PLAN.flat else row * in_elements(stride, PLAN) + column), mask)


@device_function
def read_operands(
    tensors: tl.tuple, strides: tl.tuple, place: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """Tiles of x, up and grad, where x stands in for one that is None.

    They come before any store, so that all are in flight together.
    """
    tiles: tl.tuple = (read(tensors[0], strides[0], place, PLAN),)
    for j in tl.static_range(1, 3):
        tiles += (tiles[0] if tensors[j] is None else read(tensors[j], strides[j], place, PLAN),)
    return tiles


@device_function
def write(tensor: tl.tensor, values: tl.tensor, place: tl.tuple) -> None:
    _, _, index, mask = place
    tl.store(tensor + index, convert(values, tensor.dtype.element_ty), mask)


@device_function
def locate_pairs(
    row_tile: tl.tensor, column_tile: tl.tensor, shape: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    """A tile's (index, mask) where x and up alternate. It has one channel, or inner is 1."""
    outer, channels, inner = shape
    length = 2 * (channels if PLAN.columns else inner)
    row = indices(row_tile, PLAN.rows)[:, None]
    column = indices(column_tile, 2 * PLAN.channels * PLAN.inner)[None, :]
    return row * length + column, (row < outer) & (column < length)


@device_function
def read_pairs(tensor: tl.tensor, pairs: tl.tuple, PLAN: tl.constexpr) -> tl.tuple:
    both = load(tensor + pairs[0], pairs[1])
    return tl.split(tl.reshape(both, (PLAN.rows, PLAN.channels, PLAN.inner, 2)))


@device_function
def write_pairs(tensor: tl.tensor, even: tl.tensor, odd: tl.tensor, pairs: tl.tuple) -> None:
    both = tl.reshape(tl.join(even, odd), pairs[0].shape)
    tl.store(tensor + pairs[0], convert(both, tensor.dtype.element_ty), pairs[1])


@device_function
def read_parameters(table: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    if PLAN.looped:
        parameters = table
    else:
        WIDTH: tl.constexpr = PLAN.width
        parameters = ()
        for j in tl.static_range(WIDTH):
            parameters += (tl.load(table + j),)
    return parameters


@device_function
def _philox(seed: tl.tensor, counter: tl.tensor, STREAM: tl.constexpr) -> tl.tuple:
    """Philox4x32-10. `tl.philox` takes two instructions for each product, where this takes one."""
    a, b = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    c, d = tl.full((), STREAM, tl.uint32), tl.full((), 0, tl.uint32)
    key_low, key_high = seed, seed >> 32
    for _ in tl.static_range(10):
        first, third = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (third >> 32).to(tl.uint32) ^ b ^ key_low.to(tl.uint32), third.to(tl.uint32)
        c, d = (first >> 32).to(tl.uint32) ^ d ^ key_high.to(tl.uint32), first.to(tl.uint32)
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d


@device_function
def draw(seed: tl.tuple, index: tl.tensor, STREAM: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """Each element's 16 bits. `seed` is the key, and the counter of the first element."""
    # From a division, though not from a shift, Triton learns that the elements of an aligned
    # vector have one counter, and runs Philox once for them. Their lanes are then constants.
    a, b, c, d = _philox(seed[0], index // 8 + seed[1], STREAM)
    if PLAN.alignment < 8:
        lane = index.to(tl.int32)
    elif PLAN.columns:
        lane = tl.arange(0, PLAN.channels)[None, :, None]
    else:
        lane = tl.arange(0, PLAN.inner)[None, None, :]
    second = (lane & 2) != 0
    word = tl.where((lane & 4) != 0, tl.where(second, d, c), tl.where(second, b, a))
    return tl.where((lane & 1) != 0, word >> 16, word & 0xFFFF).to(tl.int32)


@device_function
def apply(
    tensors: tl.tuple,
    operands: tl.tuple,
    place: tl.tuple,
    settings: tl.tuple,
    value: tl.tensor,
    dup: tl.tensor,
    sums: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """The functor, gate and dropout. Writes `value` and `dup`, and returns dx, dup and the sums.

    `operands` are tiles of the `tensors` x, up and grad. With no grad this is the forward pass, and
    x stands in for what it lacks. An interleaved `dup` is left to the caller to write.
    """
    given, up, grad = operands
    parameters, constants, seed, threshold, keep_scale = settings
    x = given
    noise = (draw(seed, place[2], 1, PLAN).to(x.dtype) + 0.5) * (1 / 65536) if PLAN.noisy else x
    arguments = parameters, constants, noise
    if PLAN.drops:
        # A product and not a choice, so that a dropped NaN stays NaN.
        kept = tl.where(draw(seed, place[2], 0, PLAN) >= threshold.to(tl.int32), keep_scale, 0.0)

    if PLAN.clamps:
        limits = constants[len(constants) - 5 :]
        gate_max, activation_max = limits[:2]
        up, up_slope, up_is_limited = clamped_up(up, limits)
        x = limited(x, gate_max)
        curve = limited(PLAN.functor.value(x, arguments, PLAN), activation_max)
    elif value is not None or dup is not None:
        curve = PLAN.functor.value(x, arguments, PLAN)
    if value is not None:
        output = curve if tensors[1] is None else curve * up
        write(value, output * kept if PLAN.drops else output, place)

    by_x, by_up = x, x
    if tensors[2] is not None:
        if PLAN.drops:
            grad *= kept
        if dup is not None:
            by_up = grad * curve
            if PLAN.clamps:
                by_up = tl.where(up_is_limited, 0.0, by_up * up_slope)
            if not PLAN.interleaved:
                write(dup, by_up, place)
        if tensors[1] is not None:
            grad *= up
        if PLAN.clamps:
            grad = tl.where(curve >= activation_max, 0.0, grad)
        by_x, sums = PLAN.functor.backward(x, grad, arguments, sums, PLAN)
        if PLAN.clamps:
            by_x = tl.where(given >= gate_max, 0.0, by_x)
    return by_x, by_up, sums
