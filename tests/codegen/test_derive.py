"""Derivatives that are made from a formula, and the order of its products."""

import re

import pytest
import torch
from support.cases import DEFAULTS
from support.exact import run, run_plain

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE, definitions
from fourier_act.codegen.derive import derive

p = fa.primitives
POINTS = [-2.0, -0.5, 0.0, 4.0, 9.0]


@fa.activation(a=fa.Learnable(4.0), b=fa.Learnable(-1.0))
def roots(x, a, b):
    """Each term has an infinite outer slope over a branch that is constant."""
    return (
        p.sqrt(p.maximum(x, 0))
        + p.sqrt(a * p.maximum(x, 0))
        + p.sqrt(p.maximum(x, 0) + 3 * p.clip(x, 0, 100))
        + x * p.sqrt(p.maximum(b, 0))
        + p.exp(-1 / p.maximum(x, 0))
    )


def assert_right_for_roots(found, x):
    root = x.clamp(min=0).sqrt()
    bump = torch.where(x > 0, (-1 / x).exp(), 0)
    slope = torch.where(x > 0, 2.5 / root + bump / x**2, 0)
    expected = {"value": 5 * root + bump, "x": slope, "a": root / 4, "b": torch.zeros_like(x)}
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_branch_not_taken_gives_0_under_an_infinite_slope(backend):
    x = torch.tensor(POINTS, device=backend.device)
    assert_right_for_roots(run(roots.module(len(x), device=x.device), x, torch.ones_like(x)), x)


def test_so_it_does_in_the_plain_formula():
    x = torch.tensor(POINTS)
    assert_right_for_roots(run_plain(roots.module(len(x)), x, torch.ones_like(x)), x)


def test_and_in_forward_mode():
    root = fa.activation()(lambda x: p.sqrt(p.maximum(x, 0)))
    x = torch.tensor([-2.0, 0.0, 4.0])
    assert torch.func.jvp(root, (x,), (torch.ones_like(x),))[1].tolist() == [0, 0, 0.25]


@pytest.mark.parametrize(
    "formula",
    [lambda x, a, b: x * (a * b), lambda x, a, b: x * a * b, lambda x, a, b: b * (x / (1 / a))],
)
def test_products_are_taken_in_the_order_written(formula):
    program = derive(fa.activation(a=1.0, b=1.0)(formula).definition.functor).value
    (result,) = program.results
    for x, a, b in [(1e300, 1e-300, 1e300), (1e-300, 1e300, 1e300), (1e300, 1e300, 1e-300)]:
        assert eval(result, {"x": x, "c0": a, "c1": b}) == pytest.approx(formula(x, a, b))


def test_no_built_in_formula_calls_math_when_it_runs(monkeypatch):
    """Strict export cannot trace `math.factorial` on Python 3.15."""
    monkeypatch.setattr(definitions, "math", None)
    with fa.use_backend("reference"):
        for case in DEFAULTS:
            assert case.build().train()(torch.ones(3)).isfinite().all()


@pytest.mark.parametrize("name", ["snake", "snake_beta", "xielu", "pelu"])
def test_what_depends_on_parameters_alone_is_out_of_the_loop(name):
    value, derivatives, terms = derive(CATALOGUE[name].functor)
    for program in (value, derivatives):
        in_loop = " ".join([step for _, step in program.steps] + program.results)
        assert not re.search(r"reciprocal|\w\(-?p\d[,)]", in_loop)
    assert not re.search(r"\bx\b", str(terms))


def grows(x, a):
    """One exponential serves two choices, and a nested one has a logarithm and a pole."""
    growth = p.expm1(a * x)
    inner = p.where(x < -50, p.log(-x) + 1 / (x + 1), growth)
    return p.where(x > 0, x, inner) + p.where(x < 1, growth * growth, 0)


def test_a_branch_not_taken_leaks_no_nan_into_the_plain_formula_at_any_order():
    activation = fa.activation(a=fa.Learnable(1.0))(grows)
    x = torch.tensor([1e4, 100.0, 0.5, 0.0, -1.0, -60.0], dtype=torch.float64)
    a = torch.tensor(1.0, dtype=torch.float64)
    # Each element by the branches that it takes, and no others.
    pieces = [
        *[lambda x, a: x + 0 * a * x * x] * 2,
        lambda x, a: x + (a * x).expm1() ** 2,
        *[lambda x, a: (a * x).expm1() + (a * x).expm1() ** 2] * 2,
        lambda x, a: (-x).log() + 1 / (x + 1) + (a * x).expm1() ** 2,
    ]

    def orders(total):
        leaves = x.clone().requires_grad_(), a.clone().requires_grad_()
        first = torch.autograd.grad(total(*leaves), leaves, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), leaves)
        return first, second, torch.func.grad(total, (0, 1))(x, a), torch.func.hessian(total)(x, a)

    with fa.use_backend("reference"):
        found = orders(lambda x, a: activation(x, a).sum())
    expected = orders(lambda x, a: sum(f(each, a) for f, each in zip(pieces, x, strict=True)))
    torch.testing.assert_close(found, expected)
