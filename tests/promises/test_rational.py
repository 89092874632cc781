"""RAF where its terms cancel or overflow. Fractions are the oracle, since float64 overflows too."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import variant
from support.exact import assert_within, expect, run, run_plain, tamed

import fourier_act as fa

DTYPES = [torch.bfloat16, torch.float32, torch.float64]
# Each is (version, degrees, how many of the top coefficients of P and of Q are zero).
SHAPES = [
    *[(version, (5, 4), (0, 0)) for version in "ABCN"],
    ("A", (7, 7), (0, 0)),
    ("N", (6, 5), (0, 1)),
    ("B", (7, 7), (5, 7)),
    ("C", (1, 16), (0, 0)),
    ("B", (16, 1), (0, 0)),
    ("A", (16, 16), (0, 0)),
    ("N", (16, 15), (2, 1)),
    ("A", (16, 12), (14, 11)),
]
FAR = [3e8, -1e19, 1e37]

each_version = pytest.mark.parametrize("version", "ABCN")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda s: f"{s[0]}{s[1]}-{s[2]}")


def exact(x, numerator, d, version):
    """What `run` gives for one element and an upstream gradient of 1, as lists."""

    def sign(z):
        return -1 if z < 0 else 1

    x, numerator = Fraction(x), [Fraction(a) for a in numerator]
    d = dict(enumerate(map(Fraction, d), start=version != "C"))
    inside = sum(c * x**k for k, c in d.items())
    signs = {k: sign({"A": c * x**k, "N": 1}.get(version, inside)) for k, c in d.items()}
    q = Fraction(1, 10 if version == "C" else 1) + sum(signs[k] * c * x**k for k, c in d.items())
    q_slope = sum(signs[k] * c * k * x ** (k - 1) for k, c in d.items())
    value = sum(a * x**j for j, a in enumerate(numerator)) / q
    p_slope = sum(a * j * x ** (j - 1) for j, a in enumerate(numerator))
    return {
        "value": [value],
        "x": [(p_slope - value * q_slope) / q],
        "numerator": [x**j / q for j in range(len(numerator))],
        "denominator": [-value * signs[k] * x**k / q for k in d],
    }


def with_leading_zeros(shape, device, dtype):
    version, degrees, zeros = shape
    module = fa.RationalActivation(degrees, version)
    draws = np.random.default_rng(0)
    with torch.no_grad():
        for parameter, count in zip(module.parameters(), zeros, strict=True):
            parameter.copy_(torch.tensor(draws.normal(size=len(parameter))))
            parameter /= 3.0 ** torch.arange(len(parameter))
            parameter[len(parameter) - count :] = 0
    return module.to(device, dtype)


def check_far(results, module, size, dtype, plain):
    x = torch.tensor([size], dtype=dtype, device=module.numerator.device)
    found = results(module, x, torch.ones_like(x))
    wanted = exact(x.item(), *(p.tolist() for p in module.parameters()), module.version)
    if plain and abs(wanted["value"][0]) > torch.finfo(torch.float64).max:
        del wanted["x"], wanted["denominator"]  # autograd makes them from the value
    tolerance = {torch.bfloat16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-11}[dtype]
    checked = 0
    for name, values in wanted.items():
        for j, (got, value) in enumerate(zip(found[name].tolist(), values, strict=True)):
            if abs(value) < 0.99 * torch.finfo(found[name].dtype).max:
                expected = pytest.approx(float(value), rel=tolerance, abs=tolerance)
                assert got == expected, f"{name}[{j}] at x = {size}"
                checked += 1
    assert checked


@pytest.mark.slow
@each_dtype
@each_shape
def test_a_representable_result_is_right_at_any_x(backend, shape, dtype):
    if backend.interpreted and dtype == torch.bfloat16 and max(shape[1]) > 7:
        pytest.skip("it runs the code of float32, for seconds in the interpreter")
    module = with_leading_zeros(shape, backend.device, dtype)
    for size in FAR[-1:] if backend.interpreted else FAR:
        check_far(run, module, size, dtype, plain=backend.name == "reference")


@each_dtype
@each_shape
def test_the_plain_formula_is_right_at_any_x(shape, dtype):
    module = with_leading_zeros(shape, "cpu", dtype)
    for size in FAR:
        check_far(run_plain, module, size, dtype, plain=True)


@pytest.mark.parametrize(
    ("version", "degrees", "size"), [("A", (5, 4), 3e8), ("A", (7, 7), -2e6), ("N", (5, 5), -1e37)]
)
def test_a_fitted_start_is_right_far_out(kernels, version, degrees, size):
    module = fa.RationalActivation(degrees, version, device=kernels.device)
    check_far(run, module, size, torch.float32, plain=kernels.name == "reference")


def check_scaled(results, device, dtype):
    """Scaling by a power of two changes nothing but the gradient of x, by that factor."""
    module = fa.RationalActivation(input_scaling=True).to(device, dtype)
    x, grad = torch.randn(2, 3, 40).clamp(-1.8, 1.8).to(device, dtype)
    wanted, found = results(module, x, grad), results(module, x * 2.0**122, grad * 2.0**10)
    found = {name: t / 2.0**10 for name, t in found.items() if name != "value"} | {
        "value": found["value"],
        "x": found["x"] * 2.0**112,
    }
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-4)


@each_dtype
def test_input_scaling_takes_rows_of_any_size(kernels, dtype):
    check_scaled(run, kernels.device, dtype)


@each_dtype
def test_the_plain_formula_scales_rows_of_any_size(dtype):
    check_scaled(run_plain, "cpu", dtype)


def random_case(version, degrees, seed):
    """Standard normal coefficients, or for an odd seed, sizes that span five decades."""
    draws = np.random.default_rng(seed)

    def coefficients(count):
        return draws.normal(size=count) * 10 ** (draws.uniform(-3, 2, count) * (seed % 2))

    state = {
        "numerator": coefficients(degrees[0] + 1),
        "denominator": coefficients(degrees[1] + (version == "C")),
    }
    return variant("raf", degrees=degrees, version=version, state=state)


def inputs_of_all_sizes(count, seed):
    draws = np.random.default_rng(seed)
    x = draws.normal(size=count) * np.resize([2, 2, 2, 0.01, 30, 1e4], count)
    return torch.tensor(x, dtype=torch.float32)


def check_bounds(results, case, x):
    module, grad = case.build(x.device), torch.ones_like(x)
    x = tamed(case, module, x)
    assert_within(results(module, x, grad), expect(case, module, x, grad), x)


def check_random_coefficients(results, version, device, examples):
    @settings(max_examples=examples)
    @given(st.sampled_from([(5, 4), (5, 4), (4, 4), (3, 2), (2, 4)]), st.integers(0, 2**16))
    def check(degrees, seed):
        x = inputs_of_all_sizes(2000, seed).to(device)
        check_bounds(results, random_case(version, degrees, seed), x)

    check()


@pytest.mark.slow
@each_version
@pytest.mark.both_roundings
def test_the_bounds_hold_for_random_coefficients(kernels, version):
    check_random_coefficients(run, version, kernels.device, 4 if kernels.interpreted else 40)


@each_version
def test_the_plain_formula_holds_the_bounds_for_random_coefficients(version):
    check_random_coefficients(run_plain, version, "cpu", 20)


@pytest.mark.parametrize("results", [run, run_plain])
def test_version_n_holds_the_bounds_where_its_start_peaks(kernels, results):
    x = torch.linspace(100, 200, 4000, device=kernels.device)
    check_bounds(results, variant("raf", version="N"), x)


@pytest.mark.parametrize(
    "case",
    [variant("raf"), variant("raf", degrees=(9, 8)), *[random_case(v, (5, 4), 0) for v in "ABC"]],
    ids=["default", "high degrees", *"ABC"],
)
def test_a_result_does_not_depend_on_its_neighbours(kernels, case):
    module, x = case.build(kernels.device), 2 * torch.randn(1024, device=kernels.device)
    crowded, grad = x.clone(), torch.randn_like(x)
    crowded[::4] = torch.tensor([40, -1e3, 1e30, torch.nan]).repeat(64)
    alone, beside = run(module, x, grad), run(module, crowded, grad)
    for name in ("value", "x"):
        assert torch.equal(alone[name][x == crowded], beside[name][x == crowded]), name


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_elements_that_are_done_again_give_the_same_bits_at_any_thread_count(backend):
    module, x = random_case("B", (5, 4), 0).build(), inputs_of_all_sizes(150_000, 0)
    grad, threads, found = torch.randn_like(x), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(run(module, x, grad))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*found, rtol=0, atol=0)
