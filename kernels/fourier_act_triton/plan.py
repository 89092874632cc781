"""Cuts a layout into tiles, and shares them among programs.

A tile is rows x channels x inner. A program keeps to one block of channels and takes `steps` tiles
in turn, which are its chunk. Its sums go to that chunk's row of the workspace.

A `Plan` is compiled into the kernel, so it never depends on the number of rows. Nothing depends on
the device either, which keeps the order of each sum fixed.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import gcd
from typing import NamedTuple

from fourier_act_triton.call import DeviceFunctor
from fourier_act_triton.runtime import INTERPRETED

Layout = tuple[int, int, int, int, int, int]

CENTERED = 1  # of Call.statistics
INTERLEAVED = 3  # of Call.packed
# The row skeleton's passes. A row that several programs share takes a launch for each.
MEASURE_PASS, FUNCTOR_PASS, DX_PASS, EVERY_PASS = range(4)
WARPS = 4
VECTOR_BYTES = 16
# With more parameters than this, a running sum for each of them and each element would spill.
MAX_SUMS_IN_REGISTERS = 12
# With more than this, few programs fit a multiprocessor, so each loads further ahead. Per channel
# each lane has parameters too, and a thread takes fewer lanes.
WIDE_TABLE = 6
# A program that loops takes more steps once there are this many, a few waves on a large GPU.
ENOUGH_PROGRAMS = 3072
MAX_STEPS = 64
WORKSPACE_SHARE = 0.08
LONGEST_FLOAT32_RUN = 256
# With more, the compiler lays a tile out to suit the loads of the parameters, and not those of x.
MAX_TILE_CHANNELS = 64
# More warps would leave each thread too few registers.
MAX_ROW_WARPS = 8
# Fewer programs than this leave most of a large GPU idle, so long rows are then cut into parts.
FEW_ROWS, MAX_PARTS = 256, 256
# A row of no more tiles is not worth the launches of its parts.
TILES_OF_A_LAUNCH = 8
TOTAL_TILE, TOTAL_COLUMNS = 2048, 8
# The interpreter's time goes by the number of tiles, and hardly by their size.
TILE_GROWTH = 32 if INTERPRETED else 1


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan(str):
    """All that a kernel is specialised on, beside its dtype and optional tensors.

    It is the text of its fields too, because Triton writes each constexpr as JSON for a JIT hook.
    """

    rows: int
    channels: int
    inner: int
    # Sizes and strides along the contiguous axis are passed in units of this many elements.
    alignment: int
    flat: bool = False  # all the elements are one row
    columns: bool = False  # inner is 1, and the channels are the contiguous axis
    whole: bool = False  # a tile covers all of inner
    stepping: bool = False
    stages: int = 1  # tiles being loaded or computed at a time
    warps: int = WARPS
    per_channel: bool = False
    sums_in_memory: bool = False
    drops: bool = False
    clamps: bool = False
    packed: bool = False  # dx and dup are the halves of one tensor
    interleaved: bool = False  # x and up alternate, and so do dx and dup
    centered: bool = False  # in the row skeleton, which otherwise scales
    row_pass: int = EVERY_PASS
    functor: DeviceFunctor | None = None
    sizes: tuple[int, ...] = ()
    width: int = 0
    noisy: bool = False
    looped: bool = False

    def __new__(cls, **fields: object) -> "Plan":
        return super().__new__(cls, repr(sorted(fields.items())))


class Launch(NamedTuple):
    plan: Plan
    programs: int
    chunks: int
    # outer, channels, inner, the three strides, steps, channel_tiles, inner_tiles
    counts: tuple[int, ...]


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


def _span(length: int, limit: int) -> int:
    """The longest side of a tile that leaves at most an eighth of its lanes idle, down to 32."""
    side = min(power_of_two(length), limit)
    while side > 32 and -length % side > length // 8:
        side //= 2
    return side


def _tile_size(size: int, elements: int) -> int:
    return min(size * TILE_GROWTH, max(size, power_of_two(elements)))


def _chunks(tiles: int, steps: int, affordable: int) -> int:
    """About `steps` tiles to each, or more where the workspace cannot hold that many chunks."""
    chunks = min(divide_up(tiles, min(steps, MAX_STEPS)), affordable)
    return max(chunks, divide_up(tiles, LONGEST_FLOAT32_RUN))


@lru_cache(maxsize=4096)
def plan_launch(
    functor: DeviceFunctor,
    layout: Layout,
    itemsize: int,
    statistics: int,
    drops: bool,
    per_channel: bool,
    table_sums: bool,
    column_sums: int,
    packed: int = 0,
    clamps: bool = False,
) -> Launch:
    """For the elementwise and row skeletons. `column_sums` counts those that are wanted."""
    outer, channels, inner, *strides = layout
    elements = outer * channels * inner
    by_channel = bool(per_channel or column_sums)
    columns = by_channel and inner == 1
    dense = outer == 1 or all(stride == inner for stride in strides)
    flat = dense and not (by_channel or statistics or packed == INTERLEAVED)
    if flat:
        outer, inner, strides = 1, elements, [0, 0, 0]
    in_memory = table_sums and bool(
        statistics or functor.looped or functor.width > MAX_SUMS_IN_REGISTERS
    )
    streaming = not (in_memory or statistics or functor.looped)
    # A loop shares out the cost of the last reduction, or of loading many parameters.
    stepping = table_sums or columns or (streaming and functor.width > WIDE_TABLE)

    alignment = gcd(8, channels if columns else inner, *strides)
    tiles_ahead = 3 if functor.width > WIDE_TABLE else 2
    if streaming:
        # A loop has loads in flight for its later steps. Philox has a set-up to share out.
        vectors = 1 if stepping or alignment < 8 else 4 if drops or functor.noisy else 2
        per_thread = vectors * VECTOR_BYTES // itemsize
        if columns and per_channel and functor.width > WIDE_TABLE:
            per_thread, tiles_ahead = min(per_thread, 4), 8
    else:
        # As many as the registers hold, to share out the cost of each reduction.
        per_thread = 4 if itemsize == 8 else 8 if in_memory and not functor.looped else 16
    size = _tile_size(32 * (1 if statistics else WARPS) * per_thread, elements)
    if flat:
        tile_channels, tile_inner, alignment = 1, size, 8 if alignment == 8 else 1
    elif statistics:
        longest = 32 * MAX_ROW_WARPS * per_thread * TILE_GROWTH
        tile_channels, tile_inner = 1, min(power_of_two(inner), longest)
        size = max(size, tile_inner)
    else:
        widest = MAX_TILE_CHANNELS
        if per_channel and functor.looped:
            # Its many parameters are loaded anew for each tile, so a thread keeps to one channel.
            widest, alignment = widest // 4, 1 if columns else alignment
        tile_inner = _span(inner, size)
        tile_channels = _span(channels, min(size // tile_inner, widest * TILE_GROWTH))
    rows = size // (tile_channels * tile_inner)
    if by_channel:
        rows = min(rows, LONGEST_FLOAT32_RUN)

    channel_tiles, inner_tiles = divide_up(channels, tile_channels), divide_up(inner, tile_inner)
    # A step of the row skeleton takes its rows whole.
    chunks = tiles = divide_up(outer, rows) * (1 if statistics else inner_tiles)
    if stepping:
        sums = table_sums * functor.width * (channels if per_channel else channel_tiles)
        chunk_bytes = (sums + column_sums * channels) * (8 if statistics else max(itemsize, 4))
        affordable = int(WORKSPACE_SHARE * elements * itemsize / max(chunk_bytes, 1))
        # More sums take more registers, so fewer programs fill the GPU.
        enough = ENOUGH_PROGRAMS // (
            2 if streaming and (per_channel or functor.width > WIDE_TABLE) else 1
        )
        chunks = _chunks(tiles, max(tiles * channel_tiles // enough, 1), affordable)
    steps = divide_up(tiles, chunks)
    chunks = divide_up(tiles, steps)
    if statistics and chunks < FEW_ROWS and inner_tiles > TILES_OF_A_LAUNCH:
        # A row's parts take the place of the blocks of channels, and `steps` tiles each.
        steps = divide_up(inner_tiles, min(MAX_PARTS, 4 * FEW_ROWS // outer))
        chunks, channel_tiles = outer, divide_up(inner_tiles, steps)

    plan = Plan(
        rows=rows,
        channels=tile_channels,
        inner=tile_inner,
        alignment=alignment,
        flat=flat,
        columns=columns,
        whole=not flat and inner_tiles == 1,
        stepping=stepping,
        stages=1 + tiles_ahead if stepping and streaming else 1,
        warps=size // (32 * per_thread) if statistics else WARPS,
        per_channel=per_channel,
        sums_in_memory=in_memory,
        drops=drops,
        clamps=clamps,
        packed=packed not in (0, INTERLEAVED),
        interleaved=packed == INTERLEAVED,
        functor=functor,
        centered=statistics == CENTERED,
        sizes=functor.sizes,
        width=functor.width,
        noisy=functor.noisy,
        looped=functor.looped,
    )
    lengths = (channels // alignment, 1) if columns else (channels, inner // alignment)
    units = [stride // alignment for stride in strides]
    counts = (outer, *lengths, *units, steps, channel_tiles, inner_tiles)
    return Launch(plan, chunks * channel_tiles, chunks, counts)


@cache
def plan_pass(plan: Plan, row_pass: int) -> Plan:
    return replace(plan, row_pass=row_pass)


@cache
def plan_total(per_channel: bool) -> Plan:
    """A tile is `rows` numbers. It is `channels` column sums wide, or `inner` sums of the table."""
    columns = TOTAL_COLUMNS * TILE_GROWTH
    # A shared table has few columns and many chunks, so each column gets a program.
    of_table = columns if per_channel else TILE_GROWTH
    return Plan(rows=TOTAL_TILE, channels=columns, inner=of_table, alignment=1)


@lru_cache(maxsize=1024)
def plan_maxout(outer: int, pieces: int, dim: int, itemsize: int) -> Launch:
    """Its counts are outer, pieces, dim and inner_tiles."""
    size = _tile_size(32 * WARPS * VECTOR_BYTES // itemsize, outer * dim)
    side, alignment = _span(dim, size), gcd(8, dim)
    # Up to four pieces are a constant, which lets the compiler unroll their loop.
    sizes = (pieces if pieces <= 4 else 0,)
    plan = Plan(rows=size // side, channels=1, inner=side, alignment=alignment, sizes=sizes)
    inner_tiles = divide_up(dim, side)
    programs = divide_up(outer, plan.rows) * inner_tiles
    return Launch(plan, programs, programs, (outer, pieces, dim // alignment, inner_tiles))
