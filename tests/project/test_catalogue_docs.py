"""The pages about the catalogue: their examples run, and their table is current."""

import re
import runpy

import pytest
from support.paths import DOCS

import fourier_act as fa


@pytest.mark.parametrize("page", ["activations", "choosing", "configuration", "custom-activations"])
def test_the_examples_run(page, monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": __name__})


def test_the_table_is_current():
    page = (DOCS / "activations.md").read_text(encoding="utf-8")
    with_table = runpy.run_path(str(DOCS / "make_reference.py"))["with_table"]
    assert with_table(page) == page, "run python docs/make_reference.py"
    assert all(f"| `{name}` |" in page for name in fa.ALL_ACTIVATIONS)
