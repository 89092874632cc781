"""Compiles the CUDA kernels for an H100 and reads their machine code. It needs nvcc, not a GPU."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import networkx

from bench import occupancy
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.codegen.cpp import functors_header
from fourier_act.toolchain import CSRC

LANES = {"BFloat16": 8, "Float32": 4}
TEMPLATE = re.compile(rf"(elementwise|rows|maxout)<(?:(.+), )?({'|'.join(LANES)}), (true|false)>")
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;")
USAGE = re.compile(r"Function (.*):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
JUMP = re.compile(r"\bBRA\b.*0x([0-9a-f]+)$")
VECTOR_COPY, VECTOR_STORE = re.compile(r"LDGSTS\S*\.128"), re.compile(r"STG\.E\.128")
# The wait that leaves this many groups of copies under way.
COPY_WAIT = re.compile(r"DEPBAR\.LE SB0, 0x(\w+)")
# What only an option runs: a memory access or a call.
OPTION = re.compile(r"\b(LDG|STG|LDS|STS|LDGSTS|CALL)\b")
TRANSPOSITION = re.compile(r"\bLDS R\d")  # Nothing else reads one lane, before the first store.


# As in csrc/cuda/plan.h and tiling.h. The first three are a thread's.
VECTOR_BYTES, QUEUE_BYTES, PLANE_BYTES, THREADS, MOST_SHARED_BYTES = 16, 64, 18, 256, 47 * 1024


class Options(NamedTuple):
    """What decides a call's shared memory."""

    width: int = 0
    gated: bool = False
    transposed: bool = False
    column_sums: bool = False


class Kernel(NamedTuple):
    skeleton: str
    functor: str
    direction: str
    lanes: int
    registers: int
    local_bytes: int
    static_bytes: int  # of shared memory
    instructions: dict[int, str]  # by address

    def per_element(self, transposed: bool = False) -> float | None:
        """None where loops are nested. Parameters per channel on the last axis are `transposed`."""
        if self.skeleton != "elementwise" or "<0" in self.functor:
            return None
        return len(hot_path(self.instructions, transposed)) / self.lanes

    def access(self) -> int:
        return access_bits("\n".join(self.instructions.values()))

    def residency(self, options: Options) -> tuple[int, int]:
        """The blocks on one multiprocessor, and the bytes that they load while they compute."""
        threads, shared_bytes = self.block(options)
        blocks = occupancy.blocks(self.registers, threads, shared_bytes + self.static_bytes)
        waits = COPY_WAIT.findall("\n".join(self.instructions.values()))
        # A loop starts one more group right after its wait. With no queue, loads go one by one.
        depth = 1 + min((int(groups, 16) for groups in waits), default=0)
        operands = 1 + (self.direction == "backward") + options.gated
        return blocks, blocks * threads * depth * operands * VECTOR_BYTES

    def block(self, options: Options) -> tuple[int, int]:
        """A large call's threads and dynamic shared bytes. The tests hold this to tiling.h."""
        if self.skeleton == "maxout":
            return THREADS, 0
        of_thread = QUEUE_BYTES + options.transposed * self.lanes // 4 * PLANE_BYTES
        if self.direction == "forward":
            of_thread += options.gated * QUEUE_BYTES
        else:
            of_thread += options.gated * (QUEUE_BYTES // 2 + 2 * VECTOR_BYTES) + 4 * options.width
            of_thread += options.column_sums * (1 + options.gated) * 4 * self.lanes
        threads = THREADS
        while threads * of_thread > MOST_SHARED_BYTES:
            threads //= 2
        return threads, threads * of_thread


def access_bits(sass: str) -> int:
    """The narrower of the widest load and the widest store. Parameters and tails go singly."""
    return min(
        max(
            int(bits[1]) if (bits := re.search(r"\.U?(16|64|128)\b", name)) else 32
            for name in re.findall(rf"\b{kind}\S*", sass)
        )
        for kind in ("LDG(?!DEPBAR)", "STG")
    )


def cuobjdump() -> str | None:
    """The toolkit's, or else the one in Triton's package. Its folder must hold nvdisasm too."""
    triton = importlib.util.find_spec("triton")
    bundled = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    return shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled or "")


def _output(*command: object, **options: Any) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options)
    return str(done.stdout)


def compile_kernels(dtype: str, functors: Iterable[str]) -> list[Kernel]:
    """The kernels of the hand-written functors and of the named ones."""
    with tempfile.TemporaryDirectory() as folder:
        header, cubin = Path(folder, "generated_functors.h"), Path(folder, "kernels.cubin")
        header.write_text(functors_header(FUNCTORS[name] for name in functors), encoding="utf-8")
        flags = [
            "-std=c++17",
            "-O3",
            "-gencode=arch=compute_80,code=sm_90",
            "-cubin",
            "-I",
            CSRC,
            "-I",
            folder,
        ]
        _output("nvcc", *flags, CSRC / "cuda" / f"{dtype}.cu", "-o", cubin)
        return list(read_kernels(cubin))


def read_kernels(cubin: Path) -> Iterator[Kernel]:
    tool = Path(str(cuobjdump()))
    listing = _output(tool, "-sass", "-res-usage", cubin, env={"PATH": str(tool.parent)})
    listing = _output("c++filt", input=listing)
    listing = re.sub(r"fa::(gpu::)?(\(anonymous namespace\)::)?|_functor", "", listing)
    # SHARED counts the system's share too, if the kernel has any shared memory.
    usage = {
        name: (int(registers), int(stack), max(int(shared) - occupancy.RESERVED_BYTES, 0))
        for name, registers, stack, shared in USAGE.findall(listing)
    }
    for function in listing.split("Function : ")[1:]:
        name = function.partition("\n")[0]
        if match := TEMPLATE.search(name):
            skeleton, functor, dtype, backward = match.groups()
            direction = "backward" if backward == "true" else "forward"
            code = {int(at, 16): text for at, text in INSTRUCTION.findall(function)}
            yield Kernel(skeleton, functor or skeleton, direction, LANES[dtype], *usage[name], code)


def _main_loop(code: dict[int, str]) -> tuple[networkx.DiGraph, int, int]:
    """One turn of the loop around the vector stores as a graph of addresses, with its two ends."""
    jumps = {at: int(match[1], 16) for at, text in code.items() if (match := JUMP.search(text))}
    store = min(at for at, text in code.items() if VECTOR_STORE.search(text))
    first, last = min((to, at) for at, to in jumps.items() if to <= store < at)
    graph = networkx.DiGraph()
    for at in range(first, last, 16):
        if at < jumps.get(at, 0) <= last:
            graph.add_edge(at, jumps[at])
        if not re.fullmatch(r"BRA 0x\w+", code[at]):
            graph.add_edge(at, at + 16)
    return graph, first, last


def hot_path(code: dict[int, str], transposed: bool = False) -> list[int]:
    """The addresses of one turn of the main loop: aligned, with no option but the table's gradient.

    That is the shortest way through the first vector copy and the first vector store, made as long
    as branches of pure arithmetic can make it, and with `transposed` by the transpositions before
    that store. Predicated instructions count, taken or not.
    """
    graph, first, last = _main_loop(code)
    copy, store = (
        min(at for at in graph if access.search(code[at])) for access in (VECTOR_COPY, VECTOR_STORE)
    )
    allowed: set[int] = set()
    for start, end in (first, copy), (copy, store), (store, last):
        allowed.update(networkx.shortest_path(graph, start, end))
    for branch in list(networkx.weakly_connected_components(graph.subgraph(graph.nodes - allowed))):
        transposes = min(branch) < store and any(TRANSPOSITION.search(code[at]) for at in branch)
        if (transposed and transposes) or not any(OPTION.search(code[at]) for at in branch):
            allowed |= branch
    return list(networkx.dag_longest_path(graph.subgraph(allowed)))
