"""Compiles the Triton kernels without a GPU, and reads their machine code.

The calls are the backend's own, on meta tensors, so each kernel is specialised as it is for a GPU.
"""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench import occupancy
from bench.calls import Call
from bench.cuda_code import access_bits
from fourier_act.backends import triton as backend
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act_triton import runtime
from fourier_act_triton.plan import MEASURE_PASS

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Instructions that an H100 issues in the time that it moves one byte, rounded down.
BUDGET_PER_BYTE = 10


class Code(NamedTuple):
    """A kernel. `instructions` and `budget` are per element, and `access` is in bits."""

    instructions: float | None  # None where loops are nested, or the code is not NVIDIA's
    budget: int
    access: int
    registers: int
    local_bytes: int  # spills, and other use of local memory
    blocks: int | None  # on a multiprocessor of an H100
    in_flight: int | None  # the bytes that those have on their way from device memory
    binary: str  # the same for launches that share one compilation


class OfflineDriver:
    """As much of a Triton driver as compiling needs. Its one device is named after the target."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target]

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0


def _cuobjdump(binary: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _number(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))


def _executed(sass: str, steps: int) -> int | None:
    """A thread's instructions: those of the one loop `steps` times, and all others once."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    loops = [
        (int(jump[1], 16), at)
        for at, text in code
        if (jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(jump[1], 16) < at
    ]
    if len(loops) > 1:
        return None
    start, end = loops[0] if loops else (0, -1)
    return sum(steps if start <= at <= end else 1 for at, text in code if "NOP" not in text)


def _bytes_in_flight(sass: str, named: dict[str, Any]) -> int:
    """Of one program: a tile of each operand, or the tiles that a pipelined loop is ahead by."""
    plan = named["PLAN"]
    loaded = sum(named.get(name) is not None for name in ("x", "up", "grad"))
    if "result" in named:  # maxout, whose pieces are loaded together if they are unrolled
        loaded += max(plan.sizes[0], 1) - 1
    ahead = plan.stages - 1 if "LDGSTS" in sass else 1
    return int(ahead * loaded * plan.rows * plan.channels * plan.inner * named["x"].element_size())


def _read_code(compiled: Any, programs: int, named: dict[str, Any], elements: int) -> Code:
    moved = ("x", "up", "grad", "dx", "dup", "value", "result")
    size = sum(
        named[name].numel() * named[name].element_size()
        for name in moved
        if named.get(name) is not None
    )
    budget = BUDGET_PER_BYTE * size // elements
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        access = 32 * min(
            max(map(int, re.findall(rf"(?:global|buffer)_{kind}_dwordx(\d)", text)), default=1)
            for kind in ("load", "store")
        )
        registers = _number(r"\.vgpr_count:\s+(\d+)", text)
        local = _number(r"\.private_segment_fixed_size:\s+(\d+)", text)
        return Code(None, budget, access, registers, local, None, None, compiled.hash)

    sass = _cuobjdump(compiled.asm["cubin"])
    plan = named["PLAN"]
    # float64 has slow paths that most inputs skip, and the other two have loops within loops.
    countable = not plan.looped and named["x"].dtype != torch.float64
    countable &= plan.whole or "rows" not in compiled.name
    executed = _executed(sass, named.get("steps", 1)) if countable else None
    threads = programs * 32 * plan.warps
    instructions = None if executed is None else round(executed * threads / elements, 1)
    registers, local = _number(r"REG:(\d+)", sass), _number(r"(?:STACK|LOCAL):(\d+)", sass)
    blocks = occupancy.blocks(registers, 32 * plan.warps, compiled.metadata.shared)
    in_flight = blocks * _bytes_in_flight(sass, named)
    access = access_bits(sass)
    return Code(instructions, budget, access, registers, local, blocks, in_flight, compiled.hash)


def _compile(call: Callable[[], object], elements: int) -> Code:
    """Compiles each kernel that `call` launches, and reads the one that applies the functor."""
    launched = []

    def launch(
        kernel: runtime.Kernel, queue: object, programs: int, plan: Any, *groups: tuple[Any, ...]
    ) -> None:
        arguments = *groups[0], *groups[1], plan
        options = runtime.compiler_options(plan)
        compiled = kernel.jit.run(*arguments, grid=(programs,), warmup=True, **options)
        named = dict(zip(kernel.jit.arg_names, arguments, strict=True))
        if plan.row_pass != MEASURE_PASS:
            launched.append((compiled, programs, named))

    with mock.patch.object(runtime.Kernel, "launch", launch):
        call()
    return _read_code(*launched[0], elements)


def compile_call(call: Call, dtype: torch.dtype, target: str) -> tuple[Code, Code]:
    """The forward and the backward kernel."""
    triton.runtime.driver.set_active(OfflineDriver(target))
    operands = call.operands(dtype, "meta")
    kernels = partial(backend.forward, 0), partial(backend.backward, 0)  # on stream 0
    fused = KernelBackend("triton", *kernels, interleaves=True)
    elements = math.prod(call.shape)
    return (
        _compile(lambda: fused.forward(*operands[:5]), elements),
        _compile(lambda: fused.backward(*operands), elements),
    )
