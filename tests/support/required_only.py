"""Runs a script as if only fourier-act and its requirements were installed.

Usage: python required_only.py SCRIPT
"""

import re
import runpy
import sys
from ast import literal_eval
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def installed_with_the_project():
    """The distributions that `pip install .` brings."""
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8")
    # Python 3.10 has no tomllib.
    listed = literal_eval(re.search(r"^dependencies = (.*?\])$", project, re.M | re.S)[1])
    found, pending = {"fourier-act"}, [Requirement(each).name for each in listed]
    while pending:
        name = canonicalize_name(pending.pop())
        if name not in found:
            found.add(name)
            listed = map(Requirement, metadata.requires(name) or ())
            pending += [r.name for r in listed if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


def hide_all_but(distributions):
    needed, optional = set(), set()
    for each in metadata.distributions():
        # packages_distributions() misses most packages on Python 3.10.
        files = (each.read_text("RECORD") or "").splitlines()
        names = needed if canonicalize_name(each.metadata["Name"]) in distributions else optional
        names.update(re.split("[/.]", file)[0] for file in files)
    hidden = optional - needed

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in hidden else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    for name in [each for each in sys.modules if each.partition(".")[0] in hidden]:
        del sys.modules[name]


if __name__ == "__main__":
    del sys.path[0]  # this folder
    hide_all_but(installed_with_the_project())
    runpy.run_path(sys.argv[1], run_name="__main__")
