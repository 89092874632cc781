"""Calls on a stand-in that are no step of the formula, or that are one in another form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fourier_act.fuser.errors import CannotFuse, Misfit, no_kernel_has
from fourier_act.fuser.programs import Step
from fourier_act.fuser.tape import Call, Held, StandIn, Tape


def _ask_shape(tape: Tape, call: Call) -> Any:
    arguments = [each.places if type(each) is StandIn else each for each in call.arguments]
    return call.function(*arguments, **call.keywords)


def _ask_type(tape: Tape, call: Call) -> Any:
    arguments = [
        torch.empty(0, dtype=each.held.dtype, device=tape.x.device)
        if type(each) is StandIn
        else each
        for each in call.arguments
    ]
    return call.function(*arguments, **call.keywords)


def _permute(tape: Tape, call: Call) -> StandIn:
    tape.check_grad_mode(call.name)
    return tape.stand_in(call.arguments[0].held, _ask_shape(tape, call))


def _reshape(tape: Tape, call: Call) -> Any:
    source, places = call.arguments[0], _ask_shape(tape, call)
    if type(source) is not StandIn:
        return places
    tape.check_grad_mode(call.name)
    if any(isinstance(each, torch.dtype) for each in (*call.arguments, *call.keywords.values())):
        raise CannotFuse("it reads its input's bits, with view")
    if places.shape == source.places.shape:
        return tape.stand_in(source.held, source.places)
    # A copy would decide the output's layout, and hide where each element came from.
    if not (tape.x.is_contiguous and source.places.is_contiguous()):
        raise Misfit(f"it calls {call.name} on a tensor that is not contiguous")
    return tape.stand_in(source.held, places)


def _contiguous(tape: Tape, call: Call) -> Any:
    source = call.arguments[0]
    if call.keywords or not tape.x.is_contiguous:
        raise Misfit("it changes its input's layout, with contiguous")
    return source if source.places.is_contiguous() else source.clone()


def _cast(tape: Tape, call: Call) -> Any:
    name, source, cast = call.name, call.arguments[0], _ask_type(tape, call)
    if type(source) is not StandIn:
        return cast
    tape.check_grad_mode(name)
    if not isinstance(cast, Tensor) or cast.device != tape.x.device:
        raise no_kernel_has(name)
    if call.keywords.keys() & {"copy", "memory_format"}:
        raise CannotFuse(f"it copies its input, with {name}")
    if cast.dtype is source.held.dtype:
        return source
    if not cast.is_floating_point():
        raise CannotFuse(f"it casts to {cast.dtype}, with {name}")
    value = source.held.value
    if source.held.dtype.is_floating_point:
        tape.allow(name, cast.dtype)
    else:
        value = tape.add(Step("positive", Tensor.float, (value,), ()))
    return tape.stand_in(Held(value, cast.dtype), source.places)


def _has_more_tensors(call: Call) -> bool:
    given = (*call.arguments, *call.keywords.values())
    return any(isinstance(each, Tensor) for each in given[1:])


def _extreme(tape: Tape, call: Call) -> StandIn:
    if not _has_more_tensors(call):
        raise no_kernel_has(f"{call.name} over an axis")
    return tape.record(call._replace(name=f"{call.name}imum"))


def _clamp(tape: Tape, call: Call) -> StandIn:
    return tape.record(call._replace(name=call.name + " by tensors" * _has_more_tensors(call)))


def _where(tape: Tape, call: Call) -> StandIn:
    if call.function is not torch.where:  # The method takes the condition second.
        value, condition, *other = call.arguments
        call = call._replace(function=torch.where, arguments=(condition, value, *other))
    return tape.record(call)


def _broadcast_prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, weight * x)


def _prelu(tape: Tape, call: Call) -> StandIn:
    x, weight = [*call.arguments, *call.keywords.values()]
    if tape.autocast() is not None or weight.dtype is not x.dtype:
        raise Misfit("it calls prelu on mixed dtypes")
    weight = weight.reshape([-1, *[1] * (x.dim() - 2)] if x.dim() > 1 else [])
    return tape.record(Call(call.name, False, _broadcast_prelu, (x, weight), {}))


def _expand_as(tape: Tape, call: Call) -> StandIn:
    value, like = call.arguments
    if type(value) is StandIn or not 0 < value.dim() <= like.dim():
        raise no_kernel_has(call.name)
    return tape.record(Call("positive", False, torch.positive, (value,), {}), like.places)


_NAMES: dict[Callable[[Tape, Call], Any], str] = {
    _ask_shape: "shape size dim ndim numel len",
    _ask_type: "dtype device layout is_cuda is_cpu is_meta is_floating_point is_complex is_nested "
    "is_sparse new_tensor new_zeros new_ones new_full",
    _permute: "transpose permute movedim moveaxis swapaxes t T mT",
    _reshape: "reshape reshape_as view view_as flatten unflatten squeeze unsqueeze",
    _contiguous: "contiguous",
    _cast: "to type type_as float double half bfloat16",
    _extreme: "max min",
    _clamp: "clamp clamp_min clamp_max",
    _where: "where",
    _prelu: "prelu",
    _expand_as: "expand_as",
}
_HANDLERS = {name: handler for handler, names in _NAMES.items() for name in names.split()}


def handle(tape: Tape, call: Call) -> Any:
    """Any call on a stand-in."""
    handler = _HANDLERS.get(call.name)
    if handler is None or (call.inplace and handler is not _clamp):
        return tape.record(call)
    return handler(tape, call)
