"""An activation of which PEFT holds a copy for each adapter."""

from typing import Any

from torch import nn


def is_adapted(module: object) -> bool:
    """Whether it is PEFT's holder of a module and of each adapter's copy of it."""
    return type(module).__name__ in ("CurveHolder", "ModulesToSaveWrapper")


def live_module(holder: Any) -> nn.Module:
    """The module that such a holder calls now."""
    own = [name for name in holder.active_adapters if name in holder.modules_to_save]
    is_off = holder.disable_adapters or not own
    live: nn.Module = holder.original_module if is_off else holder.modules_to_save[own[0]]
    return live
