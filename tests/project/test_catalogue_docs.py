"""The catalogue's table in the manual is current."""

import runpy

from support.paths import DOCS

import fourier_act as fa


def test_the_table_is_current():
    page = (DOCS / "activations.md").read_text(encoding="utf-8")
    with_table = runpy.run_path(str(DOCS / "make_reference.py"))["with_table"]
    assert with_table(page) == page, "run python docs/make_reference.py"
    assert all(f"| `{name}` |" in page for name in fa.ALL_ACTIVATIONS)
