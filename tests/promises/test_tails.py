"""Small results keep their relative accuracy."""

import mpmath
import numpy as np
import pytest
import torch
from support.cases import CASES
from support.exact import array, expect, run

import fourier_act as fa

pytestmark = pytest.mark.both_roundings

RELATIVE_ERROR = 1e-3
LOWER_TAILS = {
    "gelu": lambda x: x * mpmath.ncdf(x),
    "silu": lambda x: x / (1 + mpmath.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "softplus": lambda x: mpmath.log(1 + mpmath.exp(x)),
    "mish": lambda x: x * mpmath.tanh(mpmath.log(1 + mpmath.exp(x))),
}
TANH_AND_EXPM1 = "tanh ptanh lisht hexpo elu selu celu pelu mpelu felu eelu pdelu elish hardelish"

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.mark.parametrize("name", LOWER_TAILS)
@each_dtype
def test_the_lower_tail(kernels, name, dtype):
    x = torch.linspace(-8, 0, 65, dtype=dtype, device=kernels.device)
    with mpmath.workdps(30):
        exact = [float(LOWER_TAILS[name](mpmath.mpf(point))) for point in x.tolist()]
    found = getattr(fa.functional, name)(x)
    np.testing.assert_allclose(array(found), exact, rtol=RELATIVE_ERROR, atol=0)


@pytest.mark.parametrize("case", [c for c in CASES if c.name in TANH_AND_EXPM1.split()], ids=str)
@each_dtype
def test_tanh_and_expm1_next_to_zero(kernels, case, dtype):
    """In the value, and in the gradient of alpha, which is e^x - 1 itself."""
    x = torch.tensor([-1e-7, 1e-7], dtype=dtype, device=kernels.device)
    module, grad = case.build(x.device, dtype, channels=2), torch.ones_like(x)
    found, bounds = run(module, x, grad), expect(case, module, x, grad)
    for name in found.keys() & {"value", "alpha"}:
        np.testing.assert_allclose(array(found[name]), bounds[name].exact, RELATIVE_ERROR, 0)


@pytest.mark.parametrize(("harmonics", "k"), [(1, 1), (2, 1), (2, 2), (21, 21)])
@each_dtype
def test_sine_next_to_zero(kernels, harmonics, k, dtype):
    x = torch.tensor([-1e-7, 1e-7], dtype=dtype, device=kernels.device)
    coefficients = x.new_zeros(2 * harmonics + 1)
    coefficients[harmonics + k] = 1
    found = fa.functional.fourier(x, coefficients)
    np.testing.assert_allclose(array(found), np.sin(k * array(x)), RELATIVE_ERROR, 0)
