"""Runs tests of the Triton backend again, on its compiled PTX and through Triton's own launcher.

Triton's interpreter cannot share a process with its compiler, so each part is a run of pytest.
All of the backend's tests would compile over 1,500 kernels. These parts take every skeleton with
each of its options, and every functor. `TRITON_INTERPRET=0 pytest -k triton` runs them all.
"""

import os
import re
import subprocess
import sys

import pytest
from ptx import machine
from support.backends import HAS_GPU, TRITON_ON_PTX, Target, required
from support.paths import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(HAS_GPU or TRITON_ON_PTX, reason="this run compiles the kernels itself"),
]

# The tests, and pytest's -k among them.
PARTS = {
    "skeletons": (["backends/test_triton.py"], "not (definitions_keep or harmonics or kinks)"),
    "definitions in float64": (["backends/test_triton.py"], "definitions_keep"),
    "functors in float32": (
        [
            "promises/test_accuracy.py::test_values_and_gradients",
            "promises/test_extremes.py::test_values_and_gradients_far_out",
            "promises/test_tails.py::test_the_lower_tail",
        ],
        "triton and float32",
    ),
    "gates": (
        [
            "modules/test_gate.py::test_a_packed_gate_is_its_two_halves",
            "modules/test_clamp.py::test_each_familys_gate",
        ],
        "triton and bfloat16 and (37 or gpt_oss or inkling2)",
    ),
}


def run_compiled(tests, keywords, folder):
    with required(Target("triton")):
        machine.library()
    command = [sys.executable, "-m", "pytest", *(str(ROOT / "tests" / each) for each in tests)]
    command += ["-k", keywords, "--basetemp", folder, "-q", "-rs", "-p", "no:cacheprovider"]
    settings = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"\d+ skipped", done.stdout), done.stdout


@pytest.mark.unsampled
@pytest.mark.parametrize("part", PARTS)
def test_a_part(part, tmp_path):
    run_compiled(*PARTS[part], tmp_path)


def test_one_call_with_every_result(tmp_path):
    """Quick enough for every version of Python and Triton."""
    run_compiled(
        ["backends/test_triton.py::test_every_result_at_once"], "True and bfloat16", tmp_path
    )
