"""Works out which methods to fuse for a model's activations. Only `apply` changes the model."""

from functools import cache, partial

from torch import nn

from fourier_act.integrations.fusion.analysis import ABOUT_CLASSES, Request, fusion_for, traces_of
from fourier_act.integrations.fusion.methods import (
    Fusion,
    fusions_of,
    obstacle_to_fusing,
    set_fusions,
)
from fourier_act.integrations.fusion.shapes import (
    Mlp,
)
from fourier_act.integrations.fusion.stand_ins import REDIRECTS
from fourier_act.integrations.inspection.sites import Site
from fourier_act.integrations.inspection.tracing import (
    Path,
    methods_using,
    names_reached,
    trace,
)
from fourier_act.integrations.inspection.traits import (
    Traits,
    is_function,
)


class FusionPlan:
    def __init__(self, requests: dict[Site, Request]) -> None:
        self.requests = {site.key: request for site, request in requests.items()}
        self.fusions: dict[tuple[nn.Module, str], Fusion] = {}
        self.mlps: dict[Site, tuple[nn.Module, Mlp]] = {}  # the largest that each site is in
        self.changed: set[Site] = set()
        self.redirects: dict[nn.Module, tuple[str | None, ...]] = {}
        self._fusion = cache(partial(fusion_for, self.requests))
        for site, request in requests.items():
            if site.inline and not is_function(request.layer):
                self._redirect(site)
            self._add(site, site.owner, (site.name,))
            if site not in self.mlps or not self.mlps[site][1].last:
                self._add_parent(site)

    def _redirect(self, site: Site) -> None:
        calls = [call for call in trace(site.owner, "forward").calls if call.inline]
        now = (self.requests.get(c.key, Request(c.current, Traits())).layer for c in calls)
        names = zip((call.path[-1] for call in calls), map(is_function, now), strict=True)
        self.redirects[site.owner] = tuple(None if stays else name for name, stays in names)
        self.fusions.setdefault((site.owner, "forward"), Fusion())

    def _add_parent(self, site: Site) -> None:
        """For an MLP that is split over submodules. A list of modules has no code of its own."""
        path: Path = (site.name,)
        for depth in reversed(range(1, len(site.lineage))):
            path = (site.lineage[depth][0], *path)
            if not isinstance(parent := site.lineage[depth - 1][1], nn.ModuleList):
                return self._add(site, parent, path)

    def _add(self, site: Site, module: nn.Module, path: Path) -> None:
        is_split = module is not site.owner
        methods = [] if site.inline and not is_split else methods_using(module, path[0])
        helpers = [name for name in methods if name != "forward"]
        for method in [*helpers, "forward"]:
            if method == "forward" and "forward" not in methods and helpers and site in self.mlps:
                break  # It gets there through a method that is fused.
            planned = self.fusions.get((module, method), Fusion())
            fusion = self._fusion(module, method, is_split or bool(planned.entered))
            earlier = fusions_of(module).get(method, Fusion()).mlps
            mlp = next((each for each in fusion.mlps if each.act == path), None)
            if mlp and (mlp.last or not is_split):
                self.fusions[module, method] = fusion
                self.mlps[site] = module, mlp
                if mlp not in earlier:
                    self.changed.add(site)
            elif any(each.act == path for each in earlier):  # Fusing it saves nothing any more.
                self.fusions[module, method] = fusion

    def apply(self) -> None:
        for module, names in self.redirects.items():
            vars(module)[REDIRECTS] = names
        for (module, method), fusion in self.fusions.items():
            fusions = {**fusions_of(module), method: fusion}
            if not (fusion.routes or REDIRECTS in vars(module)):
                del fusions[method]
            set_fusions(module, fusions)


def obstacle_to_redirecting(site: Site) -> str:
    """A function call can give way to a submodule if the forward always makes the same calls."""
    training, evaluating, contrary = traces = traces_of(site.owner, "forward", False)
    calls = [[repr(call.layer) for call in each.calls if call.inline] for each in traces]
    # Reversed guesses often end in a failed assertion, and then show only the first calls.
    expected = calls[0] if contrary.complete else calls[0][: len(calls[2])]
    if not (training.complete and evaluating.complete) or calls[1:] != [calls[0], expected]:
        return "it is a function call in a forward that branches; make it a submodule"
    if not names_reached(site.owner, "forward").isdisjoint(ABOUT_CLASSES):
        return "it is a function call in a forward that looks at classes; make it a submodule"
    return obstacle_to_fusing(site.owner, "forward")
