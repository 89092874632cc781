"""Loads a GPU backend through its own `load`, on a machine with no GPU."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from fourier_act import backends
from fourier_act.contract import private
from ptx.device import DEVICE


@contextmanager
def gpu_in_sight():
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device=nullcontext),
        mock.patch.object(torch.version, "hip", None),
    ):
        yield


@contextmanager
def taking_cpu_tensors(backend, preparation=nullcontext):
    """Within this, that module's backend runs CPU tensors on the interpreter.

    `preparation()` is a context for its `load`.
    """

    def load(device, functor, dtype, load=backend.load):
        if device.type != "cpu":
            return load(device, functor, dtype)
        enter = leave = current_stream = lambda index: 0
        with (
            preparation(),
            gpu_in_sight(),
            mock.patch.object(private, "cuda_calls", return_value=(enter, leave, current_stream)),
        ):
            return DEVICE.serving(load(torch.device("cuda", 0), functor, dtype))

    with mock.patch.object(backend, "load", load):
        try:
            yield
        finally:
            backends.forget_choices()
