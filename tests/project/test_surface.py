"""What `import` and `help` show of the package."""

import re

import fourier_act as fa
from fourier_act.config import describe
from fourier_act.modules.lookup import ALL_KEYS, ENTRIES


def test_a_star_import_gives_the_public_names_and_no_inner_package():
    names = {}
    exec("from fourier_act import *", names)
    assert {each.class_name for each in describe()} <= names.keys()
    assert {"functional", "primitives", "patch", "fuse", "use_backend"} <= names.keys()
    assert not {"modules", "ops", "config", "stored", "torch"} & names.keys()
    assert len(set(fa.__all__)) == len(fa.__all__) == len(names) - 1  # with __builtins__


def test_the_help_of_patch_names_every_key_of_the_curves_and_no_wrong_one():
    named = set(re.findall(r"\b[a-z]+_\w+", fa.patch.__doc__.partition("keys:")[2]))
    assert {*ENTRIES["fourier"].keys, *ENTRIES["raf"].keys} <= named <= set(ALL_KEYS)
