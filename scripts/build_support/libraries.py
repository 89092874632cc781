"""Carries out a recipe, unless its result is still there from the last time."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

from build_support import tools
from build_support.recipes import LIBRARY, Recipe
from fourier_act import toolchain
from fourier_act.atomic import replacing
from fourier_act.catalogue.definition import FUNCTORS

KEPT = Path(__file__).parents[2] / "build" / "native"


@cache
def _functors_header() -> bytes:
    from fourier_act.codegen.cpp import functors_header  # It loads SymPy, which takes a while.

    return functors_header(each for each in FUNCTORS.values() if each.definition.built_in).encode()


def build(name: str, recipe: Recipe, jobs: int) -> Path:
    """The folder of the library and its objects, named by a hash of all that they are made from."""
    inputs = repr((recipe, toolchain.source_hash())).encode() + _functors_header()
    folder = KEPT / name / hashlib.sha256(inputs).hexdigest()[:24]
    if (folder / LIBRARY).is_file():
        print(f"{name} is up to date", flush=True)
        return folder
    print(f"compiling {name}", *map(" ".join, recipe.compile), sep="\n", flush=True)
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.parent.mkdir(parents=True)
    with replacing(folder) as scratch:
        scratch.mkdir()
        (scratch / "generated_functors.h").write_bytes(_functors_header())
        tools.run_all(recipe.compile, scratch, jobs)
        tools.run(recipe.link, scratch)
        if not (scratch / LIBRARY).is_file():
            raise tools.NotBuilt(f"{recipe.link[0]} reported success, but wrote no library")
    return folder
