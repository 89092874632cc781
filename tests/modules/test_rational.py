"""The rational activation's module, function and fitted start."""

import copy
import pickle
import time

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import fourier_act as fa
from fourier_act.modules.rational_fit import fit

SMOOTH = {
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": functional.silu,
    "silu": functional.silu,
    "identity": torch.clone,
}
KINKED = {
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "leaky_relu_0.1": lambda x: functional.leaky_relu(x, 0.1),
}
TARGETS = SMOOTH | KINKED
GRID = torch.linspace(-3, 3, 2001)
DEGREES = [(1, 1), (2, 1), (3, 2), (4, 7), (8, 8), (1, 16), (16, 1), (16, 15), (16, 16)]

each_version = pytest.mark.parametrize("version", "ABCDN")


def errors(module):
    return (module.eval()(GRID) - TARGETS[module.approx_func](GRID)).detach().abs()


def assert_every_coefficient_learns(module):
    module(torch.randn(500)).backward(torch.randn(500))
    for parameter in module.parameters():
        assert parameter.grad.isfinite().all()
        assert (parameter.grad != 0).all()


@each_version
@pytest.mark.parametrize("target", TARGETS)
def test_the_default_degrees_follow_each_target(version, target):
    module = fa.RationalActivation(version=version, approx_func=target)
    assert errors(module).max() < (0.005 if target in SMOOTH else 0.04)
    assert_every_coefficient_learns(module)


@each_version
@pytest.mark.parametrize("degrees", DEGREES, ids=str)
@pytest.mark.parametrize("target", ["gelu", "relu", "identity"])
def test_any_degrees_fit_quickly_and_as_well_as_a_polynomial(version, degrees, target):
    began = time.process_time()
    module = fa.RationalActivation(degrees, version, target)
    assert time.process_time() - began < 1
    assert module.numerator.shape == (degrees[0] + 1,)
    assert module.denominator.shape == (degrees[1] + (version == "C"),)
    x, y = GRID.double().numpy(), TARGETS[target](GRID.double()).numpy()
    polynomial = np.polynomial.Chebyshev.fit(x, y, degrees[0])
    # Version A pays for keeping off the kink, and N for keeping its roots off the real line.
    slack = {"A": 0.02, "N": 0.002}.get(version, 1e-4)
    assert errors(module).square().mean().sqrt() < 1.02 * np.std(polynomial(x) - y) + slack
    assert_every_coefficient_learns(module)


@each_version
@pytest.mark.parametrize("target", TARGETS)
def test_the_default_degrees_keep_their_shape_outside_the_range(version, target):
    x = torch.linspace(-6, 6, 2001)
    module = fa.RationalActivation(version=version, approx_func=target).eval()
    assert (module(x) - TARGETS[target](x)).abs().max() < 1


@each_version
def test_high_degrees_fit_closely_in_float32(version):
    assert errors(fa.RationalActivation((16, 16), version)).max() < 1e-4


@pytest.mark.parametrize("degrees", [(5, 4), *DEGREES], ids=str)
@pytest.mark.parametrize("target", ["gelu", "relu", "sigmoid", "identity"])
def test_version_n_starts_with_no_pole_anywhere(degrees, target):
    d = fa.RationalActivation(degrees, "N", target).denominator.tolist()
    q = np.polynomial.Polynomial([1, *d]).trim()
    assert all(abs(root.imag) > 0.1 * abs(root) for root in q.roots())


@pytest.mark.parametrize("target", TARGETS)
def test_version_a_starts_off_the_kink(target):
    assert fa.RationalActivation(approx_func=target).denominator.abs().min() > 1e-4


@each_version
def test_the_start_is_always_the_same_and_draws_no_random_numbers(version):
    generator = torch.get_rng_state()
    starts = []
    for _ in range(2):
        fit.cache_clear()
        module = fa.RationalActivation((7, 6), version, dtype=torch.float64)
        starts.append(torch.cat(list(module.parameters())))
    assert torch.equal(*starts)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode])
def test_it_can_be_built_without_memory(context):
    fit.cache_clear()
    with context():
        assert fa.RationalActivation()(torch.empty(2, 3)).shape == (2, 3)


def test_reset_parameters_returns_to_the_fit():
    module = fa.RationalActivation(approx_func="tanh", device="meta").to_empty(device="cpu")
    module.reset_parameters()
    assert errors(module).max() < 0.005


@pytest.mark.parametrize(
    ("version", "q"),
    [("A", 1 + 2 + 12), ("B", 1 + 10), ("C", 0.1 + 5), ("D", 1 + 10), ("N", 1 - 10)],
)
def test_each_version_has_its_denominator(version, q):
    x, p, d = torch.tensor(2.0), torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, -3.0])
    assert fa.functional.raf(x, p, d, version.lower()).item() == pytest.approx(17 / q)


@each_version
@pytest.mark.parametrize("input_scaling", [False, True])
def test_module_and_function_agree_in_training(version, input_scaling):
    module = fa.RationalActivation((3, 2), version, input_scaling=input_scaling)
    x = torch.randn(4, 9)
    torch.manual_seed(1)
    expected = module(x)
    torch.manual_seed(1)
    options = {"input_scaling": input_scaling, "training": True}
    assert torch.equal(fa.functional.raf(x, *module.parameters(), version, **options), expected)


def test_version_d_scales_each_coefficient_by_its_own_draw():
    module = fa.RationalActivation(version="D", approx_func="relu")
    clean = module.eval().bind()[1]
    assert torch.equal(clean, fa.RationalActivation(version="B", approx_func="relu").bind()[1])
    factors = torch.stack([module.train().bind()[1] / clean for _ in range(500)]).detach()
    assert 0.9 - 1e-6 <= factors.min() < 0.901
    assert 1.099 < factors.max() <= 1.1 + 1e-6
    assert (factors.T.corrcoef() - torch.eye(10)).abs().max() < 0.2


def test_input_scaling_maps_each_row_onto_the_fitted_range():
    x = torch.tensor([[10.0, 20.0, 40.0], [-1.0, 1.0, 0.0]])
    expected = fa.RationalActivation()(torch.tensor([[-3.0, -1.0, 3.0], [-3.0, 3.0, 0.0]]))
    torch.testing.assert_close(fa.RationalActivation(input_scaling=True)(x), expected)


def test_frozen_copies_keep_the_curve_and_have_no_parameters():
    module = fa.RationalActivation()
    with torch.no_grad():
        module.numerator += 1
    fixed = fa.RationalActivation(trainable=False)
    fixed.load_state_dict(module.state_dict())
    for frozen in (module.freeze(), fixed):
        assert not list(frozen.parameters())
        assert list(frozen.state_dict()) == ["numerator", "denominator"]
        assert "trainable=False" in repr(frozen)
        assert torch.equal(frozen.bfloat16()(GRID), module(GRID))
    assert len(fa.activation_parameters(module)) == 2


def test_it_survives_pickling_and_copying():
    module = fa.RationalActivation((3, 2), "C", "tanh", input_scaling=True)
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert repr(twin) == repr(module)
        assert torch.equal(twin(GRID), module(GRID))


@pytest.mark.parametrize(
    "trace",
    [lambda model: torch.compile(model, backend="eager", fullgraph=True), torch.fx.symbolic_trace],
    ids=["compile", "fx"],
)
def test_module_and_function_trace(trace):
    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.raf = fa.RationalActivation(version="D", input_scaling=True)

        def forward(self, x):
            return fa.functional.raf(self.raf(x), self.raf.numerator, self.raf.denominator, "b")

    model, outputs = Both(), []
    for runner in (model, trace(model)):
        torch.manual_seed(1)
        outputs.append(runner(GRID))
    torch.testing.assert_close(*outputs)


def shortened():
    module = fa.RationalActivation()
    module.denominator = torch.nn.Parameter(torch.ones(2))
    return module


TWO = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fa.RationalActivation((0, 4)), ValueError, "degrees must be from 1 to 16"),
        (lambda: fa.RationalActivation((5, 17)), ValueError, "degrees must be from 1 to 16"),
        (lambda: fa.RationalActivation((5.0, 4)), TypeError, "degrees must be an integer"),
        (lambda: fa.RationalActivation(5), ValueError, "degrees must be two integers"),
        (lambda: fa.RationalActivation(version="E"), ValueError, "version must be one of A, B"),
        (lambda: fa.RationalActivation(approx_func="mish"), ValueError, "approx_func.*gelu"),
        (lambda: fa.RationalActivation(input_scaling="no"), TypeError, "input_scaling"),
        (lambda: shortened()(GRID), ValueError, r"denominator must have shape \(4,\)"),
        (lambda: fa.functional.raf(GRID, TWO[:1], TWO), ValueError, "numerator.*2 to 17"),
        (lambda: fa.functional.raf(GRID, TWO, torch.ones(17)), ValueError, "denominator.*1 to 16"),
        (lambda: fa.functional.raf(GRID, TWO, TWO[:1], "C"), ValueError, "denominator.*2 to 17"),
        (
            lambda: fa.functional.raf(GRID, TWO[None, None], TWO),
            ValueError,
            "numerator must be a vec",
        ),
        (lambda: fa.functional.raf(GRID, [1, 2], TWO), TypeError, "numerator must be a tensor"),
        (lambda: fa.functional.raf(GRID, TWO, TWO.to("meta")), ValueError, "denominator.*device"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
