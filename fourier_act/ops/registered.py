"""The two registered operators, through which compilers and tracers see the fused kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourier_act import backends
from fourier_act.backends import known
from fourier_act.contract.checks import check_backward, check_call
from fourier_act.contract.op import Gradients, Op, Wanted
from fourier_act.contract.results import empty_gradients, empty_output

_TENSORS = "Tensor x, Tensor? table, Tensor? up, Tensor? seed"
# The backend's name ("" for the default), then the fields of Op.
SETTINGS = (
    "str backend, str functor, int[] sizes, float[] constants, int axis, int rows, "
    "float centering, float dropout, int packed=0, int first=0, float[] clamp=[]"
)


def unpack(settings: tuple[Any, ...]) -> tuple[str, Op]:
    fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in settings[1:]]
    return settings[0], Op(*fields)


def _checked_forward(x: Tensor, table: Any, up: Any, seed: Any, *settings: Any) -> tuple[str, Op]:
    backend, op = unpack(settings)
    check_call(op, x, table, up, seed)
    return backend, op


def _checked_backward(
    x: Tensor, table: Any, up: Any, seed: Any, grad: Tensor, flags: list[bool], *settings: Any
) -> tuple[str, Op, Wanted]:
    backend, op = _checked_forward(x, table, up, seed, *settings)
    if len(flags) != len(Wanted._fields):
        raise ValueError(f"wanted must hold one flag for each of {Wanted._fields}, got {flags}")
    wanted = Wanted(*flags)
    check_backward(op, x, table, up, grad, wanted)
    return backend, op, wanted


def _checked_once(check: Callable[..., Any], tensors: tuple[Any, ...], settings: Any) -> Any:
    """A graph makes the same calls at every run."""
    kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    key = (*kinds, *[tuple(each) if type(each) is list else each for each in settings])
    return known.CALLS.get(key) or known.remember(key, check(*tensors, *settings))


def _forward(x: Tensor, table: Any, up: Any, seed: Any, *settings: Any) -> Tensor:
    backend, op = _checked_once(_checked_forward, (x, table, up, seed), settings)
    return backends.choose(backend, op, x).forward(op, x, table, up, seed)


def _backward(x: Tensor, table: Any, up: Any, seed: Any, grad: Tensor, *rest: Any) -> list[Tensor]:
    backend, op, wanted = _checked_once(_checked_backward, (x, table, up, seed, grad), rest)
    results = backends.choose(backend, op, x).backward(op, x, table, up, seed, grad, wanted)
    return [result for result in results if result is not None]


# These check too: one meta tensor among real ones sends the call here.
def _forward_shape(x: Tensor, *rest: Any) -> Tensor:
    return empty_output(_checked_forward(x, *rest)[1], x)


def _backward_shapes(x: Tensor, table: Any, *rest: Any) -> list[Tensor]:
    _, op, wanted = _checked_backward(x, table, *rest)
    return [result for result in empty_gradients(op, x, table, wanted) if result is not None]


def register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    torch.library.define(f"fourier_act::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"fourier_act::{name}", "CompositeExplicitAutograd", real)
    torch.library.register_fake(f"fourier_act::{name}", fake)


register("forward", f"({_TENSORS}, {SETTINGS}) -> Tensor", _forward, _forward_shape)
register(
    "backward",
    f"({_TENSORS}, Tensor grad, bool[6] wanted, {SETTINGS}) -> Tensor[]",
    _backward,
    _backward_shapes,
)


class Registered:
    """A backend, called by way of the registered operators."""

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(
        self, op: Op, x: Tensor, table: Tensor | None, up: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        output: Tensor = torch.ops.fourier_act.forward(x, table, up, seed, self.name, *op)
        return output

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
        flags = list(wanted)
        found = torch.ops.fourier_act.backward(x, table, up, seed, grad, flags, self.name, *op)
        results = iter(found)
        return Gradients(*[next(results) if flag else None for flag in flags])
