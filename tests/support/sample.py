"""`pytest --sample N` runs N tests of each file: the same ones each time, and with no list to keep.

Tests marked `unsampled` are left out, and so are those of an `xdist_group`, which share a long
compilation or need much memory.
"""

import zlib
from collections import defaultdict
from itertools import chain, zip_longest

import pytest

# Besides each folder, these features depend most on other libraries' versions.
FEATURES = ("compile", "export", "patch", "saving")


def pick(items, count):
    """Of one file. Each function gives a case before any gives a second."""
    functions = defaultdict(list)
    for item in sorted(items, key=lambda item: _shuffled(item.name)):
        if not (item.get_closest_marker("unsampled") or item.get_closest_marker("xdist_group")):
            functions[item.originalname].append(item)
    rounds = zip_longest(*(functions[name] for name in sorted(functions, key=_shuffled)))
    return [item for item in chain.from_iterable(rounds) if item][:count]


def _shuffled(name):
    return zlib.crc32(name.encode()), name


class Sample:
    """Fails the run if no test passed in some folder or feature."""

    def __init__(self, count, tests):
        self.count = count
        folders = {path.parent.name for path in tests.glob("*/test_*.py")}
        self.untested = {*(f"/{folder}/" for folder in folders), *FEATURES}

    @pytest.hookimpl(trylast=True)  # after -m and -k
    def pytest_collection_modifyitems(self, config, items):
        files = defaultdict(list)
        for item in items:
            files[item.path].append(item)
        chosen = {item for group in files.values() for item in pick(group, self.count)}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self.untested -= {area for area in self.untested if area in f"/{report.fspath}"}

    def pytest_sessionfinish(self, session):
        if self.untested and not session.config.option.collectonly:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter, config):
        if self.untested and not config.option.collectonly:
            areas = ", ".join(sorted({area.strip("/") for area in self.untested}))
            terminalreporter.write_line(f"No test of the sample passed in: {areas}", red=True)
