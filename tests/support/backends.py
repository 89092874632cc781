"""Runs a test on one backend, and makes sure that it is that backend which ran."""

import dataclasses
import importlib.util
import os
import shutil
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from ptx import cuda_backend, triton_backend
from ptx.build import Missing
from ptx.device import DEVICE

import fourier_act as fa
from fourier_act import backends
from fourier_act.backends import cuda, known
from fourier_act.backends.reference import Reference
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.formulas import plain
from fourier_act.contract.private import transforming

HAS_GPU = torch.cuda.is_available()
# Without a GPU, Triton's kernels run in its own interpreter, or compiled, on the PTX interpreter.
TRITON_ON_PTX = not HAS_GPU and os.environ.get("TRITON_INTERPRET") == "0"


class Target(NamedTuple):
    name: str
    instruction_set: str | None = None
    unfused: bool = False  # On the PTX interpreter, each product is rounded before it is added.

    @property
    def device(self):
        return torch.device("cuda" if HAS_GPU and self.name in ("triton", "cuda") else "cpu")

    @property
    def interpreted(self):
        """Whether it is Triton with no GPU, where a call or its compilation takes long."""
        return self.name == "triton" and not HAS_GPU

    @property
    def simulated(self):
        """Whether it is a GPU backend on the CPU, where each element takes long."""
        return self.name in ("triton", "cuda") and not HAS_GPU

    def __str__(self):
        return ".".join(filter(None, [self.name, self.instruction_set, "unfused" * self.unfused]))


def each_backend():
    return [Target(name) for name in backends.BACKENDS]


def each_fused_backend():
    return [target for target in each_backend() if target.name != "reference"]


def each_set_of_kernels():
    try:
        names = importlib.import_module("fourier_act.backends.cpu").instruction_sets()
    except (ImportError, fa.BackendUnavailable):
        return each_backend()  # whose CPU tests fail, and say why
    others = [target for target in each_backend() if target.name != "cpu"]
    return others + [Target("cpu", name) for name in names]


def each_unfused_backend():
    on_ptx = {"cuda": not HAS_GPU, "triton": TRITON_ON_PTX}
    return [Target(name, unfused=True) for name in on_ptx if on_ptx[name]]


@contextmanager
def loaded(target):
    """Makes the backend ready for tensors on `target.device`."""
    with ExitStack() as stack:
        with required(target):
            if target.name == "cuda":
                if not HAS_GPU:
                    stack.enter_context(cuda_backend.interpreting())
                stack.enter_context(_users_definitions_skipped())
            elif target.name == "triton" and TRITON_ON_PTX:
                stack.enter_context(triton_backend.interpreting())
            backends.load(target.name, torch.empty(0, device=target.device).device)
        yield


@contextmanager
def running_on(target):
    target = Target(target) if isinstance(target, str) else target
    with ExitStack() as stack:
        stack.enter_context(loaded(target))
        stack.enter_context(fa.use_backend(target.name))
        stack.enter_context(forgetting_calls())
        stack.enter_context(DEVICE.set(fuses=not target.unfused))
        if target.instruction_set:
            from fourier_act.backends import cpu

            stack.enter_context(cpu.use_instruction_set(target.instruction_set))
        if target.name != "reference":
            stack.enter_context(_plain_formula_forbidden(target))
        yield target


def _lacking(reason):
    """CI's machine has every tool, so there a skip would hide a fault."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must not skip this test", pytrace=False)
    pytest.skip(str(reason))


@contextmanager
def required(target):
    """Skips for what the machine lacks, and fails for what the build should have made."""
    if target.name == "triton" and importlib.util.find_spec("triton") is None:
        _lacking("Triton is not installed")
    try:
        yield
    except Missing as reason:
        _lacking(reason)
    except fa.BackendUnavailable as reason:
        if target.name == "cuda" and shutil.which("nvcc") is None:
            _lacking(f"there is no nvcc, and {reason}")
        message = f"{reason} (fourier_act is {fa.__path__[0]}; a checkout needs `pip install -e .`)"
        raise pytest.fail.Exception(message, pytrace=False) from None


def _users_definitions_skipped():
    """The CUDA library holds only the built-in activations."""

    def load(device, functor, dtype, load=cuda.load):
        if functor in FUNCTORS and not FUNCTORS[functor].definition.built_in:
            pytest.skip("on a GPU, a user's definition runs on Triton")
        return load(device, functor, dtype)

    return mock.patch.object(cuda, "load", load)


class PlainFormulaRan(AssertionError):
    pass


@contextmanager
def _plain_formula_forbidden(target):
    """Except where it belongs: higher orders, torch.func, export and `use_backend("reference")`."""
    evaluate, gradients = plain.evaluate, plain.gradients

    def guarded_evaluate(op, x, *rest):
        if not (backends.requested.name == "reference" or transforming() or x.is_meta):
            raise PlainFormulaRan(f"the plain formula of {op.functor} ran in place of {target}")
        return evaluate(op, x, *rest)

    def guarded_gradients(*arguments):
        if not torch.is_grad_enabled():
            return gradients(*arguments)
        with fa.use_backend("reference"):
            return gradients(*arguments)

    # This follows a forward pass that was allowed, but maybe after its block or on another thread.
    def reference_backward(*arguments, backward=Reference.backward):
        with fa.use_backend("reference"):
            return backward(*arguments)

    with (
        mock.patch.multiple(plain, evaluate=guarded_evaluate, gradients=guarded_gradients),
        mock.patch.object(Reference, "backward", reference_backward),
    ):
        yield


class KernelCall(NamedTuple):
    """A kernel's arguments, as docs/kernels.md names them."""

    op: tuple
    layout: tuple
    x: torch.Tensor
    table: torch.Tensor | None
    up: torch.Tensor | None
    seed: torch.Tensor | None
    output_or_grad: torch.Tensor
    dx: torch.Tensor | None = None
    dtable: torch.Tensor | None = None
    dup: torch.Tensor | None = None
    value: torch.Tensor | None = None
    dx_sums: torch.Tensor | None = None
    dup_sums: torch.Tensor | None = None


def forgetting_calls():
    """For a test that changes which backend is chosen: a known kind of call does not ask again."""
    return mock.patch.object(known, "CALLS", {})


@contextmanager
def kernel_calls():
    """A list of the calls of fused kernels, which still run."""
    calls, choose = [], backends.choose

    def recording(kernel):
        def record(*arguments):
            calls.append(KernelCall(*arguments))
            kernel(*arguments)

        return record

    def choose_recording(*arguments):
        fused = choose(*arguments)
        forward, backward = recording(fused.forward_kernel), recording(fused.backward_kernel)
        return dataclasses.replace(fused, forward_kernel=forward, backward_kernel=backward)

    with mock.patch.object(backends, "choose", choose_recording), forgetting_calls():
        yield calls
