"""Huge inputs, overflow, NaN and infinite gradients. test_accuracy.py covers x up to 65504."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from support import inputs
from support.cases import CASES, DEFAULTS, DTYPES, KINDS, pick, ratio, variant
from support.exact import (
    EARLY_OVERFLOW,
    array,
    assert_within,
    expect,
    promised_elements,
    run,
    run_plain,
)

import fourier_act as fa

EACH_FORMULA = DEFAULTS + pick(
    "eelu:training",
    "softexp:mixed",
    "fourier:K=3",
    "raf:version=B",
    "raf:version=C",
    "raf:version=N",
    "raf:scaled",
)
IN_FLOAT32_OR_EACH_DTYPE = [
    pytest.param(case, dtype, id=f"{case}-{dtype}")
    for case in EACH_FORMULA
    for dtype in (DTYPES if case in KINDS else [torch.float32])
]
HIGH_DEGREES = [
    ratio("A", 7, 7),
    ratio("B", 16, 1),
    ratio("C", 1, 16),
    ratio("N", 8, 6),
    variant("raf", degrees=(7, 7), state={"numerator": 100, "denominator": 100}),
    variant("raf", degrees=(16, 16)),
    variant("raf", degrees=(16, 16), version="B", approx_func="identity"),
]

# A product of one of these arguments with x overflows, although the result does not.
STEEP = [
    variant("nl_relu", beta=1e3),
    variant("hexpo", b=1e-3, d=1e-3),
    variant("celu", alpha=1e-3),
    variant("pelu", alpha=0.11, beta=0.14),
    variant("pelu", alpha=1e3, beta=0.14),
    variant("mpelu", alpha=1e3, beta=1e3),
    variant("eelu", alpha=1e3, beta=1e3),
    variant("preu", alpha=1e3, beta=1e3),
    variant("softexp", alpha=-1e3),
    variant("softexp", alpha=1e3),
    variant("snake", alpha=1e3),
    variant("snake_beta", alpha=4.0),
    variant("dyt", alpha=1e3, weight=1e3),
    variant("swish", beta=1e3),
    variant("swish_trainable", beta=-1e3),
]
FAR_CASES = [case for case in CASES + STEEP if case.name != "raf"]
FAR_DTYPES = [torch.bfloat16, torch.float32, torch.float64]


@cache
def far_problem(case, dtype, device):
    x = inputs.far_range(dtype)
    if case.has_rows:  # The sum of one of the last two rows is far beyond float32.
        x = torch.stack([x, x.abs(), x[255:256].repeat(512), x[-4:].repeat(128)])
    x = x.to(device)
    module = case.build(device, dtype, channels=len(x))
    grad = inputs.upstream(x.shape, dtype, device)
    if "omega" in case.learnable:  # whose gradient is one sum, which should fit
        grad = grad / 4096
    return module, x, grad, expect(case, module, x, grad)


def assert_right_far_out(case, found, bounds, x):
    """Every result that fits is finite. Where two ulps of x are whole turns, that is all."""
    for name, bound in bounds.items():
        promised = promised_elements(name, bound, found[name].dtype)
        assert np.isfinite(array(found[name])[promised]).all(), name
    if case.name in ("snake", "snake_beta"):  # whose value, x and a ripple, is still known
        assert_within({"value": found["value"]}, {"value": bounds["value"]}, x)
    elif case.name not in ("fourier", "sine"):
        assert_within(found, bounds, x)


@pytest.mark.parametrize("dtype", FAR_DTYPES, ids=str)
@pytest.mark.parametrize("case", FAR_CASES, ids=str)
@pytest.mark.both_roundings
def test_values_and_gradients_far_out(kernels, case, dtype):
    module, x, grad, bounds = far_problem(case, dtype, kernels.device)
    assert_right_far_out(case, run(module, x, grad), bounds, x)


@pytest.mark.parametrize("case", FAR_CASES, ids=str)
def test_the_plain_formula_far_out_in_float32(case):
    module, x, grad, bounds = far_problem(case, torch.float32, torch.device("cpu"))
    assert_right_far_out(case, run_plain(module, x, grad), bounds, x)


@cache
def wide_problem(case, dtype, device):
    x = inputs.wide_range(dtype)[1::8].contiguous().to(device)
    module = case.build(device, dtype, channels=len(x))
    grad = inputs.upstream(x.shape, dtype, device)
    return module, x, grad, expect(case, module, x, grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", HIGH_DEGREES, ids=str)
def test_raf_is_finite_at_any_degree(kernels, case, dtype):
    x = torch.cat([torch.logspace(-8, math.log10(inputs.LARGEST), 63), torch.zeros(1)])
    x = torch.cat([x, -x]).clamp(-inputs.LARGEST, inputs.LARGEST).to(kernels.device, dtype)
    module, grad = case.build(x.device, dtype), torch.ones_like(x)
    found = run(module, x, grad)
    for name, (exact, error) in expect(case, module, x, grad).items():
        representable = abs(exact) + error < torch.finfo(found[name].dtype).max
        assert np.isfinite(array(found[name])[representable]).all(), name


@pytest.mark.parametrize(
    "case",
    [
        variant("softexp", alpha=4.0),
        variant("mpelu", alpha=0.01, beta=-4.0),
        variant("preu", alpha=1e-4, beta=-4.0),
    ],
    ids=str,
)
def test_an_exponential_that_overflows_early_gives_an_infinity_of_the_right_sign(kernels, case):
    x = torch.linspace(20, 32, 512, device=kernels.device)
    x = x if case.name == "softexp" else -x
    module, grad = case.build(x.device, channels=len(x)), torch.ones_like(x)
    found, bounds = run(module, x, grad), expect(case, module, x, grad)
    for name in case.learnable:  # a sum, which an infinite term can turn into NaN
        overflowed = found[name].new_tensor(bounds[name].exact * math.inf)
        found[name] = torch.where(found[name].isnan(), overflowed, found[name])
    assert_within(found, bounds, x, EARLY_OVERFLOW)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("harmonics", "omega"), [(1, 1.0), (2, 1.0), (3, 0.3), (64, 1.0)])
@pytest.mark.both_roundings
def test_the_fourier_series_is_bounded_at_any_finite_angle(kernels, harmonics, omega, dtype):
    """One harmonic alone is the worst case, since it reaches the bound."""
    sizes = torch.finfo(dtype).max ** torch.linspace(0, 0.999, 511, dtype=torch.float64)
    sizes = torch.cat([sizes, sizes.new_tensor([torch.finfo(dtype).max])])
    x = torch.cat([sizes, -sizes]).to(kernels.device, dtype)
    for column in (harmonics, 2 * harmonics):
        coefficients = torch.zeros(2 * harmonics + 1, device=x.device)
        coefficients[column] = 1
        assert fa.functional.fourier(x, coefficients, omega).double().abs().max() <= 1.0001
    assert fa.functional.sine(x, omega).double().abs().max() <= 1.0001


@pytest.mark.parametrize(("case", "dtype"), IN_FLOAT32_OR_EACH_DTYPE)
def test_nan_gives_nan_and_spoils_no_other_element(kernels, case, dtype):
    x = inputs.normal((4, 35), dtype, kernels.device)
    x[0, 0], x[1, 17], x[2, 34] = math.nan, -math.nan, math.nan
    spoiled = x.isnan().any(-1, keepdim=True).expand_as(x) if case.has_rows else x.isnan()
    with torch.no_grad():
        assert torch.equal(case.build(x.device, dtype, channels=35)(x).isnan(), spoiled)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_to_16_bits_keeps_a_nan_of_any_bits(kernels, dtype):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32)
    weight = bits.view(torch.float32).repeat(16).to(kernels.device)
    assert fa.functional.prelu(-torch.ones_like(weight, dtype=dtype), weight).isnan().all()


@pytest.mark.parametrize(("case", "dtype"), IN_FLOAT32_OR_EACH_DTYPE)
def test_a_non_finite_upstream_gradient_stays_non_finite(kernels, case, dtype):
    module, x, grad, bounds = wide_problem(case, dtype, kernels.device)
    overflowed = grad * math.inf
    overflowed[::3] = math.nan
    found = run(module, x, overflowed)
    for name in found.keys() - {"value"}:
        assert not np.isfinite(array(found[name])[bounds[name].exact != 0]).any(), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 64])
def test_input_scaling_of_a_constant_or_nearly_constant_row_is_finite(kernels, width, dtype):
    (case,) = pick("raf:scaled")
    levels = torch.tensor([0, -3, inputs.LARGEST, 0, 0, 0], dtype=torch.float64)
    x = levels[:, None].repeat(1, width)
    if dtype != torch.float16:  # whose gradient through so small a span does not fit it
        x[3:, 0] = x.new_tensor([1e-44, 1e-30, 1e-18])
    x = x.to(kernels.device, dtype)
    found = run(case.build(x.device, dtype), x, inputs.upstream(x.shape, dtype, x.device))
    assert all(result.isfinite().all() for result in found.values())
