"""Runs a script as if only fourier-act and its requirements were installed.

Usage: python required_only.py SCRIPT
"""

import runpy
import sys
from importlib import metadata
from importlib.machinery import PathFinder

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def required_by(name):
    """The distributions that pip installs for this one, with no extras."""
    found, pending = set(), [name]
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in found:
            found.add(name)
            listed = map(Requirement, metadata.requires(name) or ())
            pending += [r.name for r in listed if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


def hide_all_but(distributions):
    hidden = {
        package
        for package, owners in metadata.packages_distributions().items()
        if distributions.isdisjoint(map(canonicalize_name, owners))
    }

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in hidden else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    for name in [each for each in sys.modules if each.partition(".")[0] in hidden]:
        del sys.modules[name]


if __name__ == "__main__":
    del sys.path[0]  # this folder
    hide_all_but(required_by("fourier-act"))
    runpy.run_path(sys.argv[1], run_name="__main__")
