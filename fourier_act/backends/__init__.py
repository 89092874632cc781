"""The four backends, and the choice between them."""

import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

from fourier_act.backends import known
from fourier_act.backends.interface import Backend, BackendUnavailable
from fourier_act.contract.op import Op

__all__ = ["BACKENDS", "Backend", "BackendUnavailable", "backend_for", "load", "use_backend"]

BACKENDS = ("reference", "cpu", "triton", "cuda")
# The fused backends of each device type, in order of preference.
PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


class _Request(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which torch 2.11's compiler would read in its place.
        self.name = ""


requested = _Request()


def _check_name(name: str) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend name must be one of {', '.join(BACKENDS)}, got {name!r}")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's activations on one backend, which raises an error if it cannot."""
    _check_name(name)
    previous, requested.name = requested.name, name
    try:
        # A GPU's backward pass would move to autograd's own thread, and a checkpoint would run the
        # activation again there, on the default backend.
        traced = torch.compiler.is_compiling()
        with nullcontext() if traced else torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        requested.name = previous


def load(
    name: str,
    device: torch.device | str,
    functor: str = "fourier",
    dtype: torch.dtype = torch.float32,
) -> Backend:
    """The named backend, ready to run `functor` on `device`; or BackendUnavailable with why not."""
    _check_name(name)
    try:
        module = importlib.import_module(f"fourier_act.backends.{name}")
        backend: Backend = module.load(torch.device(device), functor, dtype)
    except BackendUnavailable as reason:
        raise BackendUnavailable(f"the {name} backend is unavailable: {reason}") from reason
    return backend


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@cache
def _resolve(name: str, device: torch.device, functor: str, dtype: torch.dtype) -> Backend:
    if name:
        return load(name, device, functor, dtype)
    reasons = []
    for candidate in PREFERRED.get(device.type, ()):
        try:
            return load(candidate, device, functor, dtype)
        except BackendUnavailable as reason:
            reasons.append(str(reason))
    if reasons:
        _warn_once(f"fourier_act runs the plain, slower formula because {'; '.join(reasons)}")
    return load("reference", device, functor, dtype)


def forget_choices() -> None:
    _resolve.cache_clear()
    known.CALLS.clear()


def choose(name: str, op: Op, x: Tensor) -> Backend:
    return _resolve(name, x.device, op.functor, x.dtype)


def backend_for(device: torch.device | str) -> str:
    """The name of the backend that the built-in activations run on, for tensors on `device`."""
    return choose(requested.name, Op("fourier"), torch.empty(0, device=device)).name
