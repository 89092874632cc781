"""A missing tool skips the GPU backends' tests, but never in CI."""

from unittest import mock

import pytest
from support.backends import Target, required

import fourier_act as fa
from ptx.build import Missing

NOT_BUILT = fa.BackendUnavailable("its library was not built")
SKIP, FAIL = pytest.skip.Exception, pytest.fail.Exception


@pytest.mark.parametrize(
    ("ci", "nvcc", "error", "outcome", "reason"),
    [
        ("", None, NOT_BUILT, SKIP, "there is no nvcc"),
        ("true", None, NOT_BUILT, FAIL, "there is no nvcc.*CI must not skip"),
        ("", "nvcc", NOT_BUILT, FAIL, "was not built"),
        ("", "nvcc", Missing("no cuobjdump"), SKIP, "no cuobjdump"),
        ("true", "nvcc", Missing("no cuobjdump"), FAIL, "no cuobjdump.*CI must not skip"),
    ],
)
def test_what_is_missing(monkeypatch, ci, nvcc, error, outcome, reason):
    monkeypatch.setenv("CI", ci)
    with (
        mock.patch("shutil.which", return_value=nvcc),
        pytest.raises((SKIP, FAIL), match=reason) as raised,
        required(Target("cuda")),
    ):
        raise error
    assert raised.type is outcome
