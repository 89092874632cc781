"""The table is complete, and its oracles agree with sources that they share nothing with."""

import mpmath
import numpy as np
import pytest
import torch
from support import inputs
from support.cases import CASES, DEFAULTS, VARIANTS, pick
from support.dual import Dual
from support.exact import NOISE_SEED, array, assert_within, expect, run
from support.oracles import ORACLES, softexp

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE

KNOWN = [case for case in DEFAULTS if case.oracle.known]
KNOWN_AT = torch.tensor([-0.5, 0.75])


def test_every_activation_has_an_oracle():
    assert {*ORACLES, "maxout"} == set(fa.ELEMENTWISE_ACTIVATIONS)
    assert {*ORACLES} == {*CATALOGUE, "sine", "raf", "fourier"}


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_argument_has_its_default_and_is_tested_away_from_it(name):
    definition, oracle = CATALOGUE[name], ORACLES[name]
    assert {key: a.default for key, a in definition.arguments.items()} == oracle.defaults
    assert definition.learnable == oracle.learnable
    varied = {key for case in VARIANTS if case.name == name for key in case.arguments}
    assert varied == oracle.defaults.keys()


@pytest.mark.parametrize("case", KNOWN, ids=str)
def test_known_values(case):
    module = case.build()
    known = pytest.approx(case.oracle.known, abs=1e-6)
    assert expect(case, module, KNOWN_AT, KNOWN_AT)["value"].exact == known
    assert module(KNOWN_AT).tolist() == known
    assert getattr(fa.functional, case.name)(KNOWN_AT).tolist() == known


@pytest.mark.parametrize("case", [case for case in CASES if not case.base], ids=str)
def test_the_function_gives_the_bits_of_the_module(case):
    module, x = case.build(channels=3, axis=1), inputs.normal((2, 3, 5))
    arguments = {**case.constants, **{name: getattr(module, name) for name in case.learnable}}
    if case.has_channels:
        arguments["axis"] = 1
    if case.training:
        arguments["training"] = True
    if case.name == "raf":
        arguments["input_scaling"] = case.has_rows
    grad = inputs.upstream(x.shape)
    expected = run(module, x, grad)

    torch.manual_seed(NOISE_SEED)
    value = getattr(fa.functional, case.name)(x.requires_grad_(), **arguments)
    found = [value, *torch.autograd.grad(value, [x, *module.parameters()], grad)]
    torch.testing.assert_close(found, list(expected.values()), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_oracles_gradients_are_the_differences_of_its_values(case):
    module = case.build(dtype=torch.float64)
    x, grad = inputs.normal((2, 6), torch.float64), inputs.upstream((2, 6), torch.float64)
    bounds = expect(case, module, x, grad)
    for name, tensor in {"x": x, **dict(module.named_parameters())}.items():
        step = 1e-7 * inputs.upstream(tensor.shape, torch.float64)
        if case.name == "raf":
            step *= tensor.detach()  # its high coefficients are tiny
        ends = []
        for move in (step, -2 * step, step):
            tensor.data += move
            ends.append(expect(case, module, x, grad, at_kinks=True)["value"].exact)
        difference = ((ends[0] - ends[1]) * array(grad)).sum() / 2
        assert (bounds[name].exact * array(step)).sum() == pytest.approx(difference, 1e-5, 1e-13)


@pytest.mark.parametrize("alpha", [1e-30, 1e-6, 0.1, 0.9, -1e-30, -1e-6, -0.1, -0.9])
@pytest.mark.parametrize("x", [-1.05, -0.01, 0.4, 3.9, 4.3, 20])
def test_the_softexp_oracle_is_the_published_formula(x, alpha):
    def published(x, alpha):
        if alpha > 0:
            return (mpmath.exp(alpha * x) - 1) / alpha + alpha
        return -mpmath.log(max(1 - alpha * (x + alpha), mpmath.mpf(1e-6))) / alpha

    with mpmath.workdps(100):
        exact = [float(mpmath.diff(published, (x, alpha), n)) for n in ((0, 0), (1, 0), (0, 1))]
    with np.errstate(all="ignore"):
        found = softexp(Dual(np.float64(x), {"x": 1}), Dual(np.float64(alpha), {"alpha": 1}))
    assert [found.value, found.slopes["x"], found.slopes["alpha"]] == pytest.approx(exact, 1e-13)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_bounds_promise_something_for_every_result(case):
    module, x = case.build(), inputs.normal((4, 16))
    for name, (exact, error) in expect(case, module, x, inputs.upstream(x.shape)).items():
        assert np.median(error / (1 + abs(exact))) < 0.1, name


@pytest.mark.parametrize("wrong", ["value", "x", "alpha"])
@pytest.mark.parametrize("error", [2e-5, float("nan")])
def test_one_slightly_wrong_element_is_noticed(wrong, error):
    (case,) = pick("mpelu")
    module, x = case.build(channels=100), torch.linspace(-1, 0, 100)
    grad = torch.ones(100)
    found = run(module, x, grad)
    found[wrong][50] += error
    with pytest.raises(AssertionError, match=f"{wrong}: 1 of 100"):
        assert_within(found, expect(case, module, x, grad))
