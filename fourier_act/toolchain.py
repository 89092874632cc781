"""How the CPU kernels are compiled: by the build, and at run time for users' own activations.

This imports only the standard library, so the build can read it without torch.
"""

import hashlib
import platform
from pathlib import Path

PACKAGE = Path(__file__).parent
# An installed package holds a copy of the C++ sources; a checkout has them beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# Never -march=native, so that one binary runs anywhere, nor -ffast-math, which drops NaN.
COMPILE_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fno-tree-slp-vectorize",  # the code is vectorised by hand, and this pass crashes GCC 12 on it
    "-Wno-psabi",
]

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
_X86_TARGETS = {
    "avx2": _AVX2,
    "avx512": _AVX512,
    "float64_avx2": [*_AVX2, "-DFA_FLOAT64"],
    "float64_avx512": [*_AVX512, "-DFA_FLOAT64"],
}


def cpu_targets(machine: str = platform.machine()) -> dict[str, list[str]]:
    """csrc/cpu/target.cpp is compiled once for each of these, with these further flags."""
    targets = {"float64": ["-DFA_FLOAT64"], "baseline": []}
    if machine.lower() in ("x86_64", "amd64"):
        targets |= _X86_TARGETS
    return {name: [f"-DFA_ENTRY=fa_find_{name}", *flags] for name, flags in targets.items()}


def source_hash() -> str:
    """Of everything that the native libraries are made from, to catch a stale build."""
    sources = [path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    sources = sorted(sources, key=lambda path: path.relative_to(CSRC).as_posix())
    formulas = ("definitions.py", "variants.py", "primitives.py")
    sources += [PACKAGE / "catalogue" / name for name in formulas]
    sources += [PACKAGE / "codegen" / name for name in ("symbolic.py", "derive.py", "cpp.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
