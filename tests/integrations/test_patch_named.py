"""A named activation goes where it belongs, and starts from what was there."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import census
from support.zoo import activations, as_if_trained
from torch import nn
from torch.testing import assert_close
from transformers.activations import ACT2FN

import fourier_act as fa

GRID = torch.linspace(-3, 3, 241)
X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def mlp(activation):
    return nn.Sequential(nn.Linear(4, 6), activation, nn.Linear(6, 4))


def trained(name, **keys):
    fa.patch(model := mlp(nn.GELU()), name, **keys)
    return as_if_trained(model)


@pytest.mark.parametrize(
    ("name", "keys", "count"),
    [
        ("fourier", {"fourier_trainable": False}, 0),
        ("fourier", {"fourier_harmonics": 4}, 9),
        ("raf", {"raf_trainable": False}, 0),
        ("raf", {"raf_degrees": (7, 6)}, 14),
    ],
)
@pytest.mark.parametrize("share", [False, True])
def test_other_settings_keep_the_learned_curve(name, keys, count, share):
    model = trained(name, fourier_omega=0.5, raf_version="B")
    expected = model[1](GRID).detach()
    assert "with the curve that it had" in str(fa.patch(model, name, share, **keys))
    assert_close(model[1](GRID), expected)
    assert sum(map(len, fa.activation_parameters(model))) == count


def test_a_frozen_curve_thaws_and_added_terms_learn():
    for name, keys in (("fourier", {"fourier_harmonics": 3}), ("raf", {"raf_degrees": (6, 5)})):
        model = trained(name)
        expected = model(X)
        fa.patch(model, name, **{f"{name}_trainable": False})
        fa.patch(model, name, **{f"{name}_trainable": True}, **keys)
        assert_close(output := model(X), expected)
        output.square().sum().backward()
        assert all(each.grad.all() for each in fa.activation_parameters(model))


def test_a_key_for_one_parameter_keeps_the_other():
    model = trained("mpelu")
    learned = model[1].beta.detach().clone()
    fa.patch(model, "mpelu", mpelu_alpha=0.7)
    assert_close([model[1].alpha, model[1].beta], [torch.full((6,), 0.7), learned])


def test_a_key_for_the_start_starts_again():
    fa.patch(model := trained("fourier"), "fourier", fourier_init="relu")
    assert_close(model[1].coefficients, fa.FourierActivation(init="relu").coefficients)


def test_torchs_prelu_hands_over_its_slopes():
    model = mlp(nn.PReLU(6))
    nn.init.uniform_(model[1].weight)
    expected = model(X)
    fa.patch(model, "prelu")
    assert_close(model(X), expected)


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigmoid = nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(x)


OLD = {
    "relu2": lambda: ACT2FN["relu2"],
    "xielu": lambda: ACT2FN["xielu"].float(),
    "sine": Sine,
    "prelu": lambda: nn.PReLU(init=-0.5),
    "built of others": Swish,
    "leaky": lambda: nn.LeakyReLU(0.4),
    "learned": lambda: as_if_trained(fa.MPELU()),
    "a series of another frequency": lambda: as_if_trained(fa.FourierActivation(omega=0.7)),
}


@pytest.mark.parametrize("name", ["fourier", "raf"])
@pytest.mark.parametrize("make", OLD.values(), ids=OLD)
def test_a_curve_is_fitted_to_the_module_that_was_there(name, make):
    model = mlp(old := make())
    (entry,) = fa.patch(model, name, fourier_harmonics=32, fourier_omega=0.5).replaced
    error = (model[1](GRID) - old(GRID)).square().mean().sqrt().item()
    assert entry.path == "1"
    assert error < 0.1 * (F.gelu(GRID) - old(GRID)).square().mean().sqrt() + 0.02 * old(GRID).std()
    reported = float(entry.outcome.partition("RMS error of ")[2].split()[0])
    assert reported == pytest.approx(error, rel=0.06, abs=1e-5)


def test_timms_star_relu_is_replaced_whole():
    model, _ = census.build("timm", "poolformerv2")
    fa.patch(model, "fourier")
    blocks = [f"stages.{n}.blocks.0.mlp.act" for n in range(4)]
    assert list(activations(model)) == [*blocks, "head.fc.act"]


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.fc1, self.fc2, self.formula = nn.Linear(4, 4), nn.Linear(4, 4), formula
        self.sigmoid, self.relu = nn.Sigmoid(), nn.ReLU()

    def forward(self, x):
        return self.fc2(self.formula(self, self.fc1(x)))


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: x * m.sigmoid(x),
        lambda m, x: x * m.sigmoid(1.702 * x),
        lambda m, x: x * m.relu(x + 3) / 6,
        lambda m, x: m.relu(x) ** 2,
        lambda m, x: m.relu(x).square(),
        lambda m, x: (y := m.relu(x)) * y,
        lambda m, x: x * m.sigmoid(m.relu(x)),
    ],
)
def test_a_piece_of_a_formula_is_left(formula):
    with pytest.raises(ValueError, match="one piece of a longer formula"):
        fa.patch(Formula(formula), "fourier")


@pytest.mark.parametrize("last", [nn.Softplus, nn.ReLU, nn.ELU])
def test_an_outputs_activation_is_left_unless_it_is_a_target(last):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 1, 3), last())
    (left,) = fa.patch(model, "fourier").left
    assert (left.path, "is an output" in left.outcome) == ("3", True)
    assert (model(torch.randn(8, 3, 9, 9)) >= (-1 if last is nn.ELU else 0)).all()
    fa.patch(model, "fourier", targets="3")
    assert list(activations(model)) == ["1", "3"]


def test_a_variance_inside_a_model_keeps_its_softplus():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode = nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU())
            self.variance = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Softplus(beta=2))
            self.decode = nn.Conv1d(3, 3, 1)

        def forward(self, x):
            return self.decode(self.variance(self.encode(x)).sqrt() * torch.randn_like(x))

    assert [each.path for each in fa.patch(Autoencoder(), "raf").replaced] == ["encode.1"]


class PreActivation(nn.Module):
    def __init__(self, inplace, through):
        super().__init__()
        self.relu, self.f, self.through = nn.ReLU(inplace), nn.Linear(4, 4), through

    def forward(self, x):
        return self.through(x) + self.f(self.relu(x))


@pytest.mark.parametrize("through", [lambda x: x, nn.Identity(), lambda x: x.view(-1, 4)])
def test_a_skip_connection_keeps_the_relu_that_works_in_place(through):
    blocks = PreActivation(True, through), PreActivation(False, through)
    model = nn.Sequential(nn.Linear(4, 4), *blocks)
    expected = copy.deepcopy(model)
    expected[2].relu = nn.Mish()
    with pytest.warns(UserWarning, match=r"could not replace \['1.relu'\]"):
        assert "in place" in fa.patch(model, "mish").left[0].outcome
    assert_close(model(X), expected(X))


def test_a_target_can_be_a_module_that_does_not_look_like_an_activation():
    class Noisy(nn.Module):
        def forward(self, x):
            return x.relu() + torch.rand_like(x)

    assert "starting as GELU" in str(fa.patch(model := mlp(Noisy()), "fourier", targets="1"))
    assert isinstance(model[1], fa.FourierActivation)


def test_a_rational_in_groups_is_fitted_and_goes_on_from_what_was_learned():
    fa.patch(model := mlp(nn.Mish()), "raf", raf_groups=2)
    assert_close(model[1](X.repeat(1, 2)[:, :6]), F.mish(X.repeat(1, 2)[:, :6]), rtol=0, atol=0.01)
    for groups in (1, 3):
        model = trained("raf", raf_groups=groups)
        expected = model(X)
        fa.patch(model, "raf", raf_groups=6, raf_degrees=(6, 5))
        assert model[1].numerator.shape == (6, 7)
        assert_close(model(X), expected)
    with pytest.raises(ValueError, match="multiple of raf_groups"):
        fa.patch(model, "raf", raf_groups=2)
