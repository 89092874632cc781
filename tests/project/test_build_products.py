"""What the installed package loads, and the symbols of its libraries."""

import ctypes
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import sysconfig

import pytest

from build_support import libraries, recipes, tools
from fourier_act import BackendUnavailable, toolchain
from fourier_act.backends import native

elf_only = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")

pytestmark = pytest.mark.slow


def symbols(path, *options):
    lines = tools.run(["nm", "--portability", *options, str(path)]).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines}


@pytest.fixture(params=["_cpu", "_cuda"])
def library(request):
    spec = importlib.util.find_spec(f"fourier_act.{request.param}")
    if spec is None and request.param == "_cuda":
        pytest.skip("the CUDA library was not built")
    assert spec, "the CPU library was not built"
    return spec.origin


@pytest.mark.parametrize("triton", ["installed", "absent"])
def test_importing_and_calling_load_nothing_heavy(triton):
    code = f"""
import sys
if {triton == "absent"}:
    sys.modules["triton"] = None
import torch
import fourier_act as fa
fa.FourierActivation.pretrained()(torch.ones(3, requires_grad=True)).sum().backward()
print(fa.backend_for("cpu"), *(name for name, module in sys.modules.items() if module))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    backend, *loaded = result.stdout.split()
    assert backend == "cpu"
    assert not {"sympy", "scipy", "pydantic", "yaml", "triton", "torch._dynamo"} & set(loaded)


def test_a_library_from_other_sources_is_refused(monkeypatch):
    monkeypatch.setattr(native.import_library("_cpu"), "source_hash", "0123456789abcdef")
    with pytest.raises(BackendUnavailable, match="built from other sources"):
        native.import_library("_cpu")


def test_a_source_folder_without_libraries_is_explained():
    with pytest.raises(BackendUnavailable, match=r"source folder .* pip install -e"):
        native.import_library("_never_built")


@elf_only
@pytest.mark.unsampled
def test_each_target_shares_only_its_entry_point():
    """The linker merges weak symbols, and could hand baseline code an AVX-512 copy."""
    # After an editable install, these are its objects, and nothing is compiled.
    objects = libraries.build("fourier_act._cpu", recipes.cpu(), tools.job_count())
    for name in toolchain.cpu_targets():
        exported = symbols(objects / f"{name}.o", "--defined-only", "--extern-only")
        assert exported == {f"fa_find_{name}"}


@elf_only
def test_only_the_stable_abi_is_imported(library):
    python = {name for name in symbols(library, "-D", "--undefined-only") if re.match("_?Py", name)}
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    limited_api = subprocess.run(
        [*compiler, f"-I{sysconfig.get_path('include')}", "-E", "-x", "c++", "-"],
        input="#define Py_LIMITED_API 0x030A0000\n#include <Python.h>\n",
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert python
    assert python <= set(re.findall(r"\w+", limited_api))


@elf_only
def test_no_torch_or_cuda_library_is_linked(library):
    needed = re.findall(r"NEEDED.*\[(.*)\]", tools.run(["readelf", "--dynamic", library]))
    assert needed
    assert not [name for name in needed if re.search("torch|c10|cuda|omp|python", name)]
    ctypes.CDLL(library)  # Binds every symbol now, so none may be missing.
