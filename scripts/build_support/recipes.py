"""The commands that make each library. They run in a folder that holds generated_functors.h.

CFLAGS, CXXFLAGS and Python's own flags are not read: -march=native would tie the baseline kernels
to one processor, and -ffast-math would change their results.
"""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from build_support import architectures
from build_support.tools import NotBuilt, query
from fourier_act import toolchain

LIBRARY = "library.so"
NVCC_FLAGS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"]
NVCC_FLAGS += ["-Xfatbin=-compress-all"]  # or each architecture adds over 20 MB
NVCC_VARIABLES = ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class Recipe(NamedTuple):
    compile: list[list[str]]
    link: list[str]
    context: str  # What else decides the result, such as the compiler's version.


def cpu() -> Recipe:
    compiler = _command("CXX") or [shutil.which("c++") or ""]
    if not compiler[0]:
        raise NotBuilt("no C++ compiler was found (install GCC or Clang, or set CXX)")
    machine = query(*compiler, "-dumpmachine").partition("-")[0]
    target = toolchain.CSRC / "cpu" / "target.cpp"
    units = {name: [*flags, str(target)] for name, flags in toolchain.cpu_targets(machine).items()}
    units["binding"] = _binding("cpu.cpp")
    link = [*compiler, "-shared"]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]  # Python's symbols come from the process.
    return _recipe(
        [*compiler, *toolchain.COMPILE_FLAGS], units, link, query(*compiler, "--version")
    )


def cuda() -> Recipe:
    enabled = os.environ.get("FOURIER_ACT_BUILD_CUDA") or "1"
    if enabled not in ("0", "1"):
        raise ValueError(f"FOURIER_ACT_BUILD_CUDA must be 0 or 1, got {enabled!r}")
    if enabled == "0":
        raise NotBuilt("FOURIER_ACT_BUILD_CUDA was 0")
    nvcc = _find_nvcc()
    context = query(*nvcc, "--version") + repr([os.environ.get(name) for name in NVCC_VARIABLES])
    gencode = _gencode_flags(nvcc)
    # nvcc takes a bare program as its host compiler, so not "ccache g++".
    if len(host := _command("CXX")) == 1 and not os.environ.get("NVCC_CCBIN"):
        nvcc += ["-ccbin", *host]
    kernels = sorted((toolchain.CSRC / "cuda").glob("*.cu"))
    units = {path.stem: [*gencode, str(path)] for path in kernels}
    # backends/cuda.py names them when a GPU is not among them.
    codes = " ".join(flag.partition(",code=")[2] for flag in gencode)
    units["binding"] = [f'-DFA_ARCHITECTURES="{codes}"', *_binding("cuda.cpp")]
    link = [*nvcc, *gencode, "-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL"]
    return _recipe([*nvcc, *NVCC_FLAGS], units, link, context)


def _recipe(
    compiler: list[str], units: dict[str, list[str]], link: list[str], context: str
) -> Recipe:
    common = [*compiler, f"-I{toolchain.CSRC}", "-I.", "-c"]
    return Recipe(
        [[*common, *arguments, "-o", f"{name}.o"] for name, arguments in units.items()],
        [*link, *(f"{name}.o" for name in units), "-o", LIBRARY],
        context,
    )


def _binding(name: str) -> list[str]:
    return [
        *(f"-I{sysconfig.get_path(kind)}" for kind in ("include", "platinclude")),
        f'-DFA_SOURCE_HASH="{toolchain.source_hash()}"',
        str(toolchain.CSRC / "bindings" / name),
    ]


def _command(variable: str) -> list[str]:
    words = shlex.split(os.environ.get(variable, ""))
    if words and os.sep in words[0]:
        words[0] = os.path.abspath(words[0])  # It will run in another folder.
    return words


def _find_nvcc() -> list[str]:
    """Only the program is looked for. It may be a wrapper, and finds its own toolkit."""
    if chosen := _command("CUDACXX"):
        return chosen
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    named = [str(Path(home, "bin", "nvcc")) for home in homes]
    for candidate in [*named, "nvcc", "/usr/local/cuda/bin/nvcc"]:
        if found := shutil.which(candidate):
            return [os.path.abspath(found)]
    raise NotBuilt("nvcc was not found (put it on PATH, or set CUDA_HOME)")


def _gencode_flags(nvcc: list[str]) -> list[str]:
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if wanted.lower() in ("", "native", "auto"):
        wanted = _installed_gpus()
    listed = query(*nvcc, "--list-gpu-arch")
    known = [int(number) for number in re.findall(r"compute_(\d+)", listed)]
    if wanted:
        flags = architectures.gencode_flags(architectures.parse(wanted), known)
    else:
        flags, wanted = architectures.usual_flags(known), str(architectures.USUAL)
    if not flags:
        raise NotBuilt(f"{nvcc[0]} compiles for none of the architectures {wanted}")
    return flags


def _installed_gpus() -> str:
    try:
        answer = query("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except NotBuilt:
        return ""
    capabilities = sorted(set(re.findall(r"^\d+\.\d$", answer, re.MULTILINE)), key=float)
    return " ".join(capabilities) + "+PTX" if capabilities else ""
