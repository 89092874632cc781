"""The CUDA kernels' machine code for an H100, which needs nvcc but no GPU."""

import shutil
import sys
from itertools import product

import pytest
from support.paths import ROOT

sys.path.append(str(ROOT))  # bench is not installed

from bench import cuda_code as code
from bench import occupancy

# Instructions for each bfloat16 element at which an H100 computes as long as it waits for memory.
BUDGET = {"forward": 40, "backward": 60}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc"),
    pytest.mark.skipif(not code.cuobjdump(), reason="there is no cuobjdump"),
    pytest.mark.xdist_group("cuda_code"),  # so that each dtype is compiled once
]


@pytest.fixture(scope="module", params=[("bfloat16", 2), ("float32", 4)], ids=lambda p: p[0])
def compiled(request):
    dtype, element_size = request.param
    return code.compile_kernels(dtype, ["gelu", "mish"]), element_size


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("functor", "per_channel"),
    [
        *product(["Fourier<2, false>", "Fourier<2, true>"], [False, True]),
        *product(["gelu", "mish"], [False]),
    ],
)
def test_the_hot_path_is_vectorised_and_within_budget(compiled, functor, per_channel, direction):
    kernels, element_size = compiled
    [kernel] = [kernel for kernel in kernels if kernel[:3] == ("elementwise", functor, direction)]
    path = [kernel.instructions[at] for at in code.hot_path(kernel.instructions, per_channel)]
    loads, stores = ([text for text in path if name in text] for name in ("LDGSTS", "STG"))
    operands = 2 if direction == "backward" else 1

    assert kernel.lanes * element_size == 16
    assert operands <= len(loads) <= operands + 1  # The gate's may be there, under a predicate.
    assert len(stores) == 1
    assert all(".128" in text for text in loads + stores)
    assert not any("LDG." in text or "CALL" in text for text in path)
    transposed = sum(bool(code.TRANSPOSITION.search(text)) for text in path)
    assert transposed == per_channel * (operands + 1) * kernel.lanes
    assert sum("FFMA" in text or "FMUL" in text for text in path) >= 2 * kernel.lanes
    # The budget is for 2 bytes, and wider elements take longer to move.
    assert kernel.per_element(per_channel) <= BUDGET[direction] * element_size / 2


def test_no_kernel_uses_local_memory(compiled):
    kernels, _ = compiled
    assert {kernel.skeleton for kernel in kernels} == {"elementwise", "rows", "maxout"}
    assert [kernel[:3] for kernel in kernels if kernel.local_bytes] == []


def test_enough_blocks_and_bytes_are_in_flight(compiled):
    kernels, _ = compiled
    for kernel in kernels:
        if "Rational<0" not in kernel.functor:
            options = code.Options(width=10, transposed=kernel.skeleton == "elementwise")
            blocks, in_flight = kernel.residency(options)
            assert blocks >= 2, kernel[:3]
            assert in_flight >= 24 * 1024, kernel[:3]


@pytest.mark.parametrize(
    ("registers", "threads", "shared_bytes", "blocks"),
    [(32, 256, 0, 8), (57, 256, 0, 4), (128, 256, 0, 2), (129, 256, 0, 1), (72, 128, 0, 7),
     (16, 32, 0, 32), (32, 256, 47 * 1024, 4)],
)  # fmt: skip
def test_the_blocks_of_a_multiprocessor(registers, threads, shared_bytes, blocks):
    assert occupancy.blocks(registers, threads, shared_bytes) == blocks
