"""Code and habits that a patch once got wrong. Each is the right value now, or a clear error."""

import copy
import pickle
import pickletools
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import census, zoo
from support.backends import kernel_calls
from support.blocks import kept_tensors
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fourier_act as fa

X = torch.linspace(-3, 3, 48, dtype=torch.float64).view(2, 6, 4)
each_patch = pytest.mark.parametrize("options", [{}, {"activation": "fourier", "residual": True}])


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)
        self.scale, self.slope = 1.0, 0.1
        self.double()

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) * self.scale


def outcome(model, x=X):
    torch.manual_seed(0)
    y = model(x := x.clone().requires_grad_())
    weights = [each for name, each in model.named_parameters() if name.endswith("weight")]
    return [y, *torch.autograd.grad(y.square().sum(), [x, *weights], materialize_grads=True)]


def twins(model, **options):
    fa.patch(patched := copy.deepcopy(model), **options)
    return model, patched


def assert_alike(model, patched):
    assert_close(outcome(patched), outcome(model))


def hidden_tensors(model):
    return sum(each.numel() == 96 for each in kept_tensors(model, X.clone().requires_grad_()))


class AddsInPlace(Mlp):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)

    def forward(self, x):
        x = self.attention(x, x, x)[0]
        y = self.fc2(self.act(self.fc1(x)))
        y += x
        return y


RATES = {"hidden": 0.0}


def dropout(x):
    return F.dropout(x, RATES["hidden"])


class HasAHelper(Mlp):
    def forward(self, x):
        return self.fc2(dropout(F.gelu(self.fc1(x))))


class CountsRows(Mlp):
    def forward(self, x):
        n = x.shape[0]
        total = n
        total += 1
        return self.fc2(F.gelu(self.fc1(x))) * n + total


class ChangesAHalf(Mlp):
    def forward(self, x):
        both = self.fc1(x)
        gate, up = both[..., :4], both[..., 4:]
        up *= 2
        return self.fc2(torch.cat([F.silu(gate.clone()) * up, both[..., 4:]], -1))


class ReturnsEarly(Mlp):
    def forward(self, x):
        if x is None:
            return None
        return self.fc2(F.gelu(self.fc1(x)))


class SplitsItsActivation(Mlp):
    def forward(self, x):
        a, b = F.gelu(self.fc1(x)).chunk(2, -1)
        return self.fc2(torch.cat([a * b, b], -1))


class HasASlope(Mlp):
    def forward(self, x):
        return self.fc2(F.leaky_relu(self.fc1(x), self.slope))


@each_patch
@pytest.mark.parametrize(
    "kind", [AddsInPlace, HasAHelper, CountsRows, ChangesAHalf, ReturnsEarly, SplitsItsActivation]
)
def test_awkward_code_gives_the_same(kind, options):
    assert_alike(*twins(kind(), **options))


def test_a_half_of_a_packed_gate_that_is_changed_in_place_and_read_again():
    class Gate(Mlp):
        def forward(self, x):
            gate, up = self.fc1(x).chunk(2, -1)
            up.data.mul_(2)
            return self.fc2(torch.cat([self.act(gate) * up, up], -1))

    assert_alike(*twins(Gate()))


@each_patch
def test_no_input(options):
    assert twins(ReturnsEarly(), **options)[1](None) is None


@each_patch
def test_a_helper_with_an_operators_name_is_followed(options, monkeypatch):
    model, patched = twins(HasAHelper(), **options)
    patched(X)
    monkeypatch.setitem(RATES, "hidden", 1.0)
    assert_alike(model, patched)


def test_a_hook_that_changes_a_value_which_forward_reads_runs_once():
    def count(layer, inputs, output):
        layer.owner[0].scale += 1

    model, patched = twins(Mlp())
    for each in (model, patched):
        each.fc1.owner = [each]
        each.fc1.register_forward_hook(count)
    assert_alike(model, patched)
    assert patched.scale == model.scale == 2


def test_a_residual_curve_follows_the_slope_of_the_call_that_it_replaced():
    model, patched = twins(HasASlope(), activation="fourier", residual=True)
    (series,) = fa.activation_parameters(patched)
    model.slope = patched.slope = 0.7
    assert_alike(model, patched)
    assert fa.activation_parameters(patched) == [series]


def test_an_activation_that_takes_a_scale_too_is_not_replaced():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = transformers.IBertModel(transformers.IBertConfig(**sizes, num_hidden_layers=1)).eval()
    expected = model(zoo.TOKENS)[0]
    with pytest.raises(ValueError, match="more than one tensor"):
        fa.patch(model, "fourier", residual=True)
    fa.patch(model)
    assert_close(model(zoo.TOKENS)[0], expected)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(4, 4)

    def forward(self, x):
        return self.value(x)


def small_mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), small_mlp()
        self.router, self.head = small_mlp(), small_mlp()

    def forward(self, x):
        x = self.attention(x)
        return self.head(self.mlp(x) + self.router(x))


class TransformerWithAttention(Transformer):
    pass


def test_neither_an_earlier_patch_nor_the_models_name_changes_the_places():
    fa.patch(earlier := Transformer())
    for model in (Transformer(), earlier, TransformerWithAttention()):
        report = fa.patch(model, "fourier", residual=True)
        assert [each.path for each in report.replaced] == ["mlp.1"]


def test_a_state_dict_from_when_an_earlier_patch_did_loads_with_targets():
    state = Transformer().state_dict()
    places = ["mlp.1", "router.1", "head.1"]
    state |= {f"{place}.residual_coefficients": torch.ones(5) for place in places}
    fa.patch(model := Transformer(), "fourier", residual=True, targets=places)
    model.load_state_dict(state)
    assert_close(fa.activation_parameters(model), [torch.ones(5)])


def with_an_adapter(model, folder):
    fa.patch(other := copy.deepcopy(model), "fourier")
    peft.get_peft_model(other, peft.LoraConfig(r=2, target_modules=["fc1"])).save_pretrained(folder)
    fa.load_adapter(model, folder, is_trainable=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, folder: fa.patch(model),
        lambda model, folder: fa.patch(model, "fourier", residual=True),
        lambda model, folder: setattr(model, "scale", 0.5),
        with_an_adapter,
    ],
)
def test_recompute_lasts(change, tmp_path):
    fa.patch(model := Mlp(), recompute=True)
    change(model, tmp_path)
    assert hidden_tensors(model) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("activation", [nn.Hardswish, nn.ELU, nn.GELU])
def test_static_quantisation_after_a_plain_patch(activation):
    quantization = pytest.importorskip("torch.ao.quantization")
    layers = nn.Linear(4, 8), activation(), nn.Linear(8, 4)
    found = []
    for inner in (layers, [nn.Sequential(*layers)]):
        whole = nn.Sequential(quantization.QuantStub(), *inner, quantization.DeQuantStub()).eval()
        for model in twins(whole):
            model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
            (model := quantization.prepare(model))(X.float())
            found.append(quantization.convert(model)(X.float()))
    assert_close(found[1:], found[:1] * 3)


def paths_exist(model, report):
    for entry in (*report.replaced, *report.left):
        owner, _, name = entry.path.rpartition(".")
        assert not entry.path or hasattr(model.get_submodule(owner), name), entry


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("activation", [None, "fourier"])
@pytest.mark.parametrize("name", ["whisper", "t5", "t5 v1.1", "mixtral", "bart"])
def test_the_report_has_real_paths_and_says_where_recompute_does_not_apply(name, activation):
    model, _ = census.build("transformers", name)
    report = fa.patch(model, activation, recompute=True)
    paths_exist(model, report)
    assert str(report).startswith("Replaced" if activation else "Fused")
    entries = report.replaced if activation else [*report.replaced, *report.left]
    assert entries
    assert all("recompute does not apply, as" in each.outcome for each in entries)


@pytest.mark.parametrize("build", [Mlp, AddsInPlace, HasASlope, lambda: zoo.build("gpt2")[0]])
@pytest.mark.parametrize("activation", [None, "mish"])
def test_a_pickle_names_only_modules_and_one_way_in(build, activation):
    fa.patch(model := build(), activation)
    words = {each for _, each, _ in pickletools.genops(pickle.dumps(model, 2)) if type(each) is str}
    ours = {each for each in words if each.startswith("fourier_act.")}
    machinery = {each for each in ours if "integrations" in each and "saving" not in each}
    assert "fourier_act.stored patched_module" in ours
    assert not machinery


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize(
    "module", [fa.FourierActivation(), fa.Mish(), fa.Maxout(4), fa.GatedFFN(4, 8, nn.SiLU())]
)
def test_torchscript_names_export(module):
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(nn.Sequential(module))


@pytest.mark.real_thresholds
def test_only_a_small_input_is_left_to_the_models_own_code():
    _, patched = twins(AddsInPlace())
    patched.act = fa.fuse(transformers.activations.NewGELUActivation())
    for rows, kernels in ((1, 0), (200, 3)):
        with kernel_calls() as calls:
            outcome(patched, X.repeat(rows, 1, 1))
        assert len(calls) == kernels


@pytest.mark.real_thresholds
@pytest.mark.parametrize("activation", [nn.GELU, transformers.activations.NewGELUActivation])
def test_a_checkpoints_replay_may_be_outside_use_backend(activation):
    model = AddsInPlace()
    model.act = activation()
    found = []
    for each in twins(model):
        with fa.use_backend("cpu"):
            y = checkpoint(each, X, use_reentrant=False)
        found.append(torch.autograd.grad(y.square().sum(), list(each.parameters())))
    assert_close(*found)


class AlwaysDrops(Mlp):
    def forward(self, x):
        return self.fc2(F.dropout(self.act(self.fc1(x)), 0.5))


def test_a_reentrant_checkpoint_replays_the_masks_of_a_small_input_in_eval_mode():
    _, patched = twins(AlwaysDrops().eval())
    found = []
    for call in (patched, partial(checkpoint, patched, use_reentrant=True)):
        torch.manual_seed(0)
        (y := call(x := X.clone().requires_grad_())).square().sum().backward()
        found.append([y, x.grad])
    assert_close(*found)


class AsksIfLayersAreOne(Mlp):
    def __init__(self):
        super().__init__()
        self.out = self.fc2

    def forward(self, x):
        y = self.fc2(self.act(self.fc1(x)))
        return y if self.out is self.fc2 else -y


class Catches(Mlp):
    def forward(self, x):
        try:
            return self.fc2(self.act(self.fc1(x)))
        except:  # noqa: E722
            return x


def test_what_a_stand_in_cannot_follow_runs_as_it_is():
    assert_alike(*twins(AsksIfLayersAreOne()))
    wrong = torch.ones(3)
    assert twins(Catches())[1](wrong) is wrong


def test_a_dry_run_leaves_the_mode_of_a_base():
    fa.patch(model := fa.FeedForward(4, 8).eval(), "fourier", residual=True, dry_run=True)
    assert not any(each.training for each in model.modules())


class TakesAMask(Mlp):
    def forward(self, x, mask=None):
        y = self.fc2(self.act(self.fc1(x)))
        return y if mask is None else y * mask


def test_an_argument_that_has_its_default_keeps_the_block():
    model, patched = twins(TakesAMask(), recompute=True)
    assert hidden_tensors(partial(patched, mask=None)) == 0
    assert_close(patched(X, 2), model(X, 2))


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "scale"), [(QuickGelu, 1.0), (nn.GELU, 0.5)])
def test_recompute_lasts_under_compile(activation, scale):
    model = Mlp()
    model.act = activation()
    fa.patch(model, recompute=True)
    model.scale = scale
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert hidden_tensors(compiled) == 0
    assert_close(compiled(X), Mlp.forward(model, X))


@pytest.mark.parametrize("activation", [None, "fourier"])
def test_recompute_with_lora_over_float16(activation):
    model = peft.get_peft_model(Mlp().half(), peft.LoraConfig(r=2, target_modules=["fc1", "fc2"]))
    assert "keeps only its input" in str(fa.patch(model, activation, recompute=True))
    assert not any(t.numel() == 96 for t in kept_tensors(model, X.half().requires_grad_()))


def test_the_report_claims_no_block_of_convolutions_that_would_not_run():
    model = nn.Sequential(nn.Conv1d(3, 8, 1), nn.GELU(), nn.Conv1d(8, 3, 1))
    assert "recompute does not apply" in str(fa.patch(model, "prelu", recompute=True))


def test_copies_of_a_cycle_and_of_a_parametrized_module():
    model, patched = twins(HasASlope(), activation="fourier", residual=True)
    patched.fc1.owner = [patched]
    assert_alike(model, copy.deepcopy(patched.fc1).owner[0])
    del patched.fc1.owner
    patched.gain = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(patched, "gain", nn.Identity())
    assert_alike(model, copy.deepcopy(patched))
