"""Runs a module's method as a list of steps, in which the MLPs are fused.

The module keeps its submodules and parameters, and gets a subclass of its own class. Layers are
looked up at each call, so one that is wrapped, hooked or replaced later is called as it then is.
A pickled model names `_blank` and the tuples here, so their names and fields must stay.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fourier_act.integrations.inspection.sandbox import unfused
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.modules import mlp
from fourier_act.modules.layers import Layer, dropout_rate, is_intercepted


class Step(NamedTuple):
    """One value, from earlier ones. Value 0 is the method's argument."""

    kind: str  # call, add, mul, dropout; or an MLP: plain, gated, packed
    inputs: tuple[int, ...]
    layer: Path = ()  # what is called; an MLP's activation
    dropouts: tuple[Path | float, ...] = ()
    first: Path = ()  # empty where the MLP has no such projection
    up: Path = ()
    last: Path = ()
    gate_half: int = 0


class Assumption(NamedTuple):
    """Something that the steps take for granted, and that can change."""

    kind: str  # value, present, keys, forward
    path: Path
    expected: Any = None


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    result: int
    assumptions: tuple[Assumption, ...]


class Fusion(NamedTuple):
    method: str
    argument: str
    plans: tuple[Plan, ...]  # The first whose assumptions hold is run.
    binding: bool = False  # The method's own code calls an activation that has been replaced.


def _find(module: nn.Module, path: Path) -> Any:
    found: Any = module
    for name in path:
        found = getattr(found, name, None)
    return found


def _holds(module: nn.Module, assumptions: tuple[Assumption, ...]) -> bool:
    for kind, path, expected in assumptions:
        found = _find(module, path)
        if kind == "value":
            holds = type(found) is type(expected) and found == expected
        elif kind == "present":
            holds = found is not None
        elif kind == "keys":
            holds = tuple(found._modules) == expected
        else:
            holds = type(found) is expected[0] and type(found).forward is expected[1]
            holds = holds and not is_intercepted(found)
        if not holds:
            return False
    return True


def _unchanged(x: Tensor) -> Tensor:
    return x


def _layer(module: nn.Module, path: Path) -> Any:
    return _find(module, path) if path else _unchanged


def _after(dropouts: list[Any], last: Layer) -> Layer:
    def layers(x: Tensor) -> Tensor:
        for dropout in dropouts:
            x = mlp.apply_dropout(x, dropout)
        return last(x)

    return layers if dropouts else last


def _run(module: nn.Module, step: Step, values: list[Any]) -> Any:
    x = values[step.inputs[0]]
    if step.kind == "call":
        return _find(module, step.layer)(x)
    if step.kind == "add":
        return x + values[step.inputs[1]]
    if step.kind == "mul":
        return x * values[step.inputs[1]]
    dropouts = [each if isinstance(each, float) else _find(module, each) for each in step.dropouts]
    dropouts = [each for each in dropouts if dropout_rate(each) != 0]
    if step.kind == "dropout":
        return _after(dropouts, _unchanged)(x)
    activation, first, last = [_layer(module, path) for path in (step.layer, step.first, step.last)]
    if step.kind == "plain":
        dropout = dropouts[0] if dropouts else 0.0
        return mlp.feed_forward(x, first, activation, _after(dropouts[1:], last), dropout)
    last = _after(dropouts, last)
    if step.kind == "gated":
        return mlp.gated_feed_forward(x, first, _find(module, step.up), activation, last)
    halves = x.chunk(2, -1)
    gate, up = halves[step.gate_half], halves[1 - step.gate_half]
    return mlp.gated_feed_forward(gate, _unchanged, lambda _: up, activation, last)


def _method(base: type, fusion: Fusion) -> Callable[..., Any]:
    name, argument, plans, binding = fusion
    original = getattr(base, name)

    def fused(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if len(values) == 1 and (args or argument in kwargs) and getattr(base, name) is original:
            for plan in plans:
                if _holds(self, plan.assumptions):
                    for step in plan.steps:
                        values.append(_run(self, step, values))
                    return values[plan.result]
        if binding:
            raise RuntimeError(
                f"{base.__name__}.{name} takes one tensor, and would now run its old activation: "
                "if the module has changed since it was patched, call fourier_act.patch again"
            )
        return getattr(base, name)(self, *args, **kwargs)

    return functools.wraps(original)(fused)


@functools.cache
def _subclass(base: Any, fusions: tuple[Fusion, ...]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        reduced = base.__reduce_ex__(self, 2)
        return (_blank, (base, fusions), *reduced[2:]) if type(self) is made else reduced

    members = {fusion.method: _method(base, fusion) for fusion in fusions}
    # Libraries choose what to shard, checkpoint or keep on one device by the name of its class.
    made: type[nn.Module] = type(base)(
        base.__name__,
        (base,),
        {**members, "__reduce_ex__": __reduce_ex__, "__module__": __name__, "_fusions": fusions},
    )
    return made


def _blank(base: Any, fusions: tuple[Fusion, ...]) -> nn.Module:
    return object.__new__(_subclass(base, fusions))


def fuse(module: nn.Module, fusion: Fusion) -> bool:
    """Whether that changed anything."""
    fusions: tuple[Fusion, ...] = vars(type(module)).get("_fusions", ())
    if fusion in fusions:
        return False
    others = [each for each in fusions if each.method != fusion.method]
    base: Any = unfused(type(module))
    module.__class__ = _subclass(base, (*others, fusion))
    return True
