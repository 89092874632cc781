"""The places where a model has an activation: finding them, and filling one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.integrations.inspection.projections import projection_of
from fourier_act.integrations.inspection.tracing import attributes, call_of, methods_using, trace
from fourier_act.integrations.inspection.traits import FUNCTION_NAMES, Traits, is_ours, traits_of
from fourier_act.modules.layers import is_intercepted

Lineage = tuple[tuple[str, nn.Module], ...]  # names and modules, from the model down


@dataclass(eq=False)
class Site:
    """An attribute that holds an activation, or a call of one as a function."""

    lineage: Lineage
    name: str
    layer: Any
    traits: Traits
    inline: bool = False

    @property
    def owner(self) -> nn.Module:
        return self.lineage[-1][1]

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    @property
    def path(self) -> str:
        return ".".join([*(name for name, _ in self.lineage[1:]), self.name])

    @property
    def hooked(self) -> bool:
        return isinstance(self.layer, nn.Module) and is_intercepted(self.layer)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for _, module in self.lineage]


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def placement(modules: list[nn.Module]) -> Placement:
    """For an activation in the last of these nested modules: that of the nearest weight."""
    weights = (weight for module in reversed(modules) for weight in _weights(module))
    weight = next((each for each in weights if each.dtype in COMPUTE_DTYPE), torch.empty(0))
    return Placement(weight.device, weight.dtype)


def _weights(module: nn.Module) -> Iterator[torch.Tensor]:
    if not is_ours(module):
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _weights(child)


def find_sites(model: nn.Module) -> list[Site]:
    return list(_sites_under((("", model),), set()))


def _sites_under(lineage: Lineage, seen: set[nn.Module]) -> Iterator[Site]:
    module = lineage[-1][1]
    if module in seen or is_ours(module) or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(module)
    inline = {site.name: site for site in _inline_sites(lineage)}
    for name, layer in attributes(module):
        if name in inline:
            continue
        if (traits := traits_of(layer)) is not None:
            yield Site(lineage, name, layer, traits)
        elif isinstance(layer, nn.Module) and projection_of(layer) is None:
            yield from _sites_under((*lineage, (name, layer)), seen)
    yield from inline.values()


def _inline_sites(lineage: Lineage) -> Iterator[Site]:
    module = lineage[-1][1]
    if not any(map(projection_of, module.children())):
        return
    if "forward" in methods_using(module, *FUNCTION_NAMES):
        for node in trace(module, "forward", lambda call: False).graph.nodes:
            call = call_of(node)
            if call is not None and call.inline:
                layer = call.current
                yield Site(lineage, call.path[-1], layer, traits_of(layer) or Traits(), True)


def install(owner: nn.Module, name: str, activation: nn.Module) -> None:
    setattr(owner, name, activation.train(owner.training))
    if isinstance(owner, nn.TransformerDecoderLayer):
        # Its __setstate__ hides a submodule of this name behind F.relu, in every copy.
        vars(owner)[name] = activation


def leave_fast_paths(model: nn.Module, owners: set[nn.Module]) -> None:
    """PyTorch's encoder layer has inference kernels with ReLU or GELU built in."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and module in owners:
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and not owners.isdisjoint(module.layers):
            module.use_nested_tensor = False
