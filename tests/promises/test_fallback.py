"""When the plain formula runs, and that no test of a fused backend can pass on it."""

import json
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from support.backends import PlainFormulaRan, each_fused_backend, forgetting_calls
from support.cases import CASES, pick
from support.exact import check

import fourier_act as fa
from fourier_act import backends
from fourier_act.ops import dispatch

WITHOUT_THE_LIBRARY = """
import json, sys, warnings
sys.modules["fourier_act._cpu"] = None  # so that importing it fails
import pytest, torch
import fourier_act as fa

x = torch.tensor([-0.5, 0.75], requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name in ("fourier", "mish", "fourier", "silu"):
        value = fa.get_activation(name)(x)
        value.sum().backward()
seen = {"warnings": [str(w.message) for w in caught], "silu": value.tolist()}
seen["backend"] = fa.backend_for("cpu")
try:
    with fa.use_backend("cpu"):
        fa.functional.silu(x)
except fa.BackendUnavailable as error:
    seen["error"] = str(error)
pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1], "-k", "cpu and sine"])
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def without_the_library():
    """What a process sees when the CPU kernels were never built, and pytest's summary there."""
    tests = Path(__file__).with_name("test_tails.py")
    command = [sys.executable, "-c", WITHOUT_THE_LIBRARY, str(tests)]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    *_, summary, seen = output.splitlines()
    return {**json.loads(seen), "summary": summary}


@pytest.mark.slow
@pytest.mark.unsampled
def test_without_the_library_the_plain_formula_runs_after_one_warning(without_the_library):
    (warning,) = without_the_library["warnings"]
    assert "plain" in warning
    assert "no _cpu library" in warning
    assert without_the_library["backend"] == "reference"
    assert without_the_library["silu"] == pytest.approx([-0.188770, 0.509384], abs=1e-6)


@pytest.mark.slow
@pytest.mark.unsampled
def test_without_the_library_asking_for_it_is_an_error(without_the_library):
    assert "no _cpu library" in without_the_library["error"]


@pytest.mark.unsampled
def test_without_the_library_its_tests_fail(without_the_library):
    summary = without_the_library["summary"]
    assert "error" in summary
    assert "passed" not in summary
    assert "skipped" not in summary


def test_with_the_library_it_is_the_default():
    assert fa.backend_for("cpu") == "cpu"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_meta_device_runs_the_plain_formula_without_a_warning(case):
    module = case.build("meta", torch.bfloat16, channels=3)
    x = torch.empty(2, 3, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        value = module(x)
        value.sum().backward()
    assert (value.shape, value.dtype, value.device) == (x.shape, x.dtype, x.device)
    assert all(leaf.grad.shape == leaf.shape for leaf in (x, *module.parameters()))


@pytest.mark.parametrize(
    ("name", "device"), [("cuda", "cpu"), ("cpu", "meta"), ("triton", "meta"), ("cuda", "meta")]
)
def test_a_backend_asked_for_by_name_never_falls_back(name, device):
    with fa.use_backend(name), pytest.raises(fa.BackendUnavailable, match=f"the {name} backend"):
        fa.functional.silu(torch.zeros(3, device=device))


def test_the_choice_ends_with_its_block_and_stays_in_its_thread():
    seen = []
    with fa.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), fa.use_backend("cpu"):
            raise ZeroDivisionError
        other = threading.Thread(target=lambda: seen.append(fa.backend_for("cpu")))
        other.start()
        other.join()
        seen.append(fa.backend_for("cpu"))
    assert [*seen, fa.backend_for("cpu")] == ["cpu", "reference", "cpu"]


def _choose_the_reference(name, op, x):
    return backends.load("reference", x.device)


SABOTAGE = {
    "the choice of backend": [(backends, "choose", _choose_the_reference)],
    "forward": [(dispatch, name, lambda *_: False) for name in ("in_memory", "dispatchable")],
    "backward": [(dispatch, "for_backward", lambda *_: dispatch.PLAIN)],
}


@pytest.mark.parametrize("patches", SABOTAGE.values(), ids=SABOTAGE)
@pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)
def test_a_silent_fallback_fails_the_test_that_meets_it(backend, patches, monkeypatch):
    (case,) = pick("fourier")
    module, x = case.build(backend.device), torch.randn(8, device=backend.device)
    check(case, module, x, x)
    for patch in patches:
        monkeypatch.setattr(*patch)
    with pytest.raises(PlainFormulaRan), forgetting_calls():
        check(case, module, x, x)
