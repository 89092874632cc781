"""`sine` in its places. tests/promises/ checks it as it does every activation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import each_fused_backend
from support.cases import variant
from support.exact import assert_within, expect, run
from torch import nn
from torch.testing import assert_close

import fourier_act as fa
from fourier_act.contract.formulas import fourier

X = torch.linspace(-1, 1, 12).view(3, 4)


def test_it_keeps_the_usual_bounds_up_to_sirens_omega_and_those_of_a_series_beyond(kernels):
    @settings(max_examples=10)
    @given(st.floats(1e-3, 30), st.floats(30, 1e5))
    def at(low, high):
        series = variant("fourier", omega=high, init="sine", trainable=False)
        for omega, case in ((low, variant("sine", omega=low)), (high, series)):
            # With many points where the slope is zero, and its bound is the tightest.
            angles = torch.cat([torch.linspace(-7, 7, 1024), torch.linspace(1.56, 1.58, 1024)])
            x = (angles / omega).to(kernels.device)
            grad = torch.ones_like(x)
            bounds = expect(case, case.build(x.device), x, grad)
            assert_within(run(fa.Sine(omega), x, grad), bounds, x)

    at()


def test_next_to_zero(kernels):
    x = torch.tensor([-1e-7, 1e-7], device=kernels.device)
    assert_close(fa.Sine(30)(x), 30 * x, rtol=1e-3, atol=0)


@pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)
def test_every_order_of_derivative_is_fused(backend, monkeypatch):
    monkeypatch.delattr(fourier, "series")
    x = X.to(backend.device, torch.float64).requires_grad_()
    derivative = fa.Sine(30)(x)
    for order in range(1, 5):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        assert_close(derivative, 30**order * torch.sin(30 * x + order * torch.pi / 2))


def test_it_is_the_curve_that_init_sine_starts_as():
    assert torch.equal(fa.Sine(30)(X), fa.FourierActivation(omega=30, init="sine")(X))


def test_one_module_serves_any_device_and_dtype_alone_in_a_gate_and_in_a_block():
    sine = fa.get_activation("sine", sine_omega=3)
    assert not [*sine.parameters(), *sine.buffers()]
    for device, dtype in [("cpu", torch.float64), ("meta", torch.float32), ("cpu", torch.float32)]:
        block, x = fa.FeedForward(4, 6, sine, device=device, dtype=dtype), X.to(device, dtype)
        found = sine(x), fa.functional.gated(x, x, sine), block(x)
        hidden = torch.sin(3 * block.fc1(x))
        assert_close(found, (torch.sin(3 * x), torch.sin(3 * x) * x, block.fc2(hidden)))


def test_a_table_made_in_inference_mode_can_be_saved_for_backward():
    with torch.inference_mode():
        fa.functional.sine(X.double())
    x = X.double().requires_grad_()
    assert_close(torch.autograd.grad(fa.functional.sine(x).sum(), x)[0], x.cos())


def test_torch_fx_traces_it():
    model = nn.Sequential(fa.Sine(30), fa.FeedForward(4, 6, "sine"))
    assert_close(torch.fx.symbolic_trace(model)(X), model(X))


def test_a_curve_file_names_it_as_a_base(tmp_path):
    curve = fa.FourierActivation(1, init=[1, 2, 3], base=fa.Sine(30))
    curve.save(tmp_path / "curve.json")
    expected = torch.sin(30 * X) + 1 + 2 * X.cos() + 3 * X.sin()
    assert_close(fa.FourierActivation.load(tmp_path / "curve.json")(X), expected)


@pytest.mark.parametrize("omega", [0, -30])
def test_omega_must_be_positive(omega):
    for call in (fa.Sine, lambda omega: fa.functional.sine(X, omega)):
        with pytest.raises(ValueError, match="omega must be above 0"):
            call(omega)
