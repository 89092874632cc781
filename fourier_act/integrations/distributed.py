"""One call each that prepares a model's activations for FSDP2 and for tensor parallelism."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fourier_act.contract import private
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.parallel import suits_any_shard
from fourier_act.modules.parameters import activation_parameters, is_ours
from fourier_act.ops.distributed import is_distributed, is_fsdp_unit
from fourier_act.ops.distributed.local_shards import (
    distributed_weight,
    splits_columns,
    with_placement,
)

__all__ = ["parallelize_activations", "shard_activations"]

Model = TypeVar("Model", bound=nn.Module)
_TOO_LATE = (
    "a learnable activation must be patched in before the model is given to DDP or FSDP, "
    "which would not reduce its gradient: patch the model first, and wrap it afterwards"
)


def _parents(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """Each activation inside the model, and the modules that hold it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    for parent in model.modules():
        for child in parent.children():
            if is_ours(child):
                found[child].append(parent)
    return found


def shard_activations(model: Model, **options: Any) -> Model:
    """Make the activations that have parameters an FSDP unit. Call it before any `fully_shard`.

    `options` are those of `fully_shard`, such as `mesh`. Whatever `mp_policy` says, coefficients
    are computed with and reduced in their own precision. The unit is gathered once when the model's
    forward starts, and its gradient is reduced once when backward ends.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    groups = _fsdp_groups(model)
    if not set(activation_parameters(model)).isdisjoint(options.get("ignored_params") or ()):
        raise ValueError(
            "ignored_params must not hold an activation's parameters: nothing would reduce their "
            "gradients, and each rank would learn a curve of its own"
        )
    policy = replace(options.pop("mp_policy", MixedPrecisionPolicy()), output_dtype=None)
    # A loss may be taken from inside the model, where no hook would gather the unit again.
    options["reshard_after_forward"] = False
    for (is_linear, _), members in groups.items():
        own = policy if is_linear else replace(policy, param_dtype=None, reduce_dtype=None)
        fully_shard(members, mp_policy=own, **options)
        _WholeForward(members[0], model)
    return model


def _fsdp_groups(model: nn.Module) -> dict[tuple[bool, torch.dtype], list[nn.Module]]:
    """The activations to shard, by precision. A Maxout that one block owns can stay with it."""
    groups = defaultdict(list)
    for activation, parents in _parents(model).items():
        parameter = next(activation.parameters(), None)
        is_linear = isinstance(activation, Maxout)
        if parameter is None or is_fsdp_unit(type(activation)) or (is_linear and len(parents) == 1):
            continue
        if private.is_fsdp_managed(activation):
            raise RuntimeError(
                "shard_activations must be called before fully_shard, which has already taken "
                f"the parameters of {type(activation).__name__}"
            )
        groups[is_linear, parameter.dtype].append(activation)
    return groups


class _WholeForward:
    """Runs an FSDP unit's hooks around the model's forward, in place of the unit's own.

    At each use, they would gather and reduce a shared curve again, keep blocks from fusing it, and
    lose part of its gradient under reentrant checkpointing.
    """

    def __init__(self, unit: Any, model: nn.Module) -> None:
        self.unit, self.hooks = unit, private.FsdpHooks(unit)
        # Not as decorators, so that importing this module leaves Dynamo alone.
        model.register_forward_pre_hook(torch.compiler.disable(self.before))  # type: ignore[no-untyped-call]
        model.register_forward_hook(torch.compiler.disable(self.after))  # type: ignore[no-untyped-call]

    def before(self, model: nn.Module, inputs: Any) -> None:
        if not self.hooks.has_root():
            raise RuntimeError(
                "after shard_activations(model), call fully_shard(model) too: without it "
                "nothing would reduce the activations' gradients"
            )
        self.hooks.before()

    def after(self, model: nn.Module, inputs: Any, output: Any) -> Any:
        output = self.hooks.after(output)
        if not torch.is_grad_enabled():  # or it would miss the next step of the optimiser
            self.unit.reshard()
        return output


def parallelize_activations(model: Model) -> Model:
    """Fit the activations to the column-parallel layers beside them, after `parallelize_module`.

    Such a layer then returns a DTensor. The activation's parameters become DTensors with the first
    rank's values: per-channel ones are split as the columns are, and the others are replicated.
    """
    parents = _parents(model)
    if parents and not any(distributed_weight(module) is not None for module in model.modules()):
        raise RuntimeError(
            "parallelize_activations must be called after parallelize_module: the model has no "
            "layer whose weight is a DTensor"
        )
    if any(is_fsdp_unit(type(module)) for module in model.modules()):
        raise RuntimeError("parallelize_activations must be called before FSDP is applied")
    for activation, holders in parents.items():
        if suits_any_shard(activation):
            continue
        beside = [_column_parallel_layers(holder) for holder in holders]
        for layer in (layer for layers in beside for layer in layers):
            if not vars(layer).get("keeps_placement"):
                layer.register_forward_hook(_keep_placement)
                vars(layer)["keeps_placement"] = True
        # One that also serves ordinary layers keeps ordinary parameters, which suit both.
        if all(beside):
            _distribute(activation, distributed_weight(beside[0][0]).device_mesh)
    return model


def _column_parallel_layers(holder: nn.Module) -> list[nn.Module]:
    return [
        layer
        for layer in holder.children()
        if isinstance(layer, nn.Linear) and splits_columns(layer)
    ]


def _keep_placement(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return with_placement(layer, output)


def _distribute(activation: nn.Module, mesh: Any) -> None:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    channels = getattr(activation, "channels", None)
    by_column = channels is not None and getattr(activation, "axis", None) == -1
    for module in activation.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if is_distributed(parameter):
                continue
            split = by_column and name != "omega" and parameter.shape[0] == channels
            placed = distribute_tensor(
                parameter.detach(), mesh, [Shard(0) if split else Replicate()]
            )
            module.register_parameter(name, nn.Parameter(placed, parameter.requires_grad))
        # Buffers beside DTensor parameters have to be DTensors too.
        if any(True for _ in module.parameters(recurse=False)):
            for name, buffer in list(module.named_buffers(recurse=False)):
                if not is_distributed(buffer):
                    setattr(module, name, distribute_tensor(buffer, mesh, [Replicate()]))


def check_not_distributed(model: nn.Module) -> None:
    """For `patch`, which is about to add parameters that DDP and FSDP would not know."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel) or private.is_fsdp_managed(
            module
        ):
            raise RuntimeError(_TOO_LATE)


class CheckFirstForward:
    """Refuses curves that were added inside a DDP wrapper, which only a forward pass shows."""

    def __init__(self, around_a_curve: list[nn.Module]) -> None:
        # The outermost that is called, since a hook further in could keep an MLP from fusing.
        called = (m for m in around_a_curve if not isinstance(m, nn.ModuleList | nn.ModuleDict))
        owner = next(called, around_a_curve[0])
        self.handle = owner.register_forward_pre_hook(self)

    def __call__(self, owner: nn.Module, inputs: Any) -> None:
        if _ddp_misses_a_curve():
            raise RuntimeError(_TOO_LATE)
        if not torch.compiler.is_compiling():
            self.handle.remove()


@private.constant_result
def _ddp_misses_a_curve() -> bool:
    if (running := private.running_ddp()) is None:
        return False
    model, reduced = running
    return not {each for each in activation_parameters(model) if each.requires_grad} <= set(reduced)
