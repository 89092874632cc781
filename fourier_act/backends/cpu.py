"""The fused CPU kernels, on PyTorch's threads."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

from fourier_act import backends
from fourier_act.backends import cpu_compiler, native
from fourier_act.backends.interface import Backend, BackendUnavailable
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract import private


@cache
def _library() -> ModuleType:
    library = native.import_library("_cpu")
    try:
        # A handle to torch's extension also finds the symbols of the libraries that it links.
        parallel_for = ctypes.CDLL(private.native_library()).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise BackendUnavailable(f"PyTorch's thread pool was not found: {error}") from error
    library.set_parallel_for(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    return library


def instruction_sets() -> tuple[str, ...]:
    """Those that this machine can run, the best last."""
    return tuple(_library().instruction_sets())


def instruction_set() -> str:
    """The one in use."""
    return str(_library().instruction_set())


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Run the whole process on another instruction set, for tests and benchmarks."""
    if name not in instruction_sets():
        raise ValueError(f"name must be one of {', '.join(instruction_sets())}, got {name!r}")
    previous = instruction_set()
    _set_instruction_set(name)
    try:
        yield
    finally:
        _set_instruction_set(previous)


def _set_instruction_set(name: str) -> None:
    _library().set_instruction_set(name)
    backends.forget_choices()  # A user's activation may have a kernel for one and not for another.


def _target(dtype: torch.dtype) -> str:
    """The one that csrc/bindings/cpu.cpp asks for."""
    target = str(_library().float32_target())
    if dtype is not torch.float64:
        return target
    return "float64" if target == "baseline" else f"float64_{target}"


def _fused(run: Callable[..., None]) -> Backend:
    return KernelBackend("cpu", run, run, strided_rows=True, interleaves=True)


def load(device: torch.device, functor: str, dtype: torch.dtype) -> Backend:
    if device.type != "cpu":
        raise BackendUnavailable(f"it takes CPU tensors, and x is on {device}")
    library = _library()
    if functor not in FUNCTORS or FUNCTORS[functor].definition.built_in:
        return _fused(library.run)

    def entry(target: str) -> int:
        return cpu_compiler.entry_point(FUNCTORS[functor], target)

    def run(*arguments: object) -> None:
        library.run_with(entry, *arguments)

    entry(_target(dtype))  # so that a missing compiler is found out now
    return _fused(run)
