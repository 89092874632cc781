"""What the pickles of release 0.1 name in a fused module. It is fused afresh as it is opened."""

from typing import Any

from torch import nn

from fourier_act.integrations.fusion.analysis import Request
from fourier_act.integrations.fusion.planning import FusionPlan
from fourier_act.integrations.inspection.sites import find_sites
from fourier_act.modules.parameters import is_ours


class _Unused:
    def __new__(cls, *fields: Any) -> "_Unused":
        return super().__new__(cls)


Assumption = Fusion = Plan = Step = _Unused


def _blank(base: Any, fusions: Any) -> nn.Module:
    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        self.__class__ = base
        base.__setstate__(self, state)
        # That release put one of our activations in each MLP that it fused.
        sites = [site for site in find_sites(self) if is_ours(site.layer)]
        FusionPlan({site: Request(site.layer, site.traits) for site in sites}).apply()

    return object.__new__(type(base)(base.__name__, (base,), {"__setstate__": __setstate__}))  # type: ignore[no-any-return]
