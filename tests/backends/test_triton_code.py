"""The Triton kernels as an H100 would get them: compiled for sm_90, and read from the SASS.

The interpreter cannot share a process with the compiler, so this file also runs as a script.
"""

import json
import os
import subprocess
import sys

import pytest
from support.paths import ROOT

pytestmark = pytest.mark.slow

WITHIN_BUDGET = [
    "fourier float32",
    "fourier bfloat16",
    "fourier float16",
    "fourier-block bfloat16",
    "fourier-channels bfloat16",
    "fourier-images bfloat16",
    "silu-gated bfloat16",
    "silu-gated-clamped bfloat16",
    "abs_relu bfloat16",
    "maxout bfloat16",
]
WITHOUT_SPILLS = [*WITHIN_BUDGET, "fourier-64 bfloat16", "raf-scaled-long float32", "raf bfloat16"]
OTHERS = ["fourier float64", "primitives float32", "primitives float64"]
# Other batch sizes and numbers. The words of 1.0 and 0.0 are those that Triton would specialise on.
VARIANTS = {"fourier float64": (3, 0.0, 0.0), "fourier-block bfloat16": (17, 2.5, 0.5)}


def compile_all(*only):
    sys.path.append(str(ROOT))  # bench is not installed
    import torch

    from bench import calls, triton_code
    from fourier_act.catalogue.definition import Learnable, activation
    from fourier_act.codegen.symbolic import PRIMITIVES
    from fourier_act.contract.op import Op

    @activation(shift=Learnable(1.0), scale=1.0)
    def primitives(x, shift, scale):
        def each(argument):
            return sum(abs(argument) if n == "abs" else getattr(argument, n)() for n in PRIMITIVES)

        return each(x + shift) * each(scale)

    # As vLLM does. Triton then writes every constexpr as JSON.
    hooked = []
    triton_code.triton.knobs.runtime.jit_post_compile_hook = lambda **call: hooked.append(call)

    cases = calls.activations() | calls.variants()
    cases["primitives"] = calls.Call(Op(primitives.functor.name, constants=(1.0,)))

    def compiled(key, variant=None):
        name, dtype = key.split()
        case = cases[name]
        if variant:
            rows, omega, dropout = variant
            op = case.op._replace(constants=(omega,), dropout=dropout)
            case = case._replace(op=op, shape=(rows, case.shape[1]))
        both = triton_code.compile_call(case, getattr(torch, dtype), "sm_90")
        return [code._asdict() for code in both]

    found = {key: compiled(key) for key in only or WITHOUT_SPILLS + OTHERS}
    found.update(
        {f"{key} varied": compiled(key, VARIANTS[key]) for key in VARIANTS if key in found}
    )
    assert len(hooked) >= 2
    print(json.dumps(found))


def compile_in_a_process(cache, *only):
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    settings = {"TRITON_CACHE_DIR": str(cache), "PYTHONPATH": path}
    command = [sys.executable, __file__, *only]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    return compile_in_a_process(tmp_path_factory.mktemp("triton"))


def test_one_kernel_compiles(tmp_path):
    """Quick enough for every version of Python and Triton. The interpreter accepts more."""
    (both,) = compile_in_a_process(tmp_path, "silu-gated bfloat16").values()
    assert [direction["instructions"] > 0 for direction in both] == [True, True]


@pytest.mark.parametrize("kernel", WITHIN_BUDGET)
@pytest.mark.unsampled
def test_instructions_are_within_the_budget(code, kernel):
    for direction in code[kernel]:
        assert 0 < direction["instructions"] <= direction["budget"]


@pytest.mark.unsampled
def test_the_budget_is_40_and_60_for_bfloat16(code):
    assert [direction["budget"] for direction in code["fourier bfloat16"]] == [40, 60]


@pytest.mark.parametrize("kernel", WITHOUT_SPILLS)
@pytest.mark.unsampled
def test_nothing_is_in_local_memory(code, kernel):
    assert [direction["local_bytes"] for direction in code[kernel]] == [0, 0]


@pytest.mark.parametrize("kernel", WITHOUT_SPILLS + OTHERS)
@pytest.mark.unsampled
def test_accesses_are_128_bits_wide(code, kernel):
    assert [direction["access"] for direction in code[kernel]] == [128, 128]


@pytest.mark.parametrize("kernel", [*WITHIN_BUDGET, "raf bfloat16"])
@pytest.mark.unsampled
def test_enough_blocks_and_bytes_are_in_flight(code, kernel):
    for direction in code[kernel]:
        assert direction["blocks"] >= 2
        assert direction["in_flight"] >= 24 * 1024


@pytest.mark.parametrize("kernel", VARIANTS)
@pytest.mark.unsampled
def test_other_batch_sizes_and_numbers_compile_nothing(code, kernel):
    for first, varied in zip(code[kernel], code[f"{kernel} varied"], strict=True):
        assert first["binary"] == varied["binary"]


if __name__ == "__main__":
    compile_all(*sys.argv[1:])
