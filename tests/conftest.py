"""Settings and fixtures for the whole suite."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
# With TRITON_INTERPRET=0, the kernels are compiled and their PTX runs on the interpreter in ptx/.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "suite",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("suite")

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="N", help="run only N tests of each file")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="fourier-act-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["FOURIER_ACT_CACHE"] = cache.name
    if count := config.getoption("sample"):
        from support.sample import Sample

        config.pluginmanager.register(Sample(count, Path(__file__).parent))


def pytest_generate_tests(metafunc):
    from support import backends

    choices = {"backend": backends.each_backend, "kernels": backends.each_set_of_kernels}
    for fixture, targets in choices.items():
        if fixture in metafunc.fixturenames and not _parametrized(metafunc, fixture):
            both = metafunc.definition.get_closest_marker("both_roundings")
            unfused = backends.each_unfused_backend() if both else []
            metafunc.parametrize(fixture, targets() + unfused, indirect=True, ids=str)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Only float32's bounds are fine enough to be worth a second run, with other roundings."""

    def is_needless(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        unfused = any(getattr(given.get(name), "unfused", False) for name in ("backend", "kernels"))
        return unfused and given.get("dtype", torch.float32) is not torch.float32

    items[:] = [item for item in items if not is_needless(item)]


def _parametrized(metafunc, fixture):
    marks = metafunc.definition.iter_markers("parametrize")
    names = [mark.args[0] for mark in marks]
    return any(
        fixture in (n.replace(" ", "").split(",") if isinstance(n, str) else n) for n in names
    )


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _small_inputs_are_fused(request):
    """Tests have tiny inputs, for which the model's own code would run as it is the faster."""
    if request.node.get_closest_marker("real_thresholds"):
        yield
        return
    from fourier_act.fuser import running
    from fourier_act.integrations.methods import patched

    with (
        mock.patch.object(running, "FEW_IN_TRAINING", 0),
        mock.patch.object(patched, "FEW_TO_REBUILD", 0),
    ):
        yield


@pytest.fixture
def backend(request):
    """Runs the test on each backend of this machine, and gives its `.name` and `.device`.

    On a fused backend the test fails if the plain formula runs instead. To narrow the choice:
    `@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)`.
    """
    from support.backends import running_on

    with running_on(request.param) as target:
        yield target


@pytest.fixture
def kernels(request):
    """As `backend`, with the CPU backend once for each instruction set that this machine runs."""
    from support.backends import running_on

    with running_on(request.param) as target:
        yield target
