"""A fused MLP does all that its module's own code would, also after the module has changed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.backends import kernel_calls
from support.paths import DATA
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2CLS, ACT2FN

import fourier_act as fa

X = torch.linspace(-9, 9, 24, dtype=torch.float64).view(2, 3, 4).flip(1)


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.fc1, self.up, self.fc2 = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.act, self.residual = act or nn.GELU(), False
        self.double()

    def forward(self, x):
        y = self.fc2(self.act(self.fc1(x)))
        return y + x if self.residual else y


class Gated(Mlp):
    def forward(self, x):
        return self.fc2(self.up(x) * self.act(self.fc1(x)))


class Functional(Mlp):
    def __init__(self):
        super().__init__()
        del self.act

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))


class ReadsTheHiddenValueTwice(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc2(hidden) + self.fc2(hidden * hidden)


class Stores(Mlp):
    def forward(self, x):
        self.hidden = self.act(self.fc1(x))
        return self.fc2(self.hidden)


class Branches(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc2(hidden) if x.sum() > 1 else -self.fc2(hidden)


class AddsInPlace(Mlp):
    def forward(self, x):
        y = self.up(x)
        z = y
        y += self.act(self.fc1(x))
        return self.fc2(z)


class CountsOnInPlace(Mlp):
    def __init__(self):
        super().__init__(nn.SiLU(inplace=True))

    def forward(self, x):
        hidden = self.fc1(x)
        self.act(hidden)
        return self.fc2(hidden)


class AlmostGelu(nn.Module):
    def forward(self, x):
        return F.gelu(x).where((x - 0.3).abs() > 0.01, 0)


def outcome(model):
    model.zero_grad()
    x = X.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    return [y, x.grad, *(each.grad for each in model.parameters())]


def twins(model):
    fused = copy.deepcopy(model)
    return model, fused, fa.patch(fused)


@pytest.mark.parametrize("kind", [Mlp, Gated, Functional])
def test_a_users_own_mlp_is_fused(kind):
    model, fused, report = twins(kind())
    assert "in a fused MLP" in str(report)
    assert isinstance(fused, kind)
    assert type(fused).__name__ == kind.__name__
    with kernel_calls() as calls:
        assert_close(outcome(fused), outcome(model))
        assert_close(fused(x=X), model(X))
    assert len(calls) == 3
    assert calls[1].value is not None  # recomputed, and not kept


@pytest.mark.parametrize(
    "build",
    [
        ReadsTheHiddenValueTwice,
        Stores,
        Branches,
        AddsInPlace,
        CountsOnInPlace,
        lambda: Mlp(AlmostGelu()),
        lambda: Mlp(nn.Softplus(beta=2)),
        lambda: Mlp(nn.RReLU()),
        lambda: Mlp(nn.ReLU()),
    ],
)
def test_what_would_change_or_gain_nothing_is_left(build):
    model, fused, report = twins(build().eval())
    assert not report.replaced
    assert type(fused) is type(model)
    assert_close(outcome(fused), outcome(model), rtol=0, atol=0)


@pytest.mark.parametrize("name", sorted(set(ACT2CLS) - {"linear", "xielu"}))
def test_each_activation_of_transformers_keeps_its_values(name):
    model, fused, report = twins(Gated(ACT2FN[name]))
    unknown = ("gelu_10", "laplace", "prelu", "relu2", "sqrtsoftplus")
    assert bool(report.replaced) == (name not in unknown)
    assert_close(outcome(fused), outcome(model))


def test_several_operators_become_one_kernel_outside_an_mlp_too():
    model, fused, report = twins(Stores(ACT2FN["gelu_new"]))
    assert str(report) == "Replaced 1:\n  act: NewGELUActivation() -> fa.GELUTanh()"
    assert_close(outcome(fused), outcome(model))


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.LayerNorm(4),
    "gelu": nn.GELU,
    "silu in place": lambda: nn.SiLU(inplace=True),
    "elu": lambda: nn.ELU(0.5),
    "dropout": nn.Dropout,
    "identity": nn.Identity,
}


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(LAYERS)), max_size=7))
def test_any_sequence_of_layers_keeps_its_results(names):
    layers = [LAYERS[name]() for name in ("linear", *names, "gelu", "linear")]
    model, fused, _ = twins(nn.Sequential(*layers).double().eval())
    assert_close(outcome(fused), outcome(model))
    assert_close(fused[:2](X), model[:2](X))


CHANGES = {
    "a flag": lambda model: setattr(model, "residual", True),
    "the activation": lambda model: setattr(model, "act", nn.Tanh()),
    "a projection": lambda model: setattr(model, "fc2", nn.Sequential(model.fc2, nn.Tanh())),
    "a projection's hook": lambda model: model.fc1.register_forward_hook(lambda *call: -call[2]),
    "the activation's hook": lambda model: model.act.register_forward_hook(lambda *call: -call[2]),
    "a parametrization": lambda model: nn.utils.parametrizations.weight_norm(model.fc2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_takes_effect(change):
    model, fused, _ = twins(Mlp())
    change(model)
    change(fused)
    assert_close(outcome(fused), outcome(model))


def test_dropout_follows_the_mode_and_its_rate():
    model = nn.Sequential(
        nn.Linear(4, 1000), nn.GELU(), nn.Dropout(0.5), nn.Linear(1000, 1000, False)
    )
    nn.init.eye_(model[3].weight)
    assert fa.patch(model.eval()).replaced
    x = torch.ones(1, 4)
    whole = model(x)
    for model[2].p in (0.5, 0.2):
        dropped = model.train()(x)
        assert (dropped == 0).float().mean().item() == pytest.approx(model[2].p, abs=0.05)
        assert_close(dropped, whole * (dropped != 0) / (1 - model[2].p), rtol=1e-4, atol=1e-6)


def test_a_hooked_activation_is_left_and_its_hook_does_not_fire():
    model, fired = nn.Sequential(Mlp(), Mlp()), []
    model[0].act.register_forward_hook(lambda *call: fired.append(call))
    with pytest.warns(UserWarning, match=r"could not replace \['0.act'\]"):
        report = fa.patch(model, "raf")
    assert "hooks" in report.left[0].outcome
    assert [type(each.act) for each in model] == [nn.GELU, fa.RationalActivation]
    assert not fired


def test_an_activation_that_must_work_in_place_is_not_replaced():
    with pytest.raises(ValueError, match="counts on it to work in place"):
        fa.patch(CountsOnInPlace(), "raf")


def test_a_function_call_is_replaced_and_never_runs_again():
    model = Functional()
    fa.patch(model, "fourier")
    (curve,) = (each for each in model.children() if isinstance(each, fa.FourierActivation))
    assert not fa.patch(model, "fourier").replaced
    assert_close(model(X), model.fc2(curve(model.fc1(X))))
    with pytest.raises(RuntimeError, match="would now run its old activation"):
        model(X, X)


def test_a_function_call_in_other_code_is_reported():
    class Reshapes(Functional):
        def forward(self, x):
            return self.fc2(F.relu(self.fc1(x.flatten(0, 1))))

    with pytest.raises(ValueError, match="make it a submodule"):
        fa.patch(Reshapes(), "raf")


def test_a_model_pickled_by_the_first_release_loads():
    # Sequential(Linear(1, 1), GELU(), Linear(1, 1)) with weights of 1 and biases of 0, as "fourier"
    model = torch.load(DATA / "patched-0.1.pt", weights_only=False)
    x = torch.tensor([[0.5]])
    with kernel_calls() as calls:
        model(x).backward()
    assert calls[1].value is not None
    assert_close(model(x), fa.FourierActivation()(x))
