"""Whether a trace shows all that a method does, and what has to stay the same for that to last.

A trace shows no print, random constant or helper function. So each name that the code mentions must
be an operator in the trace, a layer, or a plain value, which is then compared before each call.
This decides which function calls a named patch replaces, so users' state dicts depend on it.
"""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fourier_act.contract import private
from fourier_act.integrations.inspection.tracing import Path, Trace, attributes, names_in
from fourier_act.integrations.inspection.traits import FUNCTION_NAMES, is_function, name_of
from fourier_act.integrations.methods.reading import ABSENT, find, has_no_state, is_plain
from fourier_act.modules.twins import own_class

_LIBRARIES = ("torch.", "diffusers.")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_HARMLESS = FUNCTION_NAMES | {"nn", "functional", "chunk", "dropout"}
_HARMLESS |= {"range", "len", "enumerate", "zip", "reversed"}
_HARMLESS |= {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# Its feed-forward blocks mention a deprecated argument, and the same formulas on other devices.
_HARMLESS_IN_DIFFUSERS = {"get", "deprecate", "is_torch_npu_available", "torch_npu", "npu_geglu"}
_HARMLESS_IN_DIFFUSERS |= {"device", "type", "is_torch_version", "to", "dtype"}


@dataclass
class Assumptions:
    """What some methods read of a module. Paths start at that module."""

    values: dict[Path, Any] = field(default_factory=dict)
    present: list[Path] = field(default_factory=list)  # They may be replaced, but not by None.
    layers: dict[Path, list[str]] = field(default_factory=dict)  # of each container
    methods: dict[str, FunctionType] = field(default_factory=dict)
    constants: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)  # globals
    unexplained: set[str] = field(default_factory=set)  # which have to be operators
    is_complete: bool = True  # The code reads nothing that cannot be compared.
    # The trace went through a helper with an operator's name, and what that reads is not known.
    has_helpers: bool = False

    def explain(self, trace: Trace) -> bool:
        """Whether the trace shows all that the code does, while the assumptions hold."""
        called = [node.args[1] if node.target is getattr else node.target for node in trace.nodes]
        called += [each for node in trace.nodes for each in node.meta.get("joined", ())]
        operators = set(map(name_of, called))
        return self.is_complete and trace.exact and self.unexplained <= operators

    def hold(self, module: nn.Module) -> bool:
        if self.has_helpers and not torch.compiler.is_dynamo_compiling():
            return False
        try:
            for path in self.present:
                if find(module, path) is None:
                    return False
            for path, names in self.layers.items():
                if _present_layers(find(module, path)) != names:
                    return False
            for name, function in self.methods.items():
                if getattr(own_class(type(module)), name) is not function:
                    return False
                if name != "forward" and name in module.__dict__:
                    return False
        except AttributeError:
            return False
        return self.values_hold(module)

    def values_hold(self, module: nn.Module) -> bool:
        try:
            for path, value in self.values.items():
                if not _is_same(find(module, path), value):
                    return False
        except AttributeError:
            return False
        return not self.constants or all(
            _is_same(scope.get(name), value) for scope, name, value in self.constants
        )


def _is_same(now: Any, assumed: Any) -> bool:
    return type(now) is type(assumed) and bool(now == assumed)


def _present_layers(container: nn.Module) -> list[str]:
    return [name for name, layer in private.children(container).items() if layer is not None]


def assumptions_of(module: nn.Module, method: str, flags: dict[str, Any]) -> Assumptions:
    """A trace overrides `flags`."""
    _read_method(found := Assumptions(), module, method)
    found.values |= {path: flags[path[-1]] for path in found.values if path[-1] in flags}
    return found


def _read_method(found: Assumptions, owner: nn.Module, method: str) -> None:
    kind: Any = own_class(type(owner))
    function = found.methods[method] = getattr(kind, method)
    if isinstance(owner, _CONTAINERS):
        _read_container(found, owner, ())
    if function is nn.Sequential.forward and kind.__iter__ is nn.Sequential.__iter__:
        return
    if not has_no_state(function):
        found.is_complete = False
        return
    names = names_in(function)
    explained = _HARMLESS | _read_attributes(found, owner, (), names, {id(owner)})
    if function.__module__ in ("diffusers.models.activations", "diffusers.models.attention"):
        explained |= _HARMLESS_IN_DIFFUSERS
    for name in sorted(names):
        value = function.__globals__.get(name, ABSENT)
        if is_plain(value):
            found.constants.append((function.__globals__, name, value))
        elif not (name in explained or any(value is each for each in (torch, nn, F))):
            found.unexplained.add(name)
        if isinstance(value, FunctionType) and not value.__module__.startswith(_LIBRARIES):
            found.has_helpers = True
        is_a_method = isinstance(_attribute(owner, name), FunctionType) and name not in vars(owner)
        if is_a_method and name not in found.methods:
            _read_method(found, owner, name)


def _read_attributes(
    found: Assumptions, holder: Any, path: Path, names: set[str], seen: set[int]
) -> set[str]:
    """Notes those of these attributes that the holder has, or its layers and configs have."""
    layers = dict(attributes(holder)) if isinstance(holder, nn.Module) else {}
    own = {name for name in names if _attribute(holder, name) is not ABSENT}
    explained = set(own)
    for name in sorted(own):
        value, at = _attribute(holder, name), (*path, name)
        if is_plain(value):
            found.values[at] = value
        elif name in layers or _is_a_config(value):
            found.present.append(at)
            if isinstance(value, _CONTAINERS):
                _read_container(found, value, at)
            if id(value) not in seen and not is_function(value):
                inner = names - own if name in layers else names
                explained |= _read_attributes(found, value, at, inner, seen | {id(value)})
        elif len(seen) > 1 or name in vars(holder) or not isinstance(value, FunctionType):
            found.is_complete = False  # a tensor, a list, a property or another object's method
    return explained


def _read_container(found: Assumptions, container: nn.Module, path: Path) -> None:
    found.layers[path] = _present_layers(container)
    for name, child in container.named_children():
        if isinstance(child, _CONTAINERS):
            _read_container(found, child, (*path, name))


def _attribute(holder: Any, name: str) -> Any:
    """Without calling a property. What every module has, such as `to`, does not count."""
    if name in vars(holder):
        return vars(holder)[name]
    kind = own_class(type(holder))
    if hasattr(kind, name):
        is_common = hasattr(nn.Module, name) and name != "forward"
        return ABSENT if is_common else inspect.getattr_static(kind, name)
    return getattr(holder, name, ABSENT) if isinstance(holder, nn.Module) else ABSENT


def _is_a_config(value: Any) -> bool:
    is_data = not (callable(value) or isinstance(value, torch.Tensor | Iterable))
    return hasattr(value, "__dict__") and (is_data or hasattr(value, "to_dict"))
