"""A block with `recompute`, as one operator each way.

A compiler that saw its products would keep the hidden tensors after all, and its tiles would tie
the graph to one size.
"""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.ops import registered
from fourier_act.ops.blocks import passes
from fourier_act.ops.blocks.autocast import without_autocast
from fourier_act.ops.blocks.plan import BlockCall, Form, Plan, make_plan, products_of
from fourier_act.ops.blocks.products import TABLE, Tensors, X

# A block's tensors and its form, as an operator's schema has them.
OPERANDS = ["Tensor?[] tensors", "int[] counts", "float[] terms"]
_ARGUMENTS = ", ".join([*OPERANDS, registered.SETTINGS])


def encoded(form: Form) -> tuple[list[int], list[float]]:
    """Each projection's number of terms, or -1, and the numbers of all terms."""
    counts = [-1 if terms is None else len(terms) for terms in form]
    return counts, [number for terms in form for term in terms or () for number in term]


def decoded(counts: list[int], numbers: list[float]) -> Form:
    terms = zip(numbers[::2], numbers[1::2], strict=True)
    first, up, last = (None if count < 0 else tuple(islice(terms, count)) for count in counts)
    return first, up, last


def _arguments(plan: Plan, tensors: Tensors) -> tuple[Any, ...]:
    return list(tensors), *encoded(plan.call.form), plan.backend.name, *plan.call.op


def forward(plan: Plan, tensors: Tensors) -> Tensor:
    output: Tensor = torch.ops.fourier_act.block_forward(*_arguments(plan, tensors))
    return output


def backward(plan: Plan, tensors: Tensors, grad: Tensor) -> list[Any]:
    needs = plan.call.needs
    found = iter(
        torch.ops.fourier_act.block_backward(grad, list(needs), *_arguments(plan, tensors))
    )
    return [next(found) if needed else None for needed in needs]


def _plan(
    needs: Tensors, tensors: Tensors, counts: list[int], terms: list[float], *settings: Any
) -> Plan:
    """Each tile goes by way of the registered operators, which check it."""
    name, op = registered.unpack(settings)
    call = BlockCall(op, decoded(counts, terms), tuple(needs), recompute=True, is_hooked=False)
    return make_plan(registered.Registered(name), call, tensors)


def _forward(tensors: Tensors, *rest: Any) -> Tensor:
    with torch.no_grad(), without_autocast(tensors[X]):
        return passes.forward(_plan((), tensors, *rest), tensors).contiguous()


def _backward(grad: Tensor, needs: list[bool], tensors: Tensors, *rest: Any) -> list[Tensor]:
    with torch.no_grad(), without_autocast(grad):
        found = passes.backward(_plan(needs, tensors, *rest), tensors, grad, [])
    shapes = _backward_shapes(grad.to("meta"), needs, tensors)
    return [
        each.to(like.dtype).contiguous()
        for each, like in zip([each for each in found if each is not None], shapes, strict=True)
    ]


def _forward_shape(tensors: Tensors, counts: list[int], terms: list[float], *_: Any) -> Tensor:
    last = products_of(decoded(counts, terms))[-1]
    output: Tensor = tensors[X].new_empty((*tensors[X].shape[:-1], tensors[last.at].shape[0]))
    return output


def _backward_shapes(grad: Tensor, needs: list[bool], tensors: Tensors, *_: Any) -> list[Tensor]:
    return [
        grad.new_empty(
            grad.shape[-1:] if each is None else each.shape,  # The last bias is not kept.
            dtype=COMPUTE_DTYPE[grad.dtype] if at == TABLE else grad.dtype,
        )
        for at, each in enumerate(tensors)
        if needs[at]
    ]


registered.register("block_forward", f"({_ARGUMENTS}) -> Tensor", _forward, _forward_shape)
registered.register(
    "block_backward",
    f"(Tensor grad, bool[] needs, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _backward_shapes,
)
