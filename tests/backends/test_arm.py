"""The CPU kernels, cross-compiled for AArch64: they vectorise, and keep their promises in qemu."""

import ctypes
import re
import shutil
import subprocess
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
from backends.test_cpu_arithmetic import *  # noqa: F403
from backends.test_cpu_kernels import (
    test_every_result_matches_the_reference as matches_the_reference,
)
from promises.test_accuracy import *  # noqa: F403  (these tests run again here)
from promises.test_extremes import *  # noqa: F403
from promises.test_tails import *  # noqa: F403
from support.backends import forgetting_calls

from fourier_act import _cpu, backends, toolchain
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.codegen.cpp import functors_header

del test_the_plain_formula_far_out_in_float32  # noqa: F821  (it runs no kernel)

COMPILER, QEMU, BRIDGE = (
    "aarch64-linux-gnu-g++",
    "qemu-aarch64",
    Path(__file__).parent / "arm_bridge.cpp",
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)), reason=f"needs {COMPILER} and {QEMU}"
    ),
    pytest.mark.xdist_group("arm"),  # so that it is compiled once
    pytest.mark.parametrize("kernels", ["cpu"], indirect=True),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    built_in = [functor for functor in FUNCTORS.values() if functor.definition.built_in]
    (folder / "generated_functors.h").write_text(functors_header(built_in), encoding="utf-8")

    def compile_(compiler, *arguments):
        subprocess.run([compiler, f"-I{toolchain.CSRC}", "-I.", *arguments], cwd=folder, check=True)

    targets = toolchain.cpu_targets("aarch64")
    for name, flags in targets.items():
        source = toolchain.CSRC / "cpu" / "target.cpp"
        compile_(COMPILER, *toolchain.COMPILE_FLAGS, *flags, "-c", source, "-o", f"{name}.o")
    compile_(COMPILER, "-static", BRIDGE, *(f"{name}.o" for name in targets), "-o", "kernels")
    compile_("c++", "-shared", "-fPIC", BRIDGE, "-o", "bridge.so")
    return folder


@pytest.fixture(scope="module")
def arm(folder):
    bridge, pipe = ctypes.CDLL(str(folder / "bridge.so")), subprocess.PIPE
    with subprocess.Popen([QEMU, folder / "kernels"], stdin=pipe, stdout=pipe) as qemu:
        bridge.start((ctypes.c_int * 2)(qemu.stdin.fileno(), qemu.stdout.fileno()))
        run = partial(_cpu.run_with, lambda _: ctypes.cast(bridge.find, ctypes.c_void_p).value)
        yield KernelBackend("cpu", run, run)


@pytest.fixture(autouse=True)
def _on_arm(arm):
    """In place of the CPU backend, however that is asked for."""
    load = backends.load

    def load_arm(name, *arguments):
        return arm if name == "cpu" else load(name, *arguments)

    with mock.patch.multiple(backends, load=load_arm, _resolve=cache(load_arm)), forgetting_calls():
        yield


def test_every_walk_matches_the_reference(kernels):
    with backends.use_backend("reference"):  # which it may then call, beside the Arm kernels
        matches_the_reference("baseline")


@pytest.mark.parametrize(("target", "lanes"), [("baseline", "4s"), ("float64", "2d")])
def test_every_loop_computes_on_vectors(kernels, folder, target, lanes):
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", folder / f"{target}.o"]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    loops = [each for each in functions if re.match(r".*(forward|backward)_loop<", each)]
    assert len(loops) >= 2 * len([f for f in FUNCTORS.values() if f.definition.built_in])
    for loop in loops:
        on_vectors = len(re.findall(rf"\tf\w+\tv\d+\.{lanes}", loop))
        on_scalars = len(re.findall(r"\tf(?:add|sub|mul|div|n?madd|n?msub|cmpe?)\t[sd]\d", loop))
        assert on_scalars <= on_vectors / 4, loop.partition("\n")[0]
