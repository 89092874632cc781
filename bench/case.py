"""A case: the inputs, and the contenders that take turns on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fourier_act as fa
from bench import machine
from fourier_act.ops.blocks import onednn

COPY = "Copy"
DEFAULT_PRODUCTS = "default products"


@dataclass(eq=False)
class Contender:
    name: str
    module: nn.Module
    computes: str  # Contenders that give the same word here must give the same results.
    backend: str | None = None  # None for a peer
    compiled: bool = False
    moves: tuple[int, int] | None = None  # if not the case's
    optimizer: torch.optim.Optimizer | None = None
    overwrites: bool = False  # Its backward writes into its inputs.
    default_products: bool = False  # It keeps F.linear where a block would take oneDNN.

    @cached_property
    def call(self) -> Any:
        # With fullgraph, a graph break or the recompile limit is an error, not a return to eager.
        if self.compiled:
            return torch.compile(self.module, fullgraph=True, dynamic=False)
        return self.module

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        """In the order of their names, which twins share."""
        return [parameter for _, parameter in sorted(self.module.named_parameters())]

    @contextmanager
    def running(self) -> Iterator[None]:
        is_faster = onednn.IS_FASTER and not self.default_products
        with mock.patch.object(onednn, "IS_FASTER", is_faster), self._on_its_backend():
            yield

    @contextmanager
    def _on_its_backend(self) -> Iterator[None]:
        # Where the default is this backend, time the default: that is what users call.
        if not self.backend or self.backend == fa.backend_for(machine.DEVICE):
            yield
            return
        # Backward goes to autograd's thread for the GPU, as it does for the others.
        with fa.use_backend(self.backend), torch.autograd.set_multithreading_enabled(True):
            yield

    def __str__(self) -> str:
        return f"{self.name} ({self.backend})" if self.backend else self.name


@dataclass
class Case:
    contenders: list[Contender]
    inputs: tuple[Tensor, ...]
    upstream: Tensor
    dtype: torch.dtype
    elements: int  # in one full-size tensor, the unit of `moves` and of tensors kept
    moves: tuple[int, int] | None = None  # tensors that forward and backward must read or write
    random: bool = False  # whether there is dropout or noise
    host_bound: bool = False  # whether a GPU would wait for launches, so that the host is timed
    whole_model: bool = False
    counted: bool = False  # whether to count its operators, and the bytes that they move
    fewest_rounds: int = 7

    def inputs_for(self, contender: Contender) -> tuple[Tensor, ...]:
        if not contender.overwrites:
            return self.inputs
        return tuple(each.detach().clone().requires_grad_() for each in self.inputs)

    def clear_gradients(self, contender: Contender) -> None:
        for leaf in (*self.inputs, *contender.parameters):
            leaf.grad = None


def ours(name: str, module: nn.Module, computes: str, **more: Any) -> list[Contender]:
    """The module on each fused backend."""
    return [Contender(name, module, computes, on, **more) for on in machine.fused_backends()]


def compiled(name: str) -> str:
    return f"{name}, compiled"


def peers(name: str, module: nn.Module, computes: str) -> list[Contender]:
    """The module as it is, and under torch.compile."""
    return [
        Contender(name, module, computes),
        Contender(compiled(name), module, computes, compiled=True),
    ]


class _Copy(nn.Module):
    """Backward is a copy too: autograd clones an upstream gradient that others still hold."""

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


def copying() -> Contender:
    return Contender(COPY, _Copy(), "copy", moves=(2, 2))


def normal(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, device=machine.DEVICE, dtype=dtype)


def elementwise(
    contenders: list[Contender], shape: tuple[int, ...], dtype: torch.dtype, random: bool = False
) -> Case:
    x = normal(shape, dtype).requires_grad_()
    return Case(contenders, (x,), normal(shape, dtype), dtype, x.numel(), (2, 3), random)
