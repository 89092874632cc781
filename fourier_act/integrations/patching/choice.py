"""`targets` and `exclude`, with which a user narrows or overrules the choice of activations."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from fourier_act.integrations.inspection.sites import Site, find_sites, path_of

Pattern = str | type[nn.Module]
Patterns = Pattern | Iterable[Pattern] | None


class Choice:
    """A model's activations, and what the user said of each."""

    def __init__(self, model: nn.Module, targets: Patterns, exclude: Patterns) -> None:
        self.model = model
        self.targets = None if targets is None else _checked("targets", targets)
        self.exclude = [] if exclude is None else _checked("exclude", exclude)
        self.sites = find_sites(model, self._names_exactly)
        for argument, patterns in (("targets", self.targets or []), ("exclude", self.exclude)):
            for pattern in patterns:
                if not any(_is(pattern, site) or _is_around(pattern, site) for site in self.sites):
                    raise ValueError(
                        f"{argument} has {pattern!r}, which matches no activation and no module "
                        "around one. patch(model, dry_run=True) lists their paths"
                    )

    def _names_exactly(self, path: str, layer: nn.Module) -> bool:
        return any(each in (path, type(layer)) for each in self.targets or ())

    def reason_to_leave(self, site: Site) -> str:
        if any(_is(each, site) or _is_around(each, site) for each in self.exclude):
            return "it is excluded"
        if self.targets is None or any(_is(p, site) or _is_around(p, site) for p in self.targets):
            return ""
        return "it is not among the targets"

    def insists_on(self, site: Site) -> bool:
        """A target that matches a module around the activation only says where to look."""
        return any(_is(each, site) and not _is_around(each, site) for each in self.targets or ())


def _checked(argument: str, given: Any) -> list[Pattern]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | nn.Module)
    patterns = list(given) if is_several else [given]
    for each in patterns:
        if not (isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module))):
            raise TypeError(f"{argument} must hold path globs or module classes, got {each!r}")
    return patterns


def _matches(pattern: Pattern, path: str, layer: Any) -> bool:
    return fnmatchcase(path, pattern) if isinstance(pattern, str) else isinstance(layer, pattern)


def _is(pattern: Pattern, site: Site) -> bool:
    return _matches(pattern, site.path, site.layer)


def _is_around(pattern: Pattern, site: Site) -> bool:
    outer = (site.lineage[: depth + 1] for depth in range(len(site.lineage)))
    return any(_matches(pattern, path_of(each), each[-1][1]) for each in outer)
