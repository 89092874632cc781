"""Gives a module fused methods, and takes them away again.

The module keeps its submodules and parameters, and gets a subclass of its own class. Pickled
models name `Fusion` and `blank`.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fourier_act.contract import private
from fourier_act.integrations.fusion.analysis import Fusion, Sources, Variant, fusion_for
from fourier_act.integrations.fusion.equivalents import FUSIONS, Equivalent
from fourier_act.integrations.fusion.rebuilding import Rebuilding
from fourier_act.integrations.fusion.shapes import find, told_of_shards
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.modules.fuse import original_of
from fourier_act.modules.layers import is_ordinary
from fourier_act.modules.parameters import is_ours
from fourier_act.ops.distributed.local_shards import distributed_weight

FEW_ELEMENTS = 8192
Fusions = dict[str, Fusion | Equivalent]  # by method; an activation's own forward has the second


def _run(module: nn.Module, name: str, own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call of a fused method, whose own code is `own`."""
    fusion = module.__dict__.get(FUSIONS, {}).get(name)
    if fusion is None:
        return own(module, *args, **kwargs)
    if not isinstance(fusion, Fusion):
        suits = len(args) == 1 and not kwargs and is_ordinary(args[0])
        is_fused = suits and not private.transforming()
        return fusion.forward(module, own, args[0]) if is_fused else own(module, *args, **kwargs)
    is_idle = (args and _gains_nothing(fusion, module, args[0])) or private.transforming()
    if is_idle and not fusion.replaced_calls:
        return own(module, *args, **kwargs)

    variant, values = _suitable(fusion, module, args, kwargs)
    if variant is None and fusion.replaced_calls:
        variant, values = _after_a_change(module, name, args, kwargs)
    if variant is not None:
        output = _with_sources(module, variant.sources, variant.forward, variant.mlps, *values)
        # A layer or a hook may have just stored something that the method reads.
        if variant.assumptions.values_hold(module):
            return output
        if fusion.replaced_calls:
            raise _changed_too_much(module)
    if fusion.rebuilds and is_grad_enabled() and not is_compiling():
        with Rebuilding():
            return _with_sources(module, fusion.sources, own, *args, **kwargs)
    return _with_sources(module, fusion.sources, own, *args, **kwargs)


def _gains_nothing(fusion: Fusion, module: nn.Module, x: Any) -> bool:
    """As in generating a token, where nothing is kept and our checks would cost the most."""
    if not fusion.optional or module.training or is_grad_enabled() or is_dynamo_compiling():
        return False
    if type(x) is not Tensor or x.numel() > FEW_ELEMENTS:
        return False
    try:  # A checkpoint may run it again with gradients, and must then draw the same masks.
        return not any(find(module, path).training for path in fusion.dropping)
    except AttributeError:
        return False


def _suitable(
    fusion: Fusion, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> tuple[Variant | None, Any]:
    """The variant for this call, and the arguments in their order."""
    for variant in fusion.variants:
        named = variant.arguments[len(args) :]
        if len(args) + len(kwargs) == len(variant.arguments) and all(n in kwargs for n in named):
            values = (*args, *[kwargs[name] for name in named])
            # A trace would not show that the code asks whether an argument is None, or True.
            are_tensors = len(values) == 1 or all(isinstance(each, Tensor) for each in values)
            if are_tensors and variant.assumptions.hold(module):
                return variant, values
    return None, ()


def _after_a_change(
    module: nn.Module, name: str, args: Any, kwargs: dict[str, Any]
) -> tuple[Variant, Any]:
    """Its own code would call the activation functions that have been replaced."""
    if not is_dynamo_compiling():
        earlier = vars(module)[FUSIONS][name]
        fusion = fusion_for({}, module, name, False, replace(earlier, is_split=False))
        variant, values = _suitable(fusion, module, args, kwargs)
        if variant is not None and fusion.replaced_calls == earlier.replaced_calls:
            vars(module)[FUSIONS] = {**fusions_of(module), name: fusion}
            return variant, values
    raise _changed_too_much(module)


def _changed_too_much(module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"{type(module).__name__} no longer makes the calls of activation functions that "
        "fourier_act.patch replaced: make those functions submodules, and patch again"
    )


def _with_sources(
    module: nn.Module, sources: Sources, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """function(module, ...). Under tensor parallelism, its curves are told of their shards."""
    hidden = []
    for path, source in sources.items():
        with suppress(AttributeError):  # The layers have been changed since.
            projection, layer = find(module, source), find(module, path)
            if distributed_weight(projection) is not None and is_ours(layer):
                own = find(module, path[:-1]).__dict__
                hidden.append((own, path[-1], own.get(path[-1])))
                own[path[-1]] = told_of_shards(projection, layer)  # in front of the submodule
    try:
        return function(module, *args, **kwargs)
    finally:
        for own, name, before in hidden:
            del own[name]
            if before is not None:
                own[name] = before


def _fused_method(base: type, name: str) -> Callable[..., Any]:
    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _run(self, name, getattr(base, name), args, kwargs)

    # torch.compile limits the variants of each code object, so each class gets its own.
    fused.__code__ = fused.__code__.replace(co_name=f"fused_{name}")
    return functools.wraps(getattr(base, name))(fused)


@functools.cache
def _subclass(base: Any, methods: tuple[str, ...]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        reduced = base.__reduce_ex__(self, 2)
        return (blank, (base, methods), *reduced[2:]) if type(self) is made else reduced

    def __setstate__(self: nn.Module, state: Any) -> None:
        base.__setstate__(self, state)
        _work_out_again(self)

    def __prepare_scriptable__(self: nn.Module) -> None:
        raise RuntimeError(
            f"TorchScript cannot compile the fused {base.__name__}: use torch.export, or call "
            "fourier_act.unpatch(model) first"
        )

    members = {
        **{name: _fused_method(base, name) for name in methods},
        "unfused_class": base,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__prepare_scriptable__": __prepare_scriptable__,
        # Libraries choose what to shard, checkpoint or trace by these two names of a class.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    made: type[nn.Module] = type(base)(base.__name__, (base,), members)
    return made


def blank(base: Any, methods: tuple[str, ...]) -> nn.Module:
    return object.__new__(_subclass(base, methods))


def _work_out_again(module: nn.Module) -> None:
    """After unpickling, from the code that the module's class has now."""
    fusions = fusions_of(module)
    for method, stored in fusions.items():
        if isinstance(stored, Fusion) and not (stored.variants or stored.mlps or stored.sources):
            with suppress(AttributeError):  # In a cycle, a submodule may be yet to be unpickled.
                fusion = fusion_for({}, module, method, False, stored)
                if fusion.replaced_calls == stored.replaced_calls:
                    fusions[method] = fusion
    vars(module)[FUSIONS] = fusions


def fusions_of(module: nn.Module) -> Fusions:
    return dict(vars(module).get(FUSIONS, {}))


def set_fusions(module: nn.Module, fusions: Fusions) -> None:
    """With none, the module is of its own class again."""
    module = original_of(module)
    base: Any = unfused(type(module))
    vars(module)[FUSIONS] = fusions
    if not fusions:
        del vars(module)[FUSIONS]
    if not _is_covered(module):
        module.__class__ = _subclass(base, tuple(sorted(fusions))) if fusions else base


def _is_covered(module: nn.Module) -> bool:
    """Whether FSDP or a parametrization has put a class on top of ours, which has to stay."""
    return hasattr(type(module), "unfused_class") and "unfused_class" not in vars(type(module))


def obstacle_to_fusing(module: nn.Module, method: str) -> str:
    kind = unfused(type(module))
    if method in vars(module):
        return f"another library has replaced the {method} of its module"
    if _is_covered(module) and method not in fusions_of(module):
        return "another library has changed the class of its module since it was patched"
    own_copies = (
        getattr(kind, n) is not getattr(object, n) for n in ("__reduce__", "__reduce_ex__")
    )
    if hasattr(kind, "__deepcopy__") or any(own_copies):
        return "its module has its own way of being copied"
    return ""
