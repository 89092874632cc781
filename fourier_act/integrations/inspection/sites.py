"""The places where a model has an activation: finding them, and filling one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from fourier_act.contract import private
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.integrations.inspection.projections import mixing_of
from fourier_act.integrations.inspection.tracing import INLINE, attributes, methods_using, trace
from fourier_act.integrations.inspection.traits import FUNCTION_NAMES, Traits, traits_of
from fourier_act.modules.adapted import is_adapted, live_module
from fourier_act.modules.layers import is_intercepted
from fourier_act.modules.parameters import is_ours

Lineage = tuple[tuple[str, nn.Module], ...]  # names and modules, from the model down
# Where a wrapper of PEFT's or PyTorch's holds the real module. Saved paths leave these out.
WRAPPED = ("base_layer", *private.WRAPPED)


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
        return path_of(self.lineage, self.name)

    @property
    def is_replaced_call(self) -> bool:
        return self.inline and isinstance(self.layer, nn.Module)

    @property
    def hooked(self) -> bool:
        return isinstance(self.layer, nn.Module) and is_intercepted(self.layer)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for _, module in self.lineage]


def path_of(lineage: Lineage, *names: str) -> str:
    return ".".join([*(name for name, _ in lineage[1:]), *names])


def find_sites(
    model: nn.Module, is_one: Callable[[str, nn.Module], bool] = lambda path, layer: False
) -> list[Site]:
    """`is_one` can vouch for a module that does not look like an activation."""
    seen: set[nn.Module] = set()

    def sites_under(lineage: Lineage) -> Iterator[Site]:
        module = lineage[-1][1]
        if module in seen or is_ours(module) or isinstance(module, torch.jit.ScriptModule):
            return
        seen.add(module)
        inline = {site.name: site for site in _inline_sites(lineage)}
        for name, layer in attributes(module):
            if name in inline:
                continue
            layer = live_module(layer) if is_adapted(layer) else layer
            if (traits := traits_of(layer)) is not None:
                yield Site(lineage, name, layer, traits)
            elif isinstance(layer, nn.Module) and mixing_of(layer) is None:
                if not list(layer.children()) and is_one(path_of(lineage, name), layer):
                    yield Site(lineage, name, layer, Traits())
                else:
                    yield from sites_under((*lineage, (name, layer)))
        yield from inline.values()

    return list(sites_under((("", model),)))


def site_at(model: nn.Module, path: str) -> Site | None:
    """The place that a saved path names, whatever it holds. None if the model has no such place."""
    *names, last = (name for name in path.split(".") if name not in WRAPPED)
    lineage: Lineage = (("", model),)
    for name in names:
        child = getattr(lineage[-1][1], name, None)
        if not isinstance(child, nn.Module):
            return None
        lineage += ((name, child),)
        while inner := [each for each in lineage[-1][1].named_children() if each[0] in WRAPPED]:
            lineage += (inner[0],)
    if last.startswith(INLINE):
        return next((site for site in _inline_sites(lineage) if site.name == last), None)
    layer = getattr(lineage[-1][1], last, None)
    return None if layer is None else Site(lineage, last, layer, Traits())


def method_with_calls(module: nn.Module) -> str | None:
    """The one whose calls of activation functions are sites. Experts have a helper for that."""
    methods = methods_using(module, *FUNCTION_NAMES)
    if any(map(mixing_of, module.children())):
        return "forward" if methods else None
    are_experts = sum(each.dim() == 3 for each in module.parameters(recurse=False)) > 1
    return methods[0] if are_experts and len(methods) == 1 and methods != ["forward"] else None


def _inline_sites(lineage: Lineage) -> Iterator[Site]:
    module = lineage[-1][1]
    if method := method_with_calls(module):
        for call in trace(module, method).calls:
            if call.inline:
                layer = live_module(call.current) if is_adapted(call.current) else call.current
                yield Site(lineage, call.path[-1], layer, traits_of(layer) or Traits(), inline=True)


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def placement(modules: list[nn.Module]) -> Placement:
    """For an activation in the last of these nested modules: that of the nearest weight."""
    for outer in reversed(modules):
        for module, weight in _weights(outer):
            if weight.dtype in COMPUTE_DTYPE:
                # Between calls, accelerate keeps an offloaded weight on the meta device.
                hook = vars(module).get("_hf_hook")
                device = getattr(hook, "execution_device", None) if weight.is_meta else None
                return Placement(
                    torch.device(weight.device if device is None else device), weight.dtype
                )
    return Placement(torch.get_default_device(), torch.get_default_dtype())


def _weights(module: nn.Module) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    if not is_ours(module):
        yield from ((module, weight) for weight in module.parameters(recurse=False))
        for child in module.children():
            yield from _weights(child)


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
