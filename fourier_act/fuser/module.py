"""The module that `fuse` returns."""

import copy
from collections.abc import Sequence
from functools import cache, wraps
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fourier_act.contract.op import Op
from fourier_act.fuser.examining import examine
from fourier_act.fuser.kernels import kernel_for
from fourier_act.fuser.running import fusable_trace, run_fused
from fourier_act.fuser.tape import Input
from fourier_act.modules.base import Activation
from fourier_act.modules.layers import TracedActivation, is_intercepted
from fourier_act.modules.start import mark_as_activation

AnyModule = TypeVar("AnyModule", bound=nn.Module)


class Fused(TracedActivation):
    """Goes before a module's own class. An instance shares all attributes with its original."""

    unfused_class: ClassVar[type[nn.Module]]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Parametrizing the original gives a property to its class alone.
            if name == "parametrizations" or name not in getattr(self, "parametrizations", ()):
                raise
            return self.parametrizations[name]()

    def fused_binding(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, around: Op
    ) -> tuple[Op, Tensor | None] | None:
        if is_compiling() or is_intercepted(self):
            return None
        if around.packed and shape:
            shape = (*shape[:-1], shape[-1] // 2)
        trace = fusable_trace(self, super().forward, Input(shape, dtype, device))
        if trace is None or trace.input_afterwards or trace.dtype is not dtype:
            return None
        kernel = kernel_for(trace.program)
        if not kernel.has_slope or trace.widest not in (dtype, torch.float32):
            return None
        op, table = kernel.bind(trace.columns, trace.axis, dtype, device)
        return around._replace(functor=op.functor, constants=op.constants, axis=op.axis), table

    def _unfused(self) -> nn.Module:
        original: nn.Module | None = getattr(self, "_original", None)
        return _alias(self, self.unfused_class) if original is None else original

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickled and copied as its original is."""
        return fused_view, (self._unfused(),)

    def __copy__(self) -> nn.Module:
        return fused_view(copy.copy(self._unfused()))

    __prepare_scriptable__ = _unfused


@cache
def _fused_class(own: Any) -> type[Fused]:
    @wraps(own.forward)  # Exporters read the signature.
    def forward(self: Fused, *arguments: Any, **keywords: Any) -> Any:
        written = super(Fused, self).forward
        if len(arguments) == 1 and not keywords:
            return run_fused(self, written, arguments[0])
        return written(*arguments, **keywords)

    members = {"__slots__": ("_original",), "__module__": __name__, "unfused_class": own}
    return type(f"Fused{own.__name__}", (Fused, own), {**members, "forward": forward})


def _alias(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    alias = object.__new__(kind)
    object.__setattr__(alias, "__dict__", vars(module))
    return alias


def fused_view(module: AnyModule) -> AnyModule:
    """`fuse` without its examination. A call that cannot be fused runs the module's own code."""
    if isinstance(module, Fused | Activation):
        return module
    own: Any = type(module)
    view = _alias(module, _fused_class(own))
    object.__setattr__(view, "_original", module)
    return cast(AnyModule, view)


fused_view.__module__ = "fourier_act.stored"  # the one name of ours that its pickle has


def original_of(module: nn.Module) -> nn.Module:
    """The module that was given to `fuse`. Any other is returned as it is."""
    return module._unfused() if isinstance(module, Fused) else module


def fuse(module: AnyModule, example: Tensor | None = None) -> AnyModule:
    """An elementwise module in plain PyTorch, as one kernel each way.

    The result is of a subclass of the module's class, and shares its parameters, buffers, mode and
    other attributes. `example` is an input, for a module whose input's shape cannot be guessed.
    Raises CannotFuse, with the reason, if the module is not elementwise or calls an operator that
    no kernel has. This library's own activations are returned as they are.
    """
    if not isinstance(module, Fused | Activation):
        examine(module, example)
        mark_as_activation(module)
    return fused_view(module)
