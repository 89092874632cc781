"""Gives a module fused methods, and takes them away again.

The module keeps its submodules and parameters, and gets a subclass of its own class. Pickled
models name `Fusion`, its fields and `blank`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from fourier_act.contract import private
from fourier_act.integrations.fusion.shapes import Mlp, find
from fourier_act.integrations.fusion.stand_ins import (
    REDIRECTS,
    OwnCode,
    Routes,
    view_class,
)
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.modules.layers import dropout_rate, is_intercepted

FEW_ELEMENTS = 8192


@dataclass(frozen=True)
class Fusion:
    """The MLPs of one method, and what they take for granted."""

    routes: Routes = field(default_factory=dict)
    paths: dict[Path, bool] = field(default_factory=dict)  # True for a module that holds layers
    whole: Mlp | None = None  # if the method is that MLP and nothing else
    length: int | None = None  # of an nn.Sequential
    settings: tuple[tuple[Path, Any], ...] = ()  # the flags and numbers that the code reads
    idle: tuple[Path, ...] = ()  # layers inside an MLP that do nothing, as nn.Identity
    entered: tuple[
        tuple[Path, type[nn.Module]], ...
    ] = ()  # the submodules that an MLP is split over
    eager_only: bool = False  # The code asks for classes, which torch.compile would see through.
    optional: bool = False  # whether the model's own code is as good for a small inference
    dropouts: tuple[Path, ...] = ()

    @property
    def mlps(self) -> list[Mlp]:
        return [mlp for mlp in self.routes.values() if mlp is not None]

    def gains_nothing(self, module: nn.Module, x: Any) -> bool:
        """As in generating a token, where nothing is kept and our checks would cost the most."""
        if not self.optional or module.training or is_grad_enabled() or is_dynamo_compiling():
            return False
        if type(x) is not Tensor or x.numel() > FEW_ELEMENTS:
            return False
        # A checkpoint may run it again with gradients, and must then draw the same masks.
        return not self.dropouts or not any(_drops(module, path) for path in self.dropouts)

    def suits(self, module: nn.Module) -> bool:
        """Whether the module is still as it was traced."""
        if self.eager_only and is_dynamo_compiling():
            return False
        try:
            for path, kind in self.entered:
                child = find(module, path)
                if not isinstance(child, kind) or is_intercepted(child):
                    return False
            for path, value in self.settings:
                now = find(module, path)
                if type(now) is not type(value) or now != value:
                    return False
            for path in self.idle:
                layer = find(module, path)
                if not isinstance(layer, nn.Module) or dropout_rate(layer) != 0:
                    return False
        except AttributeError:
            return False
        return True


def _drops(module: nn.Module, path: Path) -> bool:
    try:
        return bool(find(module, path).training)
    except AttributeError:
        return False


def _fused_method(base: type, name: str) -> Callable[..., Any]:
    original = getattr(base, name)

    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        fusion = self.__dict__.get("_fusions", {}).get(name)
        is_idle = fusion is None or (args and fusion.gains_nothing(self, args[0]))
        if is_idle or private.transforming() or not fusion.suits(self):
            if REDIRECTS not in self.__dict__:
                return getattr(base, name)(self, *args, **kwargs)
            fusion = Fusion()
        if fusion.whole and len(args) == 1 and not kwargs and getattr(base, name) is original:
            layers = private.children(self)
            if fusion.length in (None, len(layers)) and None not in layers.values():
                return fusion.whole.forward(self, args[0])
        code = OwnCode(self, fusion.routes, fusion.paths)
        return code.finish(code.run(self.view_class(code, self), name, args, kwargs))

    # torch.compile limits the variants of each code object, so each class gets its own.
    fused.__code__ = fused.__code__.replace(co_name=f"fused_{name}")
    return functools.wraps(original)(fused)


@functools.cache
def _subclass(base: Any, methods: tuple[str, ...]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        reduced = base.__reduce_ex__(self, 2)
        return (blank, (base, methods), *reduced[2:]) if type(self) is made else reduced

    def __prepare_scriptable__(self: nn.Module) -> None:
        raise RuntimeError(
            f"TorchScript cannot compile the fused {base.__name__}: use torch.export, or call "
            "fourier_act.unpatch(model) first"
        )

    members = {
        **{name: _fused_method(base, name) for name in methods},
        "unfused_class": base,
        "__reduce_ex__": __reduce_ex__,
        "__prepare_scriptable__": __prepare_scriptable__,
        # Libraries choose what to shard, checkpoint or trace by these two names of a class.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    made = type(base)(base.__name__, (base,), members)
    made.view_class = view_class(made)
    return made  # type: ignore[no-any-return]


def blank(base: Any, methods: tuple[str, ...]) -> nn.Module:
    return object.__new__(_subclass(base, methods))


def fusions_of(module: nn.Module) -> dict[str, Fusion]:
    return dict(vars(module).get("_fusions", {}))


def set_fusions(module: nn.Module, fusions: dict[str, Fusion]) -> None:
    """By the names of their methods. With none, the module is of its own class again."""
    kind = type(module)
    base: Any = unfused(kind)
    vars(module)["_fusions"] = fusions
    if not fusions:
        del vars(module)["_fusions"]
    # A class that FSDP or a parametrization has put on top of ours has to stay.
    if kind is base or "unfused_class" in vars(kind):
        module.__class__ = _subclass(base, tuple(sorted(fusions))) if fusions else base


def obstacle_to_fusing(module: nn.Module, method: str) -> str:
    kind = unfused(type(module))
    if method in vars(module):
        return f"another library has replaced the {method} of its module"
    is_covered = type(module) is not kind and "unfused_class" not in vars(type(module))
    if is_covered and method not in fusions_of(module):
        return "another library has changed the class of its module since it was patched"
    own_copies = (
        getattr(kind, n) is not getattr(object, n) for n in ("__reduce__", "__reduce_ex__")
    )
    if hasattr(kind, "__deepcopy__") or any(own_copies):
        return "its module has its own way of being copied"
    return ""
