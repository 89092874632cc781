"""The CUDA kernels' machine code for an H100, which needs nvcc but no GPU."""

import shutil
import sys
from itertools import product

import pytest
from support.paths import ROOT

sys.path.append(str(ROOT))  # bench is not installed

from bench import cuda_code as code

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
    return code.compile_kernels(dtype, ["gelu"]), element_size


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("functor", "per_channel"),
    [*product(["Fourier<2, false>", "Fourier<2, true>"], [False, True]), ("gelu", False)],
)
def test_the_hot_path_is_vectorised_and_within_budget(compiled, functor, per_channel, direction):
    kernels, element_size = compiled
    wanted = "elementwise", functor, per_channel, direction
    [kernel] = [kernel for kernel in kernels if kernel[:4] == wanted]
    path = [kernel.instructions[at] for at in code.hot_path(kernel.instructions)]
    loads, stores = ([text for text in path if name in text] for name in ("LDG", "STG"))

    assert kernel.lanes * element_size == 16
    assert len(loads) == (2 if direction == "backward" else 1)
    assert len(stores) == 1
    assert all(".128" in text for text in loads + stores)
    assert kernel.local_bytes == 0
    assert kernel.overlaps()
    assert sum("FFMA" in text or "FMUL" in text for text in path) >= 2 * kernel.lanes
    # The budget is for 2 bytes, and wider elements take longer to move.
    assert kernel.per_element() <= BUDGET[direction] * element_size / 2


def test_only_functors_with_loops_of_run_time_length_use_local_memory(compiled):
    kernels, _ = compiled
    assert {kernel.skeleton for kernel in kernels} == {"elementwise", "rows", "maxout"}
    assert all("<0" in kernel.functor for kernel in kernels if kernel.local_bytes)
