"""A fused MLP does all that its module's own code would, also after the module has changed."""

import collections
import copy
import io
import pickle
from unittest import mock

import pytest
import timm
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
from fourier_act.integrations.methods import stages

X = torch.linspace(-9, 9, 24, dtype=torch.float64).view(2, 3, 4).flip(1)
NEED_A_COMPILER = ("gelu_10", "laplace", "sqrtsoftplus")  # test_patch_formulas.py has one
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has none")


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


class AmongOtherCode(Mlp):
    def forward(self, x, scale=2):
        y = F.dropout(self.act(self.fc1(x.flip(0))), 0.1, training=False)
        return self.fc2(y).flip(1) * scale


class Inherits(Mlp):
    def forward(self, x):
        return -super().forward(x)


class AsksForAType(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) if type(self.act) is nn.GELU else x


LOG = collections.deque(maxlen=1)


class Logs(Mlp):
    def forward(self, x):
        LOG.append(hidden := self.act(self.fc1(x)))
        return self.fc2(hidden)


class ReturnsTheHiddenValueIfAsked(Mlp):
    def forward(self, x, both=None):
        hidden = self.act(self.fc1(x))
        return self.fc2(hidden) if both is None else (self.fc2(hidden), hidden)


class ProjectsWithoutGradients(Mlp):
    def forward(self, x):
        with torch.no_grad():
            hidden = self.act(self.fc1(x))
        return self.fc2(hidden) + x


class Steps(nn.Module):
    def forward(self, x):
        return F.gelu(x) + torch.frac(x)


def outcome(model):
    model.zero_grad()
    x = X.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    return [y, x.grad, *(each.grad for each in model.parameters())]


def twins(model):
    fused = copy.deepcopy(model)
    return model, fused, fa.patch(fused)


@pytest.mark.parametrize("kind", [Mlp, Gated, Functional, ReturnsTheHiddenValueIfAsked])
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
        AddsInPlace,
        CountsOnInPlace,
        lambda: Mlp(Steps()),
        lambda: Mlp(nn.RReLU()),
        lambda: Mlp(nn.ReLU()),
    ],
)
def test_what_would_change_or_gain_nothing_is_left(build):
    model, fused, report = twins(build().eval())
    assert not report.replaced
    assert type(fused) is type(model)
    assert_close(outcome(fused), outcome(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind",
    [
        AmongOtherCode,
        ReadsTheHiddenValueTwice,
        Stores,
        Branches,
        Inherits,
        AsksForAType,
        Logs,
        ProjectsWithoutGradients,
    ],
)
def test_any_other_code_runs_as_it_is(kind):
    model, fused, report = twins(kind())
    assert "rebuilt in backward for fc2" in str(report)
    assert_close(outcome(fused), outcome(model))


def test_an_argument_that_no_trace_gave():
    model, fused, _ = twins(ReturnsTheHiddenValueIfAsked())
    assert_close(fused(X, both=True), model(X, both=True))


@pytest.mark.parametrize("name", sorted(set(ACT2CLS) - {"linear", *NEED_A_COMPILER}))
def test_each_activation_of_transformers_keeps_its_values(name):
    model, fused, report = twins(Gated(ACT2FN[name]))
    assert report.replaced
    assert_close(outcome(fused), outcome(model))


def test_several_operators_become_one_kernel_outside_an_mlp_too():
    model, fused, report = twins(Stores(ACT2FN["gelu_new"]))
    assert str(report) == (
        "Fused 1:\n  act: NewGELUActivation() -> fa.GELUTanh(), rebuilt in backward for fc2"
    )
    assert isinstance(fused.act, type(model.act))
    with kernel_calls() as calls:
        assert_close(outcome(fused), outcome(model))
    assert len(calls) == 3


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
    model, fused, report = twins(nn.Sequential(*layers).double().eval())
    assert report.replaced[-1].path == str(len(layers) - 2)
    with kernel_calls() as calls:
        assert_close(outcome(fused), outcome(model))
    assert any(call.op.functor == "gelu" and call.value is not None for call in calls)
    assert_close(fused[:2](X), model[:2](X))


CHANGES = {
    "a flag": lambda model: setattr(model, "residual", True),
    "the activation": lambda model: setattr(model, "act", nn.Tanh()),
    "the activation's setting": lambda model: setattr(model.act, "approximate", "tanh"),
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


SWITCH = {"way": "plain"}


class ReadsAGlobal(Mlp):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        hidden = self.fc1(x)
        if SWITCH["way"] == "scaled":
            hidden = 2 * hidden.clamp(max=1) - torch.cat([hidden])
        if SWITCH["way"] != "linear":
            hidden = self.act(hidden)
        if SWITCH["way"] == "stored":
            self.hidden = hidden
        return hidden if SWITCH["way"] == "cut" else self.fc2(hidden)


@pytest.mark.parametrize("way", ["plain", "scaled", "linear", "stored", "cut"])
def test_a_branch_that_no_trace_took_is_still_taken(monkeypatch, way):
    model, fused, report = twins(ReadsAGlobal())
    assert report.replaced
    monkeypatch.setitem(SWITCH, "way", way)
    assert_close(outcome(fused), outcome(model))
    assert_close(getattr(fused, "hidden", None), getattr(model, "hidden", None))
    assert fused.calls == 1


def test_a_sequential_that_is_changed_later_runs_as_it_then_is():
    model, fused, _ = twins(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)).double())
    for change in (lambda m: m.append(nn.Tanh()), lambda m: m.insert(2, nn.Softmax(-1))):
        change(model), change(fused)
        assert_close(outcome(fused), outcome(model))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_of_one_pixel_keep_their_layout(layout):
    layers = nn.Conv2d(3, 8, 1), nn.GELU(), nn.Conv2d(8, 3, 1)
    model, fused, report = twins(nn.Sequential(*layers))
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=layout)
    with kernel_calls() as calls:
        assert_close(fused(x), model(x), check_stride=True)
    assert len(calls) == len(report.replaced) == 1
    fa.patch(fused, "prelu")
    assert_close(fused(x), model[2](F.leaky_relu(model[0](x), 0.25)))


class RowwiseSteps(Steps):
    rowwise = True


@pytest.mark.parametrize("act", [nn.ReLU, RowwiseSteps])
def test_recompute_serves_an_activation_that_gains_nothing_else_and_goes_away_again(act):
    fused = copy.deepcopy(model := Mlp(act()))
    assert fa.patch(fused, recompute=True).replaced
    assert_close(outcome(fused), outcome(model))
    assert not fa.patch(fused, recompute=False).replaced
    assert type(fused) is Mlp


@pytest.mark.parametrize("kind", ["SwiGLU", "SwiGLUPacked", "Mlp"])
def test_recompute_replays_a_dropout_of_hidden_values(kind):
    model, found = getattr(timm.layers, kind)(4, 12, drop=0.4).double(), []
    for recompute in (False, True):
        fa.patch(model, recompute=recompute)
        torch.manual_seed(0)
        found.append(outcome(model))
    assert_close(*found)


def test_a_split_mlp_beside_one_of_the_parents_own():
    first = nn.Sequential(nn.Linear(4, 6), nn.GELU())
    layers = first, nn.Linear(6, 4), nn.Linear(4, 6), nn.SiLU(), nn.Linear(6, 4)
    model, fused, _ = twins(nn.Sequential(*layers).double())
    with kernel_calls() as calls:
        assert_close(outcome(fused), outcome(model))
    assert {call.op.functor for call in calls} == {"gelu", "silu"}


def test_a_small_inference_runs_the_models_own_code_unless_it_trains():
    _, fused, _ = twins(with_relu())
    for rows, training, expected in ((1, False, False), (4096, False, True), (1, True, True)):
        fused.train(training)
        with torch.no_grad(), mock.patch.object(stages, "run_block") as block:
            fused(X.new_ones(rows, 4))
        assert block.called == expected


def with_relu():
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 4)).double().eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["DeepLift", "GuidedBackprop"])
def test_captum_gives_the_same_attributions(method):
    explain = getattr(pytest.importorskip("captum.attr"), method)
    model, fused, report = twins(with_relu())
    assert report.replaced
    assert_close(*(explain(each).attribute(X[0], target=1) for each in (fused, model)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [with_relu, Gated, AmongOtherCode])
def test_tracers_see_the_models_own_operators(build):
    model, fused, _ = twins(build())
    if HAS_TORCHSCRIPT:
        traced = [torch.jit.trace(each, X).inlined_graph.nodes() for each in (fused, model)]
        assert [node.kind() for node in traced[0]] == [node.kind() for node in traced[1]]
    assert_close(torch.fx.symbolic_trace(fused)(X), model(X))
    assert_close(torch.vmap(fused)(X[None])[0], model(X))


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_the_old_onnx_exporter_writes_the_same_file():
    pytest.importorskip("onnx")
    files = io.BytesIO(), io.BytesIO()
    for model, file in zip(twins(with_relu()), files, strict=False):
        torch.onnx.export(model, (X,), file, dynamo=False)
    assert files[0].getvalue() == files[1].getvalue()


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript_says_what_to_do():
    model, fused, _ = twins(with_relu())
    with pytest.raises(RuntimeError, match=r"torch\.export.*unpatch"):
        torch.jit.script(fused)
    fa.unpatch(fused)
    assert_close(torch.jit.script(fused)(X), model(X))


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
    assert_close(model(x=X), model(X))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(3, 3, 3, padding=1), nn.Conv1d(3, 3, 3, padding=1)
        self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.repeats = 1
        self.double()

    def forward(self, x):
        for _ in range(self.repeats):
            y = self.second(F.relu(self.first(x)).flip(0))
            y += x
            x = F.relu(y)
        return torch.sigmoid(self.head(x))


def test_function_calls_among_other_code_are_replaced_while_they_stay_the_same():
    model = Residual()
    report = fa.patch(model, "mish", exclude="head")
    assert [each.path for each in report.replaced] == ["fused_activation", "fused_activation_1"]
    hidden = F.mish(model.second(F.mish(model.first(X)).flip(0)) + X)
    assert_close(model(X), model.head(hidden).sigmoid())
    model.repeats = 2
    with pytest.raises(RuntimeError, match="make those functions submodules"):
        model(X)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc1, self.fc2 = nn.Conv1d(3, 2, 1), nn.Linear(4, 6), nn.Linear(6, 4)
        self.logits = False
        self.double()

    def forward(self, x):
        x = F.max_pool1d(F.relu(self.conv(x)), 2)
        x = self.fc2(F.relu(self.fc1(x.view(x.size(0), -1))))
        return x if self.logits else -x


def test_a_forward_with_replaced_calls_follows_its_flags_also_in_a_pickle():
    fa.patch(model := Classifier(), "mish")
    pooled = F.max_pool1d(F.mish(model.conv(X)), 2).flatten(1)
    expected = model.fc2(F.mish(model.fc1(pooled)))
    assert_close(model(X), -expected)
    model.logits = True
    for each in (pickle.loads(pickle.dumps(model)), model):
        assert_close(each(X), expected)
        assert_close(torch.vmap(each)(X[None])[0], expected)


def test_a_call_that_is_replaced_later_is_replaced_in_its_parents_mlp_too():
    attention = pytest.importorskip("diffusers.models.attention")
    model = attention.FeedForward(4, activation_fn="gelu").double()
    assert "in a fused MLP" in str(fa.patch(model))
    fa.patch(model.net[0], "mish", targets="fused_activation")
    assert_close(model(X), model.net[2](F.mish(model.net[0].proj(X))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "activation"),
    [(AmongOtherCode, None), (Inherits, None), (Functional, None), (Residual, "fourier")],
)
def test_a_modules_own_code_compiles_as_one_graph(build, activation):
    fa.patch(model := build(), activation)
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(X), model(X))


@pytest.mark.slow
def test_rewritten_blocks_share_one_compiled_graph_that_is_fused():
    class Block(Functional):
        def forward(self, x):
            return x + self.fc2(F.gelu(self.fc1(x), approximate="tanh"))

    model, fused, _ = twins(nn.Sequential(Block(), Block()))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in fused:
        block.compile(fullgraph=True, backend=backend)
    assert_close(outcome(fused), outcome(model))
    (graph,) = graphs
    assert "fourier_act.block" in graph.code


def test_a_function_call_behind_a_branch_is_reported():
    class Chooses(Functional):
        def forward(self, x):
            return self.fc2(F.relu(self.fc1(x)) if x.sum() > 0 else F.elu(self.fc1(x)))

    with pytest.raises(ValueError, match="make it a submodule"):
        fa.patch(Chooses(), "raf")


class Autoencoder(Functional):
    def encode(self, x):
        return F.relu(self.fc1(x))

    def forward(self, x):
        return self.fc2(self.encode(x))


def test_a_function_call_that_another_method_makes_too_is_reported():
    with pytest.raises(ValueError, match="that encode makes too"):
        fa.patch(Autoencoder(), "raf")


def test_a_method_may_have_the_name_of_one_of_our_blocks():
    class Named(Functional):
        def feed_forward(self, x):
            return x

        def forward(self, x):
            return self.feed_forward(self.fc2(F.gelu(self.fc1(x))))

    model = Named()
    assert "in a fused MLP" in str(fa.patch(model, "mish"))
    assert_close(model(X), model.fc2(F.mish(model.fc1(X))))


@pytest.mark.parametrize(
    "between",
    [
        lambda: [nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout()],
        lambda: [nn.LayerNorm(6), nn.SiLU(inplace=True)],
        lambda: [nn.Sequential(nn.GELU(), nn.Dropout())],
        lambda: [ACT2FN["gelu_pytorch_tanh"]],
    ],
)
def test_what_the_first_release_fused_is_fused_also_in_a_copy(between):
    layers = nn.Linear(4, 6), *between(), nn.Linear(6, 4)
    model, fused, _ = twins(nn.Sequential(*layers).double().eval())
    with kernel_calls() as calls:
        assert_close(outcome(copy.deepcopy(fused)), outcome(model))
    assert calls[-1].value is not None


def test_a_convolution_of_one_dimension_gives_a_contiguous_result():
    model, fused, _ = twins(nn.Sequential(nn.Conv1d(4, 8, 1), nn.GELU(), nn.Conv1d(8, 4, 1)))
    assert_close(fused(X.float().mT), model(X.float().mT), check_stride=True)


def test_each_shape_that_the_first_release_pickled_opens_fused():
    stored = torch.load(DATA / "models-0.1/pickled.pt", weights_only=False)
    for model, expected in zip(stored["models"], stored["outputs"], strict=True):
        with kernel_calls() as calls:
            (output := model(stored["x"])).sum().backward()
        assert_close(output, expected)
        assert calls
        assert type(model).unfused_class is type(model).__base__


def test_a_model_pickled_by_the_first_release_loads():
    # Sequential(Linear(1, 1), GELU(), Linear(1, 1)) with weights of 1 and biases of 0, as "fourier"
    model = torch.load(DATA / "patched-0.1.pt", weights_only=False)
    x = torch.tensor([[0.5]])
    with kernel_calls() as calls:
        model(x).backward()
    assert calls[1].value is not None
    assert_close(model(x), fa.FourierActivation()(x))
