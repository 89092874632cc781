"""`patch` fuses activations that are written in plain PyTorch, and gates with limits."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import census, zoo
from support.backends import kernel_calls
from support.blocks import kept_tensors
from torch import nn
from torch.testing import assert_close

import fourier_act as fa

X = 3 * torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def outcome(model):
    y = model(x := X.clone().requires_grad_())
    return [y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])]


def hidden_tensors(model):
    return (
        sum(each.shape[:1] == (5,) for each in kept_tensors(model, X.clone().requires_grad_())) - 1
    )


def checked_op(model, fused):
    assert_close(outcome(fused), outcome(model))
    with kernel_calls() as calls:
        fused(X)
    assert len(calls) == 1
    return calls[0].op


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.beta = nn.Linear(4, 6), nn.Linear(6, 4), 1.5
        self.double()

    def forward(self, x):
        return self.fc2(self.formula(self.fc1(x)))


def mlp_with(formula):
    return type("WrittenOut", (Mlp,), {"formula": formula})()


@pytest.mark.parametrize(
    ("formula", "functor"),
    [
        (lambda self, x: F.relu(x).square(), "relu2"),
        (lambda self, x: torch.relu(x) ** 2, "relu2"),
        (lambda self, x: x * torch.sigmoid(x), "silu"),
        (lambda self, x: torch.sigmoid(self.beta * x) * x, "swish"),
        (lambda self, x: x * torch.tanh(F.softplus(x)), "mish"),
    ],
)
def test_a_formula_that_is_written_out_is_fused_and_replaced_whole(formula, functor):
    fused = copy.deepcopy(model := mlp_with(formula))
    fa.patch(fused)
    assert checked_op(model, fused).functor == functor
    assert hidden_tensors(fused) == 1 < hidden_tensors(model)
    assert_close(torch.fx.symbolic_trace(fused)(X), model(X))
    model.beta = fused.beta = 0.5
    assert_close(outcome(fused), outcome(model))
    fa.patch(fused, "fourier", residual=True)
    assert_close(fused(X), model(X))
    fa.patch(fused, "elu")
    assert_close(fused(X), model.fc2(F.elu(model.fc1(X))))


def test_a_piece_of_a_formula_can_still_be_replaced_as_the_first_release_did():
    model = mlp_with(lambda self, x: x * torch.sigmoid(x))
    model.fused_activation = nn.Sigmoid()
    fa.patch(model, "fourier", targets="fused_activation")
    assert_close(model(X), model.fc2(model.fc1(X) * model.fused_activation(model.fc1(X))))
    assert "fused_activation.coefficients" in model.state_dict()


def test_arithmetic_around_a_function_is_no_part_of_it():
    fa.patch(model := mlp_with(lambda self, x: 2 * F.relu(3 * x) + x), "elu")
    hidden = model.fc1(X)
    assert_close(model(X), model.fc2(2 * F.elu(3 * hidden) + hidden))


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.is_linear = nn.Parameter(torch.linspace(0.5, 2, 6)), False

    def forward(self, x):
        return x if self.is_linear else x + torch.sin(self.alpha * x) ** 2 / (self.alpha + 1e-9)


@pytest.mark.parametrize("reader", [lambda: nn.Linear(6, 4), lambda: nn.LayerNorm(6)])
def test_a_module_of_the_users_own_stays_and_runs_as_one_kernel(reader):
    fused = copy.deepcopy(model := nn.Sequential(nn.Linear(4, 6), Snake(), reader()).double())
    snake = fused[1]
    assert "one kernel" in str(fa.patch(fused))
    assert fused[1] is snake
    assert "already" in str(fa.patch(fused))
    for each in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        checked_op(model, each)
        assert hidden_tensors(each) < hidden_tensors(model) - 1
    assert_close(torch.export.export(fused, (X,)).module()(X), model(X))
    assert_close(torch.compile(fused, fullgraph=True, backend="eager")(X), model(X))
    model[1].is_linear = snake.is_linear = True
    assert_close(fused(X), model(X))
    fa.unpatch(fused)
    assert type(snake) is Snake


def test_a_module_that_is_fused_by_hand_joins_its_mlp():
    layers = nn.Linear(4, 6), Snake(), nn.Linear(6, 6), Snake()
    fused = copy.deepcopy(model := nn.Sequential(*layers).double())
    fused[1], fused[3] = fa.fuse(fused[1]), fa.fuse(fused[3])
    report = fa.patch(fused)
    assert "in a fused MLP" in report.replaced[0].outcome
    assert "already" in report.left[0].outcome
    assert_close(outcome(fused), outcome(model))
    fa.unpatch(fused)
    fa.patch(fused, "fourier", residual=True)
    assert_close(fused(X), model(X))


class AlmostGelu(nn.Module):
    def forward(self, x):
        return F.gelu(x).where((x - 0.3).abs() > 0.01, 0)


@pytest.mark.slow
def test_a_formula_from_outside_the_catalogue_gets_a_kernel_of_its_own():
    model = nn.Sequential(nn.Linear(4, 6), AlmostGelu(), nn.Linear(6, 4)).double()
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = 0, 0.3
    fa.patch(fused := copy.deepcopy(model))
    assert checked_op(model, fused).functor != "gelu"


def test_the_report_names_the_operator_that_no_kernel_has():
    class Sawtooth(nn.Module):
        def forward(self, x):
            return x.relu() + torch.frac(x)

    (left,) = fa.patch(nn.Sequential(nn.Linear(4, 6), Sawtooth(), nn.Linear(6, 4))).left
    assert "frac" in left.outcome


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(4, 12), nn.Linear(6, 4)
        self.act, self.limit = nn.SiLU(), 1.5
        self.double()


class Interleaved(Gate):
    def forward(self, x):
        both = self.both(x)
        gate, up = both[..., ::2], both[..., 1::2]
        gate, up = gate.clamp(min=None, max=self.limit), up.clamp(-self.limit, self.limit)
        glu = gate * torch.sigmoid(gate * 1.702)
        return self.down((up + 1) * glu)


class LimitsTheActivation(Gate):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        gate = self.act(gate)
        return self.down(gate.clamp(max=self.limit) * torch.clamp(up, -self.limit, self.limit))


class TwoProjections(Gate):
    def __init__(self):
        super().__init__()
        self.both, self.up = nn.Linear(4, 6).double(), nn.Linear(4, 6).double()

    def forward(self, x):
        gate = self.both(x).clamp(max=self.limit)
        up = self.up(x).clamp(min=-self.limit, max=self.limit)
        return self.down(self.act(gate) * up)


class Lopsided(Gate):
    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(self.act(gate.clamp(-1, self.limit)) * up.clamp(0, self.limit))


@pytest.mark.parametrize("kind", [Interleaved, LimitsTheActivation, TwoProjections])
def test_a_clamped_gate_is_one_kernel_and_follows_its_limit(kind):
    fused = copy.deepcopy(model := kind())
    assert "in a fused MLP" in str(fa.patch(fused))
    assert checked_op(model, fused).clamp
    assert hidden_tensors(fused) == 1 + (kind is TwoProjections)
    model.limit = fused.limit = 0.5
    assert_close(outcome(fused), outcome(model))


def test_other_limits_are_left_to_the_models_code():
    fa.patch(fused := copy.deepcopy(model := Lopsided()))
    assert_close(outcome(fused), outcome(model))


@pytest.mark.skipif(not zoo.STACKED_EXPERTS, reason="its gate has no method of its own yet")
def test_a_residual_curve_in_gpt_osss_experts_is_saved(tmp_path):
    model, run = census.build("transformers", "gpt_oss")
    expected = run(model)
    fa.patch(model, "fourier", residual=True)
    assert_close(run(model), expected)
    nn.init.normal_(*fa.activation_parameters(model), std=0.1)
    assert not torch.allclose(run(model), expected)
    model.save_pretrained(tmp_path)
    assert_close(run(fa.from_pretrained(type(model), tmp_path)), run(model))
