"""What a backend provides. Each backend module has `load(device, functor, dtype)`."""

from typing import Protocol

from torch import Tensor

from fourier_act.contract.op import Gradients, Op, Wanted


class BackendUnavailable(RuntimeError):
    """A backend cannot run here. The message says why."""


class Backend(Protocol):
    """Takes checked operands of any strides, and returns new tensors in x's order of axes."""

    @property
    def name(self) -> str: ...

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor: ...

    def backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients: ...
