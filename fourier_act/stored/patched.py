"""What releases 0.1 and 0.2 pickled of a patched module. It is patched afresh as it is opened."""

import warnings
from typing import Any

from torch import nn

from fourier_act.integrations.inspection.sites import find_sites
from fourier_act.integrations.methods.patched import Request, is_whole, set_requests
from fourier_act.integrations.methods.planning import treat
from fourier_act.modules.parameters import is_ours


class Fusion:
    """In 0.2: whether to recompute at each activation's path, a flag, and the replaced calls."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> "Fusion":
        made = super().__new__(cls)
        made.fields = fields
        return made


class _Unused:
    def __new__(cls, *fields: Any) -> "_Unused":
        return super().__new__(cls)


Assumption = Known = Plan = Step = Traced = _Unused


def blank(base: Any, methods: Any) -> nn.Module:
    def __setstate__(self: nn.Module, state: dict[str, Any]) -> None:
        fusions = state.pop("_fusions", None)
        self.__class__ = base
        base.__setstate__(self, state)
        if fusions is None:  # Release 0.1 put one of our activations in each MLP that it fused.
            sites = find_sites(self) if is_whole(self) else []
            treat(self, [site for site in sites if is_ours(site.layer)], False)
        elif isinstance(fusions.get("forward"), _Unused):  # an activation that is one kernel
            set_requests(self, {"forward": Request(is_kernel=True)})
        elif is_whole(self):
            _patch_again(self, fusions)
        else:
            fields = {method: each.fields for method, each in fusions.items()}
            set_requests(self, {m: Request(each[0], calls=each[2]) for m, each in fields.items()})

    return object.__new__(type(base)(base.__name__, (base,), {"__setstate__": __setstate__}))  # type: ignore[no-any-return]


_blank = blank  # its name in 0.1


def _patch_again(module: nn.Module, fusions: dict[str, Fusion]) -> None:
    places = {".".join(p): flag for each in fusions.values() for p, flag in each.fields[0].items()}
    # A call that a submodule has replaced need be in no MLP.
    sites = [
        s
        for s in find_sites(module)
        if s.path in places or (s.owner is module and s.is_replaced_call)
    ]
    treat(module, [each for each in sites if not places.get(each.path)], False)
    recomputing = treat(module, [each for each in sites if places.get(each.path)], True)
    if not all(each.block for each in recomputing.values()):
        warnings.warn(
            f"recompute=True no longer applies to {type(module).__name__}, which is more than an "
            "MLP: put torch.utils.checkpoint around it",
            stacklevel=2,
        )
