"""Whether a module can be fused, found on a throwaway copy and without compiling."""

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fourier_act.backends import use_backend
from fourier_act.contract import private
from fourier_act.fuser.errors import CannotFuse, HasEffects, Misfit
from fourier_act.fuser.kernels import kernel_for
from fourier_act.fuser.running import run_trace, traced
from fourier_act.fuser.tape import Input
from fourier_act.fuser.threads import on_a_new_thread
from fourier_act.fuser.tracing import Forward, TapedCall
from fourier_act.modules.layers import has_another_forward
from fourier_act.modules.twins import twin_of

_MOST_COPIED = 2**20  # A larger tensor is a weight, and only its shape matters.


class Findings(NamedTuple):
    """Of a module that can be fused, in the mode that it is in."""

    operators: int  # that run on tensors of the input's size
    built_in: str | None  # the definition whose kernel serves it, if it needs no compiler
    # That definition's arguments, if they are all numbers and the other mode agrees: its module
    # with these is then the same function.
    arguments: dict[str, float] | None
    inplace: bool  # whether it overwrites its input
    shape: tuple[int, ...]  # of an input that it takes


def examine(module: nn.Module, example: Tensor | None = None) -> Findings:
    """Raises CannotFuse unless it is elementwise in the mode that it is in."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module instance, got {module!r}")
    if not (example is None or isinstance(example, Tensor)):
        raise TypeError(f"example must be a tensor or None, got {type(example).__name__}")
    shapes = list(_likely_shapes(module)) if example is None else [tuple(example.shape)]
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            return on_a_new_thread(_examine, module, shapes)
    except CannotFuse as refusal:
        raise CannotFuse(refusal.reason, type(module).__name__) from refusal.__cause__


def _likely_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    sizes = [each.numel() for each in _tensors(module) if not nn.parameter.is_lazy(each)]
    channels = max([size for size in sizes if 1 < size <= _MOST_COPIED], default=6)
    yield from ((2, channels, 3), (1, 3, channels), (1, channels, 2, 3), (3, channels))
    yield from ((1, 2, 3, channels), (1, channels, 2, 1, 3))


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters()
    yield from module.buffers()


def _examine(module: nn.Module, shapes: list[tuple[int, ...]]) -> Findings:
    if has_another_forward(module):
        raise CannotFuse("another library has replaced its forward")
    if any(map(nn.parameter.is_lazy, _tensors(module))):
        raise CannotFuse("its parameters are not initialised yet")
    refusals: list[CannotFuse] = []
    for dtype in (torch.float64, torch.float32):
        # A submodule's hooks stay, to be refused.
        twin = twin_of(module, partial(_on_cpu, dtype=dtype), keeps_hooks=True)
        vars(twin).pop("forward", None)
        for shape in shapes:
            x = Input(shape, dtype, torch.device("cpu"))
            try:
                now = _findings(twin, x)
            except Misfit as misfit:
                refusals.append(misfit)
                continue
            return now if _in_other_mode(twin, x) == now else now._replace(arguments=None)
    raise refusals[-len(shapes)]


def _in_other_mode(twin: nn.Module, x: Input) -> Findings | None:
    """None if it runs as it is written there."""
    for each in twin.modules():
        each.training = not each.training
    try:
        return _findings(twin, x)
    except HasEffects:
        raise
    except CannotFuse:
        return None


def _on_cpu(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    if tensor.numel() > _MOST_COPIED:
        values = torch.ones((), dtype=dtype).expand(tensor.shape)
    elif tensor.is_meta or type(tensor.detach()) is not Tensor:  # or sharded
        values = torch.ones(tensor.shape, dtype=dtype)
    else:
        values = tensor.detach().to("cpu", dtype, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(values, values.is_floating_point())
    return values


def _findings(twin: nn.Module, x: Input) -> Findings:
    trace = _only_trace(twin, x)
    formula = kernel_for(trace.program).formula
    _compare(twin, trace, x)
    definition, sources = formula
    is_fixed = definition.built_in and not any(each.column for each in sources.values())
    return Findings(
        len(trace.steps),
        definition.name if definition.built_in else None,
        {name: each.factor for name, each in sources.items()} if is_fixed else None,
        trace.input_afterwards is not None,
        tuple(x.shape),
    )


def _only_trace(twin: nn.Module, x: Input) -> TapedCall:
    before, seed = _state(twin), torch.get_rng_state()
    try:
        return traced(twin, twin.forward, x)
    except CannotFuse:
        raise
    except Exception as error:
        raise _misfit(x, error) from error
    finally:
        if not torch.equal(torch.get_rng_state(), seed):
            raise HasEffects("it draws random numbers")
        if changed := [name for name, now in _state(twin).items() if before.get(name) != now]:
            raise HasEffects(f"its forward changes its {changed[0]}")


def _misfit(x: Input, error: Exception) -> CannotFuse:
    if "TorchScript interpreter" in str(error):
        return CannotFuse("it calls a TorchScript function; remove that one's @torch.jit.script")
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return Misfit(f"on an input of shape {tuple(x.shape)} it raises {summary}")


def _state(twin: nn.Module) -> dict[str, object]:
    tensors = (*twin.named_parameters(), *twin.named_buffers())
    state: dict[str, object] = {name: (id(t), private.version(t)) for name, t in tensors}
    for each in twin.modules():
        for name, value in vars(each).items():
            if isinstance(value, int | float | list):
                state[name] = len(value) if isinstance(value, list) else value
    return state


def _compare(twin: nn.Module, trace: TapedCall, x: Input) -> None:
    """The whole module with its trace: the output, the input afterwards, and every gradient."""
    count = math.prod(x.shape)
    points = 4 * torch.arange(count, dtype=x.dtype).mul(2.4).sin().view(*x.shape)
    weights = 1 + torch.arange(count, dtype=x.dtype).remainder(3).view(*x.shape)
    parameters = {n: p for n, p in twin.named_parameters() if p.requires_grad}
    names = ["output", "input afterwards", "gradient"]
    names += [f"gradient for {name}" for name in parameters]

    def results(forward: Forward) -> list[Tensor]:
        leaf = points.clone().requires_grad_()
        output = forward(given := leaf.clone())
        total = (output * weights).sum() + 0 * leaf.sum()
        gradients = torch.autograd.grad(
            total, [leaf, *parameters.values()], retain_graph=True, materialize_grads=True
        )
        return [output.detach(), given.detach(), *gradients]

    try:
        expected = results(twin.forward)
    except Exception as error:
        raise _misfit(x, error) from error
    with use_backend("reference"):
        found = results(partial(run_trace, trace))
    tolerance = 1e-6 if x.dtype is torch.float64 else 1e-3
    for name, ours, theirs in zip(names, found, expected, strict=True):
        scale = float(theirs.nan_to_num(0, 0, 0).abs().max()) if count else 0
        is_near = ((ours - theirs).abs() <= tolerance * (1 + scale)) | ~theirs.isfinite()
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not is_near.all():
            raise CannotFuse(f"its trace does not give its {name}")
