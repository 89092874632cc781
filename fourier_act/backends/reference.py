"""The plain formula as a backend: on any device, in float64 where the device has it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fourier_act.backends.interface import Backend
from fourier_act.contract.formulas import plain
from fourier_act.contract.op import COMPUTE_DTYPE, Gradients, Op, Wanted


def _widen(tensor: Tensor) -> Tensor:
    has_float64 = tensor.device.type in ("cpu", "cuda")
    return tensor.detach().to(torch.float64 if has_float64 else COMPUTE_DTYPE[tensor.dtype])


def _widen_optional(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else _widen(tensor) for tensor in tensors]


def _narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


@contextmanager
def _autograd_available() -> Iterator[None]:
    """A registered operator runs with autograd switched off, and this backward needs it."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.no_grad(),
    ):
        yield


class Reference:
    name = "reference"

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        table, up = _widen_optional(table, up)
        return _narrow(plain.forward(op, _widen(x), table, up, seed), x.dtype)

    def backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients:
        with _autograd_available():
            table, up = _widen_optional(table, up)
            found = plain.gradients(op, _widen(x), table, up, seed, _widen(grad), wanted)
        compute = COMPUTE_DTYPE[x.dtype]
        dtypes = (x.dtype, compute, x.dtype, x.dtype, compute, compute)
        return Gradients(
            *[None if t is None else _narrow(t, to) for t, to in zip(found, dtypes, strict=True)]
        )


def load(device: torch.device, functor: str) -> Backend:
    return Reference()
