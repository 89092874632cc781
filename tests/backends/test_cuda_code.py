"""The installed CUDA kernels' machine code for an H100, which needs no GPU."""

import math
import re
import sys
from functools import cache

import pytest
import torch
from support.backends import Target, required
from support.paths import ROOT

sys.path.append(str(ROOT))  # bench is not installed

from bench import calls, cuda_code, occupancy, sass

CALLS = calls.activations() | calls.variants()
# For each bfloat16 element, forward and backward. At 40 / 60, 60 / 100 with a gate and 20 more for
# one more result, an H100 computes as long as it waits for memory.
MOST_INSTRUCTIONS = {
    "fourier": (0.75 * 40, 0.75 * 60),
    "fourier-channels": (40, 60),
    "gelu": (40, 60),
    "fourier-gated": (60, 100),
    "silu-gated-block": (60, 120),
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("cuda_code"),  # so that each kernel is read once
]


@pytest.fixture(autouse=True)
def _installed():
    with required(Target("cuda")):
        cuda_code.usages()


@cache
def launches(name, dtype=torch.bfloat16):
    return cuda_code.launches_of(CALLS[name], dtype)


@pytest.mark.parametrize("name", MOST_INSTRUCTIONS)
def test_the_whole_kernel_is_within_its_budget(name):
    for of_pass, most in zip(launches(name), MOST_INSTRUCTIONS[name], strict=True):
        assert cuda_code.per_element(of_pass, CALLS[name]) <= most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "results"), [("fourier", (1, 1)), ("fourier-block", (1, 2)), ("silu-gated", (1, 2))]
)
def test_the_way_that_is_counted_stores_each_result_once_in_whole_vectors(name, results, dtype):
    for [launch], count in zip(launches(name, dtype), results, strict=True):
        stores = sum(each.name == "STG" and "128" in each.modifiers for each in launch.issued())
        stored = stores * occupancy.WARP * cuda_code.VECTOR_BYTES * launch.blocks
        # The last block is not full.
        assert stored == pytest.approx(count * math.prod(CALLS[name].shape) * dtype.itemsize, 0.01)


@pytest.mark.parametrize("name", ["fourier", "fourier-channels", "silu-gated"])
def test_loads_start_before_the_arithmetic_that_should_hide_them(name):
    for [launch] in launches(name):
        letters = {"DEPBAR": "w", "LDGSTS": "l", "FFMA": "a", "FMUL": "a", "EXIT": "."}
        order = "".join(letters.get(each.name, "") for each in launch.issued())
        assert "wl" in order
        assert not re.search("wa+l", order)


def test_no_16_or_32_bit_kernel_uses_local_memory():
    usages = {name: usage for name, usage in cuda_code.usages().items() if "Float64" not in name}
    assert len(usages) > 300
    assert [name for name, (_, local_bytes, _) in usages.items() if local_bytes] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["fourier", "fourier-channels", "raf", "raf-scaled", "maxout"])
def test_enough_blocks_and_bytes_are_in_flight(name, dtype):
    for operands, [launch] in enumerate(launches(name, dtype), 1):
        blocks, in_flight = launch.residency(operands)
        assert blocks >= occupancy.LEAST_BLOCKS
        assert in_flight >= occupancy.LEAST_BYTES_IN_FLIGHT


def test_a_thread_is_followed_through_a_loop_a_call_and_a_branch_on_data():
    code = [
        "LDC R0, c[0x0][0x210]",
        "CALL.REL.NOINC 0x70",
        "IADD3 R0, R0, -0x1, RZ",
        "ISETP.GT.AND P0, PT, R0, RZ, PT",
        "@P0 BRA 0x10",
        "@P0 NOP",
        "EXIT",
        "FSETP.GT.AND P1, PT, R2, RZ, PT",
        "@P1 BRA 0xa0",
        "FMUL R2, R2, R2",
        "RET.REL.NODEC R4 0x0",
    ]
    program = sass.Program("".join(f"/*0000*/ {line} ;\n" for line in code))
    issued = [each.name for each in program.issued(sass.Thread(0, 32, bytes([3, 0, 0, 0])))]
    turn = ["CALL", "FSETP", "BRA", "RET", "IADD3", "ISETP", "BRA"]
    assert issued == ["LDC", *turn * 3, "NOP", "EXIT"]


@pytest.mark.parametrize(
    ("registers", "threads", "shared_bytes", "blocks"),
    [(32, 256, 0, 8), (57, 256, 0, 4), (128, 256, 0, 2), (129, 256, 0, 1), (72, 128, 0, 7),
     (16, 32, 0, 32), (32, 256, 47 * 1024, 4)],
)  # fmt: skip
def test_the_blocks_of_a_multiprocessor(registers, threads, shared_bytes, blocks):
    assert occupancy.blocks(registers, threads, shared_bytes) == blocks
