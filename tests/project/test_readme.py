"""The manual's examples run, and no page links to a file or heading that is not there."""

import re
import subprocess
import sys

import pytest
from support.graphs import run_page
from support.paths import DOCS, ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
# Each of these is run beside the tests of its subject, which have what it needs.
RUN_ELSEWHERE = {"compiling.md", "distributed.md", "patching.md", "saving.md", "study.md"}
WITH_EXAMPLES = {page.name for page in PAGES[2:] if "```python" in page.read_text("utf-8")}
CHECKS = """
(curve,) = fa.activation_parameters(model)
assert len(fa.activation_parameters(network)) == 1
assert not curve.any()

from importlib.util import find_spec

assert not any(map(find_spec, ["timm", "transformers", "peft", "matplotlib", "sklearn", "tqdm"]))
"""


@pytest.mark.slow
def test_the_readmes_example_needs_no_optional_library(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    script = tmp_path / "example.py"
    script.write_text(example + CHECKS, "utf-8")
    subprocess.run([sys.executable, ROOT / "tests/support/required_only.py", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(WITH_EXAMPLES - RUN_ELSEWHERE))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
