"""Values, derivatives and each term of a parameter gradient, from 0 out to 65504."""

from functools import cache

import pytest
import torch
from support import inputs
from support.cases import CASES, DTYPES, pick, variant
from support.exact import assert_within, check, expect, run, tamed

pytestmark = pytest.mark.both_roundings

# Each has a pole or overflows in the range. A gradient that sums those elements has no bound.
UNBOUNDED = pick("mpelu:alpha=-1.5,beta=-0.2", "softexp:alpha=0.3", "raf:version=N")


@cache
def problem(case, dtype, device, per_channel):
    """A module, x, an upstream gradient and their bounds, made once for all backends."""
    x = inputs.wide_range(dtype, inputs.LARGEST / max(1, case.arguments.get("omega", 1)))
    if case.has_rows:  # rows about zero, rows of every size, and rows far from zero
        x = torch.cat([x.view(8, -1)[:, ::2], x.view(-1, 16).T[:2], x.view(16, -1)[::4]])
    x = x.to(device)
    module = case.build(device, dtype, channels=len(x) if per_channel else None)
    if case in UNBOUNDED and not per_channel:
        x = tamed(case, module, x)
    grad = inputs.upstream(x.shape, dtype, device)
    return module, x, grad, expect(case, module, x, grad)


def check_problem(case, dtype, device, per_channel):
    module, x, grad, bounds = problem(case, dtype, device, per_channel)
    found = run(module, x, grad)
    assert found["value"].dtype == found["x"].dtype == dtype
    assert_within(found, bounds, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(kernels, case, dtype):
    check_problem(case, dtype, kernels.device, per_channel=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", [case for case in CASES if case.has_channels], ids=str)
def test_each_term_of_a_parameter_gradient(kernels, case, dtype):
    """With one element in each channel, a parameter's gradient is a single term."""
    check_problem(case, dtype, kernels.device, per_channel=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("alpha", [0.01, -0.01])
def test_softexp_where_dividing_by_alpha_starts_to_cancel(kernels, alpha, dtype):
    """The gradient in alpha is then a large number, and the difference of two larger ones."""
    case, x = variant("softexp", alpha=alpha), torch.linspace(-90, 90, 8192, dtype=dtype)
    x = x.to(kernels.device)
    check(case, case.build(x.device, dtype, channels=len(x)), x, torch.ones_like(x))
