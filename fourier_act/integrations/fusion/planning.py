"""Works out which methods to fuse for a model's activations. Only `apply` changes the model."""

import inspect
from functools import cache
from typing import NamedTuple

from torch import nn

from fourier_act.integrations.fusion.analysis import (
    Fusion,
    Request,
    calls_a_block,
    exact_traces,
    fusion_for,
    runs_by_itself,
)
from fourier_act.integrations.fusion.equivalents import Equivalent, equivalent_of
from fourier_act.integrations.fusion.methods import fusions_of, obstacle_to_fusing, set_fusions
from fourier_act.integrations.fusion.shapes import Mlp
from fourier_act.integrations.inspection.projections import mixing_of
from fourier_act.integrations.inspection.sites import Site, method_with_calls
from fourier_act.integrations.inspection.tracing import Path, methods_using
from fourier_act.integrations.inspection.traits import FUNCTION_NAMES, name_of


class Home(NamedTuple):
    """The largest MLP that a site is in."""

    module: nn.Module
    mlp: Mlp
    is_block: bool  # Otherwise the module's own code runs, under `Rebuilding`.


class FusionPlan:
    def __init__(self, requests: dict[Site, Request]) -> None:
        self.requests = {site.key: request for site, request in requests.items()}
        self.fusions: dict[tuple[nn.Module, str], Fusion | Equivalent] = {}
        self.homes: dict[Site, Home] = {}
        self.equivalents: dict[Site, Equivalent] = {}  # of the activations that run by themselves
        self.changed: set[Site] = set()
        self._fusion = cache(self._work_out)
        for site, request in requests.items():
            self._add(site, site.owner, (site.name,))
            if site not in self.homes or not self.homes[site].mlp.last:
                self._add_parent(site)
            if site not in self.homes or not self.homes[site].is_block:
                self._add_itself(site, request)

    def _work_out(self, module: nn.Module, method: str, is_split: bool) -> Fusion:
        if obstacle_to_fusing(module, method) or calls_a_block(module):
            return Fusion()
        return fusion_for(self.requests, module, method, is_split, _earlier(module, method))

    def _add(self, site: Site, module: nn.Module, path: Path) -> None:
        is_split = module is not site.owner
        methods = methods_using(module, path[0])
        if site.inline and not is_split:
            methods = [str(method_with_calls(module))]
        helpers = [name for name in methods if name != "forward"]
        for method in [*helpers, "forward"]:
            if method == "forward" and "forward" not in methods and helpers and site in self.homes:
                break  # It gets there through a method that is fused.
            planned, earlier = self.fusions.get((module, method)), _earlier(module, method)
            fusion = self._fusion(module, method, is_split or getattr(planned, "is_split", False))
            mlp = next((each for each in fusion.mlps if each.act == path), None)
            is_needed = not is_split and (path in fusion.sources or fusion.replaced_calls)
            if mlp and (mlp.last or not is_split):
                self.homes[site] = Home(module, mlp, bool(fusion.variants))
                if mlp not in earlier.mlps or bool(fusion.variants) != bool(earlier.variants):
                    self.changed.add(site)
                self.fusions[module, method] = fusion
            elif is_needed or path in earlier.places:  # Fusing it may save nothing any more.
                self.fusions[module, method] = fusion

    def _add_parent(self, site: Site) -> None:
        """For an MLP that is split over submodules. A list of modules has no code of its own."""
        path: Path = (site.name,)
        for depth in reversed(range(1, len(site.lineage))):
            path = (site.lineage[depth][0], *path)
            if not isinstance(parent := site.lineage[depth - 1][1], nn.ModuleList):
                return self._add(site, parent, path)

    def _add_itself(self, site: Site, request: Request) -> None:
        """An activation of several operators becomes one kernel, wherever it is called."""
        layer, traits = request[:2]
        equivalent = equivalent_of(layer, traits) if runs_by_itself(layer, traits) else None
        if equivalent and not obstacle_to_fusing(layer, "forward"):
            self.equivalents[site] = equivalent
            self.fusions[layer, "forward"] = equivalent
            if fusions_of(layer).get("forward") != equivalent:
                self.changed.add(site)

    def apply(self) -> None:
        for (module, method), fusion in self.fusions.items():
            fusions = {**fusions_of(module), method: fusion}
            if isinstance(fusion, Fusion) and not (fusion.places or fusion.replaced_calls):
                del fusions[method]
            set_fusions(module, fusions)


def _earlier(module: nn.Module, method: str) -> Fusion:
    fusion = fusions_of(module).get(method)
    return fusion if isinstance(fusion, Fusion) else Fusion()


def obstacle_to_replacing_a_call(site: Site) -> str:
    """A function call can give way to a submodule in a forward that can be written anew."""
    method = str(method_with_calls(site.owner))
    if obstacle := obstacle_to_fusing(site.owner, method):
        return obstacle
    function = getattr(site.owner, method)
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) != 1 or calls_a_block(site.owner) or not exact_traces(site.owner, method):
        return "it is a function call in a forward that a trace cannot show; make it a submodule"
    # Such a method, called by itself, would go on using the old function with the new weights.
    functions = {name_of(site.layer)} if name_of(site.layer) in FUNCTION_NAMES else FUNCTION_NAMES
    calling = set(methods_using(site.owner, *functions)) - {method}
    calling |= set(methods_using(site.owner, *calling))
    layers = [name for name, child in site.owner.named_children() if mixing_of(child)]
    if others := calling.intersection(methods_using(site.owner, *layers)) - {method}:
        return f"it is a function call that {min(others)} makes too; make it a submodule"
    return ""
