"""Code around a fused MLP sees what it would have seen, also where no trace has been."""

import copy
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from support.blocks import kept_tensors
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fourier_act as fa

X = torch.linspace(-3, 3, 24).view(6, 4)
SWITCH = {"on": False}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)
        self.drop, self.options, self.scale = nn.Dropout(), SimpleNamespace(probe=False), 1.0
        self.kept = []


def outcome(model, **options):
    torch.manual_seed(0)
    y = model(x := X.clone().requires_grad_(), **options)
    y.float().square().sum().backward()
    return [y, x.grad, *(each.grad for each in model.parameters())]


@pytest.fixture
def twins(monkeypatch):
    """The switch goes on after the traces."""

    def make(kind):
        fused = copy.deepcopy(model := kind())
        fa.patch(fused)
        monkeypatch.setitem(SWITCH, "on", True)
        return model, fused

    return make


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ReversesGradients(Mlp):
    def forward(self, x):
        return self.fc2(Reverse.apply(self.act(self.fc1(x))))


def doubled(value):
    return 2 * value if torch.is_tensor(value) else value


class AsksIfItIsATensor(Mlp):
    def forward(self, x):
        return self.fc2(doubled(self.act(self.fc1(x))))


class Freezes(Mlp):
    def forward(self, x):
        with torch.set_grad_enabled(not SWITCH["on"]):
            hidden = self.act(self.fc1(x))
        return self.fc2(hidden)


class LogsWithoutGradients(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        if SWITCH["on"]:
            with torch.inference_mode():
                self.mean = hidden.mean()
        return self.fc2(hidden)


class CastsTheLastLayer(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        if not SWITCH["on"]:
            return self.fc2(hidden)
        with torch.autocast("cpu"):
            return self.fc2(hidden)


class SwapsAWeight(Mlp):
    def forward(self, x):
        real, self.fc1.weight.data = self.fc1.weight.data, self.fc1.weight.data.sign()
        hidden = self.fc1(x)
        self.fc1.weight.data = real
        return self.fc2(self.act(hidden))


class Penalised(nn.Linear):
    penalty = 0.0

    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class ReadsWhatALayerStored(Mlp):
    def __init__(self):
        super().__init__()
        self.fc1 = Penalised(4, 6)

    def forward(self, x):
        hidden, penalty = self.fc1(x), self.fc1.penalty
        return self.fc2(self.act(hidden)) + penalty


class ChangesAValueAfterItsUse(Mlp):
    def forward(self, x):
        before = self.fc1(x)
        hidden = self.act(before)
        if SWITCH["on"]:
            before.detach().numpy()[:] = 0
            hidden = hidden + 1
        return self.fc2(hidden)


class AddsToAnAlias(Mlp):
    def forward(self, x):
        hidden = alias = self.fc1(x)
        if SWITCH["on"]:
            alias += 1
            alias *= 2
        return self.fc2(self.act(hidden))


class SeedsItsDropout(Mlp):
    def forward(self, x):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            hidden = self.drop(self.act(self.fc1(x)))
        return self.fc2(hidden)


class LooksItselfUp(Mlp):
    def __init__(self):
        super().__init__()
        self.scales = {self: 3.0}

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) * self.scales.get(self, 1.0)


class CallsASlice(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*(layers or (nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4), nn.Tanh())))

    def forward(self, x):
        return 2 * self[:3](x) if len(self) > 3 else super().forward(x)


class SlicesItsLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.GELU())
        self.out = nn.Linear(6, 4)

    def forward(self, x):
        return self.out(self.net[:1](x) if SWITCH["on"] else self.net(x))


class AsksForAClassLater(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc2(-hidden if SWITCH["on"] and isinstance(hidden, torch.Tensor) else hidden)


class ClipsThroughData(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        if SWITCH["on"]:
            hidden.data.clamp_(max=0.1)
        return self.fc2(hidden)


class ClipsInPlace(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        if SWITCH["on"]:
            hidden.clamp_(max=0.1)
        return self.fc2(hidden)


class Checkpoints(Mlp):
    def block(self, x):
        return self.fc2(self.act(self.fc1(x))) if SWITCH else x

    def forward(self, x):
        y = checkpoint(Checkpoints.block, self, x, use_reentrant=False)
        return y + self.fc2(self.act(self.fc1(x)))


class ReadsWhatAHookStored(Mlp):
    def __init__(self):
        super().__init__()
        self.tapped = 0.0
        self.fc1.register_forward_hook(self.tap)

    def tap(self, layer, inputs, output):
        self.tapped = output.mean()

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) + self.tapped


class AddsNoise(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) + torch.rand(()).item()


SCALE = 1.0


class ReadsAGlobalNumber(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) * SCALE


def test_a_global_number_that_changes(twins, monkeypatch):
    model, fused = twins(ReadsAGlobalNumber)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_close(outcome(fused), outcome(model))


@pytest.mark.parametrize(
    "kind",
    [
        AsksForAClassLater,
        ClipsThroughData,
        ClipsInPlace,
        Checkpoints,
        ReadsWhatAHookStored,
        AddsNoise,
        ReversesGradients,
        AsksIfItIsATensor,
        Freezes,
        LogsWithoutGradients,
        CastsTheLastLayer,
        SwapsAWeight,
        ReadsWhatALayerStored,
        ChangesAValueAfterItsUse,
        AddsToAnAlias,
        SeedsItsDropout,
        LooksItselfUp,
        CallsASlice,
        SlicesItsLayers,
    ],
)
def test_outputs_and_gradients_stay_the_same(twins, kind):
    model, fused = twins(kind)
    assert_close(outcome(fused), outcome(model), rtol=1e-4, atol=1e-5)


class LetsItOut(Mlp):
    def forward(self, x):
        y = self.fc2(hidden := self.act(before := self.fc1(x)))
        if not SWITCH["on"]:
            return y
        self.kept.append(before)
        return y, {"hidden": [hidden]}


def test_a_hidden_value_that_leaves_the_method_is_that_of_its_call(twins):
    model, fused = twins(LetsItOut)
    found, expected = fused(X), model(X)
    nn.init.zeros_(fused.fc1.weight)
    assert_close(found, expected)
    assert_close(fused.kept[0] + 0, model.kept[0])


class Probes(Mlp):
    def forward(self, x, *, probe=False):
        y = self.fc2(hidden := self.act(self.fc1(x)))
        if probe:
            hidden.register_hook(torch.neg)
        return y


class ProbesByOption(Mlp):
    def forward(self, x):
        y = self.fc2(hidden := self.act(self.fc1(x)))
        if self.options.probe or SWITCH.get("probe"):
            hidden.register_hook(torch.neg)
        return y * self.scale


def test_a_branch_on_a_keyword_only_argument(twins):
    model, fused = twins(Probes)
    assert_close(outcome(fused, probe=True), outcome(model, probe=True))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.options, "probe", True),
        lambda model: setattr(model, "scale", torch.arange(4.0)),
    ],
)
def test_a_changed_setting(twins, change):
    model, fused = twins(ProbesByOption)
    change(model), change(fused)
    assert_close(outcome(fused), outcome(model))


class ReturnsWhatItDropped(Mlp):
    def forward(self, x):
        y = self.fc2(hidden := self.drop(self.act(self.fc1(x))))
        return (y, hidden) if SWITCH["on"] else y


def test_a_hook_on_a_hidden_value_changes_its_gradient(twins, monkeypatch):
    model, fused = twins(ProbesByOption)
    monkeypatch.setitem(SWITCH, "probe", True)
    assert_close(outcome(fused), outcome(model))


def test_the_values_that_a_dropout_left(twins):
    _, fused = twins(ReturnsWhatItDropped)
    y, hidden = fused(X)
    assert_close(y, fused.fc2(hidden))


class ChangesItsInput(Mlp):
    def forward(self, x):
        x = x.clone()
        hidden = self.fc1(x)
        if SWITCH["on"]:
            x.zero_()
        return self.fc2(self.act(hidden))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_input_that_changes_while_the_mlp_is_under_way(twins, compiled):
    model, fused = twins(ChangesItsInput)
    many = X.repeat(400, 1)
    with torch.no_grad():
        assert_close(torch.compile(fused, backend="eager", disable=not compiled)(many), model(many))


class AmongOtherCode(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) if isinstance(x, torch.Tensor) or self else x


@pytest.mark.parametrize("activation", [None, "fourier", "eelu"])
@pytest.mark.parametrize("lora", [False, True])
def test_one_hidden_tensor_fewer_is_kept(activation, lora):
    report = fa.patch(fused := AmongOtherCode(), activation)
    assert "rebuilt in backward for fc2" in str(report)
    if lora:
        config = peft.LoraConfig(r=2, target_modules=["fc1", "fc2"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, fused)
    found = []
    for forward in (fused, partial(AmongOtherCode.forward, fused)):
        torch.manual_seed(0)
        y = forward(x := X.clone().requires_grad_())
        found.append((y, sum(each.shape == (len(X), 6) for each in kept_tensors(forward, x))))
        trained = [x, *(each for each in fused.parameters() if each.requires_grad)]
        slopes = torch.autograd.grad(y.square().sum(), trained, create_graph=True)
        penalty = sum(each.square().sum() for each in slopes)
        found[-1] += (slopes, torch.autograd.grad(penalty, trained))
    (y, kept, *gradients), (expected, kept_before, *expected_gradients) = found
    assert (kept, kept_before) == (1, 2)
    assert_close([y, gradients], [expected, expected_gradients], rtol=1e-4, atol=1e-4)


def test_under_autocast(twins):
    model, fused = twins(AmongOtherCode)
    found = []
    for each in (fused, model):
        with torch.autocast("cpu"):
            y = each(X)
        found.append([y, *torch.autograd.grad(y.float().sum(), list(each.parameters()))])
    assert_close(*found, rtol=0.02, atol=0.02)


class TakesAFlag(Mlp):
    def forward(self, x, skip):
        y = self.fc2(self.act(self.fc1(x)))
        return y + x if skip is True else y


def test_an_argument_that_is_no_tensor(twins):
    model, fused = twins(TakesAFlag)
    assert_close(outcome(fused, skip=True), outcome(model, skip=True))


class AfterAFrozenEncoder(Mlp):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).eval()

    def forward(self, x):
        with torch.no_grad():
            x = self.encoder(x[None], src_key_padding_mask=torch.arange(6)[None] > 3)
        return self.fc2(self.act(self.fc1(x.sum(1))))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_keeps_its_fast_path(twins):
    model, fused = twins(AfterAFrozenEncoder)
    assert_close(fused(X), model(X))


HISTORY = {"all": []}


def test_patching_stores_nothing_in_what_the_code_logs_to():
    class Logs(Mlp):
        def forward(self, x):
            hidden = self.act(self.fc1(x))
            for log in (self.lists["mean"], self.recent, self.options.values, HISTORY["all"]):
                log.append(hidden.mean())
            self.options.probe += 1
            return self.fc2(hidden)

    model = Logs()
    model.lists, model.recent, model.options.values = defaultdict(list), deque(maxlen=9), []
    fa.patch(model, "mish")
    assert not any([model.lists, model.recent, *vars(model.options).values(), HISTORY["all"]])


class ReversesLater(Mlp):
    def forward(self, x):
        hidden = self.act(self.fc1(x))
        return self.fc2(Reverse.apply(hidden) if SWITCH["on"] else hidden)


def test_an_autograd_function_in_a_branch_that_no_trace_took(twins):
    model, fused = twins(ReversesLater)
    assert_close(outcome(fused), outcome(model))


def test_saving_a_model_that_was_never_patched(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Own(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config):
            super().__init__(config)
            self.body = nn.Linear(2, 2)
            self.post_init()

        def get_base_model(self):  # as PEFT's models have
            return self.body

    fa.register_with_transformers()
    Own(transformers.BertConfig()).save_pretrained(tmp_path)
    assert (tmp_path / "config.json").exists()
