"""A kind of call is checked and planned once. No other kind may pass for it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import forgetting_calls

import fourier_act as fa
from fourier_act.backends import known

VIEWS = [
    lambda t: t[:6, :6].contiguous(),
    lambda t: t[:6, :6],
    lambda t: t[:6, :6].contiguous().t(),
    lambda t: t[::2, ::2],
    lambda t: t[:1, :6].expand(6, 6),
    lambda t: t[1:7, 3:9],
]
views = st.sampled_from(VIEWS)


@settings(max_examples=150)
@given(views, views, st.none() | views, st.sampled_from([(None, -1), (6, 0), (6, -1)]))
def test_a_known_call_gives_what_a_first_one_does(of_x, of_grad, of_up, channels):
    module = fa.MPELU(channels[0], axis=channels[1])
    torch.nn.init.normal_(module.alpha)
    x, grad = of_x(torch.randn(12, 12)).requires_grad_(), of_grad(torch.randn(12, 12))
    up = of_up and of_up(torch.randn(12, 12))

    def results():
        y = module(x) if up is None else fa.functional.gated(x, up, module)
        return [y, *torch.autograd.grad(y, [x, *module.parameters()], grad)]

    with forgetting_calls():
        expected = results()
    for _ in range(2):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
        assert results()[0].stride() == expected[0].stride()


def test_a_call_that_differs_is_checked_again():
    module, x = fa.MPELU(3), torch.ones(2, 3)
    module(x), module(x)
    with pytest.raises(ValueError, match="3 channels"):
        module(torch.ones(3, 2))
    with pytest.raises(TypeError, match="x must be"):
        module(x.int())
    with pytest.raises(ValueError, match="same device"):
        module(x.to("meta"))
    with fa.use_backend("cuda"), pytest.raises(fa.BackendUnavailable):
        module(x)


def test_only_so_many_are_remembered(monkeypatch):
    monkeypatch.setattr(known, "_MOST", 5)
    with forgetting_calls():
        for size in range(1, 20):
            fa.functional.mish(torch.ones(size))
            assert 1 <= len(known.CALLS) <= 5
