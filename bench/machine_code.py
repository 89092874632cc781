"""`python -m bench.machine_code`: tables the machine code of every activation for GPUs.

It needs Triton and a checkout that was installed with nvcc, but no GPU. It fails if a kernel does
not compile, or if an activation at its defaults, on an H100, has accesses under 128 bits, uses
local memory, has too few blocks or bytes in flight on a multiprocessor, or is newly over its budget
of instructions.
"""

import argparse
import math
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import torch
from tqdm import tqdm

from bench import calls, cuda_code, occupancy, triton_code
from bench.calls import Call
from bench.results import Table
from bench.triton_code import Code
from bench.writing import markdown

RESULT = Path(__file__).parent / "results" / "gpu-machine-code.md"
H100, OTHER_TARGETS = "sm_90", ("sm_80", "sm_100", "gfx942")
CUDA, CUDA_FLOAT32 = "CUDA", "CUDA float32"
COLUMNS = ("instructions", "access, bits", "registers", "local bytes", "blocks", "KB in flight")
VECTOR_BITS = 128
# Known to be limited by arithmetic on one backend or both. docs/gpu.md gives the causes.
OVER_BUDGET = ("abs_relu", "eelu_noisy", "general_xielu", "nl_relu", "raf", "softexp")
INTRODUCTION = """\
# The GPU kernels' machine code

Written by `python -m bench.machine_code`, with nvcc {nvcc} and Triton {triton}. These figures are
read from compiled code, and none is a time. Each cell is forward / backward, in bfloat16 unless the
row names another dtype. [docs/gpu.md](../../docs/gpu.md#machine-code) says what is counted.
Bold marks a count over the budget, a narrow access, local memory, or under 2 blocks or 24 KB in
flight on one multiprocessor. A dash was not counted."""

Pair = tuple[Code, Code]  # forward, backward


def cuda_codes(call: Call, dtype: torch.dtype, triton: Pair, counted: bool) -> Pair:
    """Of the kernels that `call` runs."""
    # Lanes that are not aligned move one at a time, wait for their loads, and part ways.
    singly = call.shape[-1] * dtype.itemsize % cuda_code.VECTOR_BYTES

    def code(launches: list[cuda_code.Launch], budget: int, operands: int) -> Code:
        kernel = cuda_code.kernel_named(launches[0].name)
        count = cuda_code.per_element(launches, call) if counted and not singly else None
        access = 8 * dtype.itemsize if singly else cuda_code.access_bits(kernel.listing)
        blocks, in_flight = launches[0].residency(operands)
        usage = kernel.registers, kernel.local_bytes
        return Code(count, budget, access, *usage, blocks, None if singly else in_flight, "")

    forward, backward = cuda_code.launches_of(call, dtype)
    return (
        code(forward, triton[0].budget, 1 + call.gated),
        code(backward, triton[1].budget, 2 + call.gated),
    )


def _cell(figures: Sequence[tuple[float | None, bool]]) -> str:
    """Each figure comes with whether it is bad."""
    texts = [("-" if n is None else str(math.ceil(n)), bad) for n, bad in figures]
    return " / ".join(f"**{text}**" if bad else text for text, bad in texts)


def _too_few_blocks(code: Code) -> bool:
    return code.blocks is not None and code.blocks < occupancy.LEAST_BLOCKS


def _too_little_in_flight(code: Code) -> bool:
    return code.in_flight is not None and code.in_flight < occupancy.LEAST_BYTES_IN_FLIGHT


def _cells(pair: Pair) -> list[str]:
    return [
        _cell([(c.instructions, (c.instructions or 0) > c.budget) for c in pair]),
        _cell([(c.access, c.access < VECTOR_BITS) for c in pair]),
        _cell([(c.registers, False) for c in pair]),
        _cell([(c.local_bytes, c.local_bytes > 0) for c in pair]),
        _cell([(c.blocks, _too_few_blocks(c)) for c in pair]),
        _cell([(c.in_flight and c.in_flight // 1024, _too_little_in_flight(c)) for c in pair]),
    ]


def _h100_table(title: str, found: dict[str, dict[str, Pair]], names: list[str]) -> Table:
    header = ["Call", "Budget", *(f"{of} {c}" for of in ("CUDA", "Triton") for c in COLUMNS)]
    rows = []
    for name in names:
        cuda, triton = found[name][CUDA], found[name][H100]
        budget = _cell([(code.budget, False) for code in triton])
        rows.append([name, budget, *_cells(cuda), *_cells(triton)])
    return Table(f"{title} on {H100}", header, rows)


def _short_table(
    title: str, found: dict[str, dict[str, Pair]], keys: Sequence[str], columns: slice
) -> Table:
    header = ["Call", *(f"{key} {column}" for key in keys for column in COLUMNS[columns])]
    rows = [
        [name, *(cell for key in keys for cell in _cells(codes[key])[columns])]
        for name, codes in found.items()
    ]
    return Table(title, header, rows if keys else [])


def faults(name: str, codes: dict[str, Pair]) -> Iterator[str]:
    for backend, key in (CUDA, CUDA), (CUDA_FLOAT32, CUDA_FLOAT32), ("Triton", H100):
        if any(code.access < VECTOR_BITS for code in codes[key]):
            yield f"{name}: {backend} has no {VECTOR_BITS}-bit access"
        is_over = any((code.instructions or 0) > code.budget for code in codes[key])
        if is_over and name.partition("-")[0] not in OVER_BUDGET:
            yield f"{name}: {backend} is over its budget of instructions"
        if any(code.local_bytes for code in codes[key]):
            yield f"{name}: {backend} uses local memory"
        if any(map(_too_few_blocks, codes[key])):
            yield f"{name}: {backend} has under {occupancy.LEAST_BLOCKS} blocks on a multiprocessor"
        if any(map(_too_little_in_flight, codes[key])):
            yield f"{name}: {backend} has under {occupancy.LEAST_BYTES_IN_FLIGHT} bytes in flight"


def _compile(
    chosen: dict[str, tuple[Call, str]], targets: Sequence[str]
) -> dict[str, dict[str, Pair]]:
    """For each call and its dtype: the code of CUDA, and of Triton on each target."""
    found = {}
    for name, (call, dtype) in tqdm(chosen.items(), unit="call", disable=None):
        codes = {t: triton_code.compile_call(call, getattr(torch, dtype), t) for t in targets}
        codes[CUDA] = cuda_codes(call, getattr(torch, dtype), codes[H100], counted=True)
        codes[CUDA_FLOAT32] = cuda_codes(call, torch.float32, codes[H100], counted=False)
        found[name] = codes
    return found


def main() -> int:
    variants = calls.variants()
    known = {"fourier-float32": (calls.Call(calls.FOURIER), "float32")}
    known |= {name: (call, "bfloat16") for name, call in (calls.activations() | variants).items()}
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="CALL", help="print only these, such as mish or raf-scaled"
    )
    parser.add_argument(
        "--targets",
        nargs="*",
        choices=[target for target in triton_code.TARGETS if target != H100],
        help=f"what else Triton compiles for (default: {' '.join(OTHER_TARGETS)})",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"CALL must be among {', '.join(known)}, got {', '.join(unknown)}")
    if not shutil.which("nvcc"):
        parser.error("nvcc is not on PATH")

    others = OTHER_TARGETS if options.targets is None else options.targets
    found = _compile({name: known[name] for name in options.names or known}, [H100, *others])
    defaults = [name for name in found if name not in variants]
    tables = [
        _h100_table("Activations", found, defaults),
        _h100_table("Other settings", found, [name for name in found if name in variants]),
        _short_table(f"CUDA in float32 on {H100}", found, [CUDA_FLOAT32], slice(1, None)),
        _short_table("Triton on other GPUs", found, others, slice(1, 4)),
    ]
    nvcc = re.findall(
        r"release ([\d.]+)", subprocess.check_output(["nvcc", "--version"], text=True)
    )
    parts = [INTRODUCTION.format(nvcc=nvcc[0], triton=metadata.version("triton"))]
    text = "\n\n".join(parts + [markdown(table) for table in tables if table.rows]) + "\n"
    print(text)
    if not options.names and options.targets is None:  # A narrower run spares the full table.
        RESULT.parent.mkdir(exist_ok=True)
        RESULT.write_text(text, encoding="utf-8")
        print(f"Wrote {RESULT}")
    problems = [fault for name in defaults for fault in faults(name, found[name])]
    print(*problems, sep="\n", file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
