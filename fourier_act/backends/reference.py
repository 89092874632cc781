"""The plain formula as a backend: on any device, in float64 where the device has it."""

import torch
from torch import Tensor

from fourier_act.backends.interface import Backend
from fourier_act.contract.checks import check_memory
from fourier_act.contract.formulas import plain
from fourier_act.contract.op import COMPUTE_DTYPE, Gradients, Op, Wanted
from fourier_act.contract.results import empty_output, laid_out


def _widen(tensor: Tensor) -> Tensor:
    has_float64 = tensor.device.type in ("cpu", "cuda")
    return tensor.detach().to(torch.float64 if has_float64 else COMPUTE_DTYPE[tensor.dtype])


def _widen_optional(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else _widen(tensor) for tensor in tensors]


def _check(first: Tensor, *others: Tensor | None) -> None:
    if first.is_cpu or first.is_cuda:  # Elsewhere, as on XLA, a sound tensor may have no address.
        check_memory(first, *others)


class Reference:
    name = "reference"

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        _check(x, table, up, seed)
        table, up = _widen_optional(table, up)
        return empty_output(op, x).copy_(plain.forward(op, _widen(x), table, up, seed))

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
        _check(grad, x, table, up, seed)
        # A registered operator runs with autograd switched off, and this switches it on again.
        with torch.inference_mode(False), torch.no_grad():
            wide_table, up = _widen_optional(table, up)
            found = plain.gradients(op, _widen(x), wide_table, up, seed, _widen(grad), wanted)
        return laid_out(op, x, table, found)


def load(device: torch.device, functor: str, dtype: torch.dtype) -> Backend:
    return Reference()
