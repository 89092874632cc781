"""Reads the installed CUDA kernels' machine code for an H100. It needs no GPU.

The calls are the backend's own, on meta tensors. The library's host code plans each launch, on the
tests' stand-in for the CUDA runtime, and bench/sass.py follows the kernel with those parameters.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench import occupancy, sass
from bench.calls import Call
from fourier_act.backends import native
from fourier_act.backends.kernel_backend import KernelBackend

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from ptx import cuda_backend
from ptx.build import Missing
from ptx.device import DEVICE

VECTOR_BYTES = 16
USAGE = re.compile(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)")
# The wait that leaves this many groups of copies under way.
COPY_WAIT = re.compile(r"DEPBAR\.LE SB0, 0x(\w+)")


class Kernel(NamedTuple):
    registers: int
    local_bytes: int
    static_bytes: int  # of shared memory
    listing: str


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    parameters: bytes

    def issued(self) -> Iterator[sass.Instruction]:
        """By all the warps of the first block, from their first instruction to their last."""
        program = sass.Program(kernel_named(self.name).listing)
        for first in range(0, self.threads, occupancy.WARP):
            yield from program.issued(sass.Thread(first, self.threads, self.parameters))

    def residency(self, operands: int) -> tuple[int, int]:
        """The blocks on one multiprocessor, and the bytes that they load while they compute."""
        registers, _, static_bytes, listing = kernel_named(self.name)
        blocks = occupancy.blocks(registers, self.threads, self.shared_bytes + static_bytes)
        # A loop starts one more group right after its wait. With no queue, loads go one by one.
        depth = 1 + max((int(groups, 16) for groups in COPY_WAIT.findall(listing)), default=0)
        return blocks, blocks * self.threads * depth * operands * VECTOR_BYTES


def per_element(launches: list[Launch], call: Call) -> float:
    """The instructions of a pass, if every block issues as many as the first."""
    issued = sum(launch.blocks * sum(1 for _ in launch.issued()) for launch in launches)
    return round(issued * occupancy.WARP / math.prod(call.shape), 1)


def access_bits(sass: str) -> int:
    """The narrower of the widest load and the widest store. Parameters and tails go singly."""
    return min(
        max(
            int(bits[1]) if (bits := re.search(r"\.U?(16|64|128)\b", name)) else 32
            for name in re.findall(rf"\b{kind}\S*", sass)
        )
        for kind in ("LDG(?!DEPBAR)", "STG")
    )


def _cuobjdump(*arguments: object, folder: str | None = None) -> str:
    tool = Path(cuda_backend.cuobjdump())
    path = {"PATH": str(tool.parent)}  # for nvdisasm
    return subprocess.check_output([tool, *map(str, arguments)], text=True, env=path, cwd=folder)


@cache
def _binaries() -> list[bytes]:
    library = native.import_library("_cuda").__file__
    with tempfile.TemporaryDirectory() as folder:
        _cuobjdump("--extract-elf", "all", library, folder=folder)
        found = [path.read_bytes() for path in Path(folder).glob("*.sm_90.cubin")]
    if not found:
        raise Missing(f"{library} holds no machine code for sm_90")
    return found


@cache
def usages() -> dict[str, tuple[int, ...]]:
    """The registers, local bytes and shared bytes of every kernel, by its mangled name."""
    text = "".join(_dump(binary, "-res-usage") for binary in _binaries())
    found = re.findall(rf"Function (\S+):\s+{USAGE.pattern}", text)
    return {name: tuple(map(int, numbers)) for name, *numbers in found}


def _dump(binary: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        return _cuobjdump(*options, file.name)


@cache
def kernel_named(name: str) -> Kernel:
    [binary] = [binary for binary in _binaries() if name.encode() in binary]
    listing = _dump(binary, "-sass", "-res-usage", "-fun", name)
    [(registers, local_bytes, shared)] = [map(int, each) for each in USAGE.findall(listing)]
    # SHARED counts the system's share too, if the kernel has any shared memory.
    return Kernel(registers, local_bytes, max(shared - occupancy.RESERVED_BYTES, 0), listing)


def _at_an_address(tensor: Any) -> Any:
    """A meta tensor's storage is at 0, which a kernel takes for no tensor."""
    if tensor is None:
        return None
    address = 2**40 + tensor.storage_offset() * tensor.element_size()
    return SimpleNamespace(data_ptr=lambda: address, dtype=tensor.dtype, shape=tensor.shape)


def _launches(run: Callable[[], object]) -> list[Launch]:
    found = []

    def note(kernel: Any, grid: Any, block: Any, arguments: Any, shared: int, _: int) -> None:
        if "add_chunks" not in kernel.name:
            found.append(Launch(kernel.name, grid[0], block[0], shared, b"".join(arguments)))

    with mock.patch.object(DEVICE, "launch", note):
        run()
    return found


def launches_of(call: Call, dtype: torch.dtype) -> tuple[list[Launch], list[Launch]]:
    """Those of the forward and of the backward pass, but for the one that adds up partial sums."""

    def kernel(op: Any, layout: Any, *tensors: Any) -> None:
        addressed = list(map(_at_an_address, tensors))
        cuda_backend.library().module.run(0, lambda x, size: x, op, layout, *addressed)

    fused = KernelBackend("cuda", kernel, kernel, interleaves=True)
    operands = call.operands(dtype, "meta")
    return (
        _launches(lambda: fused.forward(*operands[:5])),
        _launches(lambda: fused.backward(*operands)),
    )
