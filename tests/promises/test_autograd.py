"""First and second derivatives against finite differences, in float64 and away from kinks."""

import pytest
import torch
from support import inputs
from support.backends import each_backend
from support.cases import CASES, DEFAULTS, KINDS, pick, variant
from torch.autograd import gradcheck, gradgradcheck

# Each is over 0.1 from every kink, and the last two lie beyond the outermost.
POINTS = [[-2.3, -0.6, 0.35], [1.7, -11.0, 6.4]]
RAF_D = variant("raf", "D in training", version="D", training=True)
# A step of 1e-6 in alpha would cross the jump in softexp's second derivative at 0.
ON_A_SECOND_KINK = pick("softexp", "softexp:alpha=1e-06", "softexp:alpha=-1e-06", "softexp:mixed")
# Such a step in the coefficient of x^16 is no small one, so finite differences say nothing.
DIFFERENTIABLE = [case for case in [*CASES, RAF_D] if case.arguments.get("degrees", (0,))[0] <= 5]
# Nor do they from alpha = 0 in Snake, where the step would cross the pole at -1e-9.
DIFFERENTIABLE.remove(*pick("snake:mixed"))


def on_each_backend(cases, interpreted):
    """Triton's interpreter takes the shorter list, since each check makes many calls."""
    pairs = [(t, c) for t in each_backend() for c in (interpreted if t.interpreted else cases)]
    return [pytest.param(target, case, id=f"{target}-{case}") for target, case in pairs]


def reseeded(case, device):
    module = case.build(device, torch.float64, channels=3)
    x = torch.tensor(POINTS, dtype=torch.float64, device=device)
    if case.name in ("raf", "fourier"):
        x = x.clamp(-2.9, 2.9)

    def function(x, *parameters):  # gradcheck moves the module's own parameters
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            return module(x)

    return function, (x.requires_grad_(), *module.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "case"),
    on_each_backend(DIFFERENTIABLE, DEFAULTS + KINDS[-2:]),
    indirect=["backend"],
)
def test_gradcheck(backend, case):
    function, arguments = reseeded(case, backend.device)
    quick = backend.interpreted
    fast = quick or sum(tensor.numel() for tensor in arguments) > 30
    assert gradcheck(function, arguments, fast_mode=fast, check_undefined_grad=not quick)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "case"),
    on_each_backend([case for case in DIFFERENTIABLE if case not in ON_A_SECOND_KINK], KINDS),
    indirect=["backend"],
)
def test_gradgradcheck(backend, case):
    function, arguments = reseeded(case, backend.device)
    grad = inputs.upstream((2, 3), torch.float64, backend.device).requires_grad_()
    assert gradgradcheck(function, arguments, grad, fast_mode=True, check_undefined_grad=False)

    # gradgradcheck alone would accept a wrong first derivative.
    value = function(*arguments)
    differentiable = torch.autograd.grad(value, arguments, grad, create_graph=True)
    torch.testing.assert_close(differentiable, torch.autograd.grad(value, arguments, grad))


@pytest.mark.parametrize("case", KINDS, ids=str)
def test_batched_and_forward_mode_gradients(case):
    function, arguments = reseeded(case, torch.device("cpu"))
    x_only = arguments[:1]
    assert gradcheck(function, x_only, check_forward_ad=True, check_batched_grad=True)


def test_a_third_derivative(backend):
    (case,) = pick("tanh")
    x = inputs.normal((5,), torch.float64, backend.device).requires_grad_()
    derivative = case.build()(x)
    for _ in range(3):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
    torch.testing.assert_close(derivative, (6 * x.tanh() ** 2 - 2) / x.cosh() ** 2)
