"""How much of a kernel an H100's multiprocessor holds at once, by NVIDIA's rules for sm_90."""

WARP = 32
MOST_BLOCKS, MOST_WARPS = 32, 64
# Each of four schedulers has its own registers, and a thread takes them eight at a time.
SCHEDULERS, REGISTERS_OF_A_SCHEDULER, REGISTER_UNIT = 4, 16384, 8
# The system takes 1 KB beside each block.
SHARED_BYTES, RESERVED_BYTES, SHARED_UNIT = 228 * 1024, 1024, 128

# What keeps device memory busy, with a margin: 3 TB/s over 132 multiprocessors, for 600 to 800 ns,
# is 14 to 18 KB. A second block computes while the first starts or adds up its sums.
LEAST_BLOCKS, LEAST_BYTES_IN_FLIGHT = 2, 24 * 1024


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def blocks(registers: int, threads: int, shared_bytes: int) -> int:
    """`registers` are those of a thread, and the others are of a block."""
    of_a_warp = _rounded_up(registers, REGISTER_UNIT) * WARP
    warps = min(REGISTERS_OF_A_SCHEDULER // of_a_warp * SCHEDULERS, MOST_WARPS)
    by_memory = SHARED_BYTES // _rounded_up(shared_bytes + RESERVED_BYTES, SHARED_UNIT)
    return min(warps // (threads // WARP), by_memory, MOST_BLOCKS)
