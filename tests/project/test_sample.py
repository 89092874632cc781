"""The sample of the tests that runs on the oldest and the newest versions."""

import os
import subprocess
import sys

import pytest
from support.paths import ROOT
from support.sample import FEATURES

pytestmark = pytest.mark.slow

CONFTEST = """
from support.sample import Sample
def pytest_configure(config):
    config.pluginmanager.register(Sample(2, config.rootpath))
"""
TESTS = """
import pytest
@pytest.mark.parametrize("case", range(9))
def test_many(case): pass
def test_one(): pass
@pytest.mark.unsampled
def test_costly(): assert False
@pytest.mark.xdist_group("costly")
def test_grouped(): assert False
"""


def run(folder, **files):
    (folder / "conftest.py").write_text(CONFTEST)
    for area, text in {**dict.fromkeys(FEATURES, TESTS), **files}.items():
        (folder / area).mkdir()
        (folder / area / f"test_{area}.py").write_text(text)
    settings = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v"]
    return subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )


def test_each_file_gives_different_functions_and_none_that_is_left_out(tmp_path):
    result = run(tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("PASSED") == 2 * len(FEATURES)
    assert result.stdout.count("test_one PASSED") == len(FEATURES)


@pytest.mark.parametrize("area", ["export", "new_folder"])
def test_an_area_in_which_nothing_passed_fails_the_run(tmp_path, area):
    result = run(tmp_path, **{area: "import pytest\ndef test_skipped(): pytest.skip()"})
    assert result.returncode == 1
    assert f"No test of the sample passed in: {area}\n" in result.stdout
