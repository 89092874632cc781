"""What modules need to know of DTensor. It is imported only once one has turned up."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fourier_act.contract import private

Value = TypeVar("Value")
AnyModule = TypeVar("AnyModule", bound=nn.Module)


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor. By name, which needs no import and which Dynamo can trace."""
    return isinstance(value, Tensor) and type(value).__name__ == "DTensor"


def full_value(value: Value) -> Value:
    """A DTensor's full value, for which every rank has to ask. Anything else is left as it is."""
    return value.full_tensor() if is_distributed(value) else value  # type: ignore[attr-defined]


def unsharded(tensor: Tensor) -> Tensor:
    """A DTensor as one that every rank has whole. Anything else is left as it is."""
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    sharded: Any = tensor
    whole: Tensor = sharded.redistribute(placements=[Replicate()] * sharded.device_mesh.ndim)
    return whole


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor. Any other tensor is left as it is."""
    return tensor.to_local() if is_distributed(tensor) else tensor  # type: ignore[attr-defined]


@torch.no_grad()
def assign(state: Tensor, values: Any) -> None:
    """Overwrite a parameter or buffer, which may be sharded, with numbers that all ranks have."""
    source = torch.tensor(values, dtype=state.dtype, device=state.device)
    if is_distributed(state):
        from fourier_act.ops.distributed.sharded import replicated

        source = replicated(source.expand(state.shape).contiguous(), state)
    state.copy_(source)


def uniform(count: int, like: Tensor, x: Tensor | None = None) -> Tensor:
    """Draws from U(0, 1) to combine with `like`. If that or x is a DTensor, its ranks agree."""
    draws = torch.rand(count, dtype=like.dtype, device=like.device)
    if not (is_distributed(like) or is_distributed(x)):
        return draws
    from fourier_act.ops.distributed.sharded import from_first_rank, replicated

    if not is_distributed(like):
        return from_first_rank(draws, x)
    return replicated(from_first_rank(draws, like), like)


def is_fsdp_unit(kind: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)


def ordinary_copy(module: AnyModule) -> AnyModule:
    """A deep copy. That of a distributed module has whole tensors, and none of its hooks."""
    states = (*module.parameters(), *module.buffers())
    if not (is_fsdp_unit(type(module)) or any(is_distributed(state) for state in states)):
        return copy.deepcopy(module)
    kind: Any = next(base for base in type(module).__mro__ if not is_fsdp_unit(base))
    made: AnyModule = kind.__new__(kind)
    nn.Module.__init__(made)
    for name, value in vars(module).items():
        from_engine = any(word in name for word in ("fsdp", "composable", "distribute_module"))
        if name not in vars(made) and not from_engine:
            vars(made)[name] = copy.deepcopy(value)
    made.training = module.training
    for name, parameter in module.named_parameters(recurse=False):
        gathered = full_value(parameter.detach()).clone()
        made.register_parameter(name, nn.Parameter(gathered, parameter.requires_grad))
    for name, buffer in module.named_buffers(recurse=False):
        persistent = private.is_persistent(module, name)
        made.register_buffer(name, full_value(buffer).clone(), persistent)
    for name, child in module.named_children():
        made.add_module(name, ordinary_copy(child))
    return made
