"""`patch` on the models of transformers, timm and torch.nn."""

import copy
import io
import subprocess
import sys
from fnmatch import fnmatch
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import census, zoo
from support.backends import kernel_calls
from support.blocks import kept_tensors
from support.graphs import run_page
from support.zoo import activations, build, logits, patched
from timm.models.efficientvit_mit import EfficientVitBlock
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fourier_act as fa


def results(model, x, call=None):
    """The output, and each parameter's gradient."""
    output = logits(model if call is None else call, x)
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output.dtype)
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(output, parameters, upstream, allow_unused=True)
    return {"output": output, **dict(zip(names, gradients, strict=True))}


def precise(name):
    model, x = build(name)
    if name in ("mixtral", "qwen3_moe") and zoo.STACKED_EXPERTS:
        model.set_experts_implementation("batched_mm")  # The default has no float64.
    return model.double(), x.double() if x.is_floating_point() else x


def kept_bytes(model, x):
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    storages = [tensor.untyped_storage() for tensor in kept_tensors(model, x)]
    return sum(each.nbytes() for each in storages if each.data_ptr() not in weights)


def paths(entries):
    return [entry.path for entry in entries]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_plain_patch_keeps_outputs_gradients_parameters_and_keys(name):
    model, x = precise(name)
    expected, parameters, keys = results(model, x), list(model.parameters()), [*model.state_dict()]
    config = model.config.to_dict() if hasattr(model, "config") else None
    modules = list(model.modules())
    report = fa.patch(model)
    assert not report.replaced if name in ("bloom", "resnet") else len(report.replaced) >= 2
    # Some of these models compute their norms and routers in float32.
    assert_close(results(model, x), expected, rtol=1e-5, atol=1e-6)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [*model.state_dict()] == keys
    assert list(model.modules()) == modules
    assert config is None or model.config.to_dict() == config


@pytest.mark.parametrize("name", zoo.FUSABLE)
def test_a_plain_patch_runs_the_kernels_and_keeps_less(name):
    model, x = build(name)
    before = kept_bytes(model, x)
    fa.patch(model)
    with kernel_calls() as calls:
        after = kept_bytes(model, x)
    assert len(calls) >= 2
    outer, channels, inner, *_ = calls[0].layout
    assert before - after >= 2 * 4 * outer * channels * inner  # one tensor in each block


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_named_patch_replaces_the_feed_forward_activations_and_no_others(name):
    model, x = precise(name)
    report = fa.patch(model, "fourier")
    place = zoo.MODELS[name].place
    assert all(fnmatch(path, place) for path in paths(report.replaced))
    assert not any(fnmatch(path, place) for path in paths(report.left))
    assert list(activations(model)) == paths(report.replaced)
    (curve,) = set(activations(model).values())
    assert len(report.replaced) >= 2

    def series(x):
        a0, a1, a2, b1, b2 = curve.coefficients
        return a0 + a1 * x.cos() + a2 * (2 * x).cos() + b1 * x.sin() + b2 * (2 * x).sin()

    by_hand, _ = precise(name)
    for path in paths(report.replaced):
        owner, _, attribute = path.rpartition(".")
        owner = by_hand.get_submodule(owner)
        delattr(owner, attribute)
        setattr(owner, attribute, series)
    found, expected = logits(model, x), logits(by_hand, x)
    assert_close(found, expected, rtol=1e-5, atol=1e-6)
    slopes = [torch.autograd.grad(y.square().sum(), curve.coefficients) for y in (found, expected)]
    assert_close(*slopes, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "path", "reason"),
    [
        ("bert", "bert.pooler.activation", "pooler"),
        ("bert", "cls.predictions.transform.transform_act_fn", "outside the transformer's"),
        ("efficientnet", "blocks.3.0.se.act1", "squeeze-excite"),
        ("efficientnet", "blocks.3.0.se.gate", "squeeze-excite"),
    ],
)
def test_the_report_says_why_an_activation_was_left(name, path, reason):
    report = fa.patch(build(name)[0], "raf")
    assert reason in {entry.path: entry.outcome for entry in report.left}[path]


def test_a_linear_attentions_kernel_is_left():
    report = fa.patch(EfficientVitBlock(8, head_dim=4), "raf")
    assert paths(report.left) == ["context_module.main.kernel_func"]


def test_a_gate_is_known_by_its_data_flow_whatever_its_name():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
            self.side = nn.Sequential(nn.Conv2d(8, 2, 1), nn.ReLU(), nn.Conv2d(2, 8, 1))

        def forward(self, x):
            x = self.body(x)
            return x * self.side(x.mean((2, 3), keepdim=True)).sigmoid()

    assert str(fa.patch(Block(), "prelu")) == (
        "Replaced 1:\n"
        "  body.1: ReLU() -> fa.PReLU(channels=8, axis=1), rebuilt in backward for mul\n"
        "Left 1:\n  side.1: ReLU(), because its MLP computes a gate"
    )


@pytest.mark.parametrize("name", zoo.MODELS)
def test_per_channel_parameters_get_their_width_and_axis(name):
    model, x = build(name)
    fa.patch(model, "prelu")
    assert len(set(activations(model).values())) == len(activations(model))
    axis = 1 if name in ("resnet", "efficientnet") else -1
    seen = []
    for each in activations(model).values():
        each.register_forward_pre_hook(lambda act, given: seen.append((act, given[0].shape[axis])))
    logits(model, x).square().sum().backward()
    assert {act for act, _ in seen} == set(activations(model).values())
    for act, width in seen:
        assert (act.weight.shape, act.axis) == ((width,), axis)
        assert act.weight.grad is not None


@pytest.mark.parametrize("activation", fa.ELEMENTWISE_ACTIVATIONS)
def test_every_name_can_be_patched_in(activation):
    model, x = build("timm_vit")
    fa.patch(model.train(), activation)
    assert type(model.blocks[1].mlp.act) is type(fa.get_activation(activation, zoo.WIDE))
    assert all(each.isfinite().all() for each in results(model, x).values())


@pytest.mark.skipif(not zoo.STACKED_EXPERTS, reason="each expert is a module")
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_without_tokens(name, implementation):
    model, x = patched(name)
    x = x[:1, :2]  # at most four of the eight experts
    model.set_experts_implementation("eager")
    expected = results(model, x)
    model.set_experts_implementation(implementation)
    found = results(model, x)
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (found["model.layers.0.mlp.experts.down_proj"].flatten(1).norm(dim=1) == 0).sum() >= 4
    assert found["model.layers.0.mlp.experts.act_fn.coefficients"].all()


@pytest.mark.parametrize("padded", [False, True])
def test_the_encoders_inference_fast_path_does_not_skip_the_new_activation(padded):
    model, x = patched("encoder")
    mask = torch.arange(7).expand(2, 7) >= torch.tensor([[7], [4]]) if padded else None
    expected = model(x, src_key_padding_mask=mask)
    for each in (model, copy.deepcopy(model)):
        with torch.inference_mode():
            assert_close(each(x, src_key_padding_mask=mask), expected)


def test_a_copied_decoder_layer_keeps_the_new_activation():
    layer, x = nn.TransformerDecoderLayer(zoo.WIDTH, 2, zoo.WIDE).eval(), zoo.VECTORS
    before = layer(x, x)
    fa.patch(layer, "fourier")
    assert not torch.allclose(layer(x, x), before)
    assert_close(copy.deepcopy(layer)(x, x), layer(x, x))


def test_curves_start_as_the_activation_that_they_replace():
    for name, old in (("gpt2", "gelu_tanh"), ("llama", "silu"), ("resnet", "relu")):
        model, _ = build(name)
        fa.patch(model, "fourier", fourier_harmonics=3)
        (coefficients,) = fa.activation_parameters(model)
        assert_close(coefficients, torch.as_tensor(fa.fourier_coefficients(old, 3)).float())
    fa.patch(model := build("llama")[0], "raf")
    assert model.model.layers[0].mlp.act_fn.approx_func == "silu"


def test_sharing_is_optional_and_a_module_or_config_can_be_given():
    assert len(fa.activation_parameters(patched("gpt2", share=False)[0])) == 2
    config = {"ffn_activation": "raf", "ffn_activation_config": {"raf_degrees": [3, 2]}}
    assert [len(each) for each in fa.activation_parameters(patched("gpt2", config)[0])] == [4, 2]
    curve = fa.FourierActivation.pretrained()
    assert set(activations(patched("gpt2", curve)[0]).values()) == {curve}
    copies = set(activations(patched("gpt2", curve, share=False)[0]).values())
    assert len(copies - {curve}) == 2


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        (None, {}),
        ("fourier", {"fourier_harmonics": 3}),
        ("raf", {"share": False}),
        ("prelu", {"prelu_init": 0.1}),
        (fa.FourierActivation(), {}),
        (fa.FourierActivation(), {"share": False}),
    ],
)
@pytest.mark.parametrize("name", ["llama", "encoder"])
def test_patching_twice_changes_nothing(name, activation, options):
    model, x = patched(name, activation, **options)
    modules, expected = list(model.modules()), logits(model, x)
    for again in (fa.patch(model, activation, **options), fa.patch(model)):
        assert not again.replaced
        assert "already" in str(again)
    assert list(model.modules()) == modules
    assert torch.equal(logits(model, x), expected)


def test_a_second_patch_can_ask_for_something_else():
    model, x = patched("llama")
    expected = logits(model, x)
    fa.patch(model, "fourier", share=False)
    assert len(fa.activation_parameters(model)) == 2
    assert torch.equal(logits(model, x), expected)
    fa.patch(model, "fourier", fourier_harmonics=4)
    assert [len(each) for each in fa.activation_parameters(model)] == [9]


def test_the_librarys_own_blocks_can_be_patched():
    model = nn.Sequential(fa.FeedForward(4, 6), fa.GatedFFN(4, 8))
    assert not fa.patch(model).replaced
    fa.patch(model, "prelu")
    assert [len(each) for each in fa.activation_parameters(model)] == [6, 8]


@pytest.mark.parametrize(
    ("arguments", "keys", "error", "message"),
    [
        (["fourrier"], {}, ValueError, "Did you mean fourier"),
        (["swiglu"], {}, ValueError, "must be elementwise"),
        ([fa.FourierActivation], {}, TypeError, "an instance"),
        (["fourier", "no"], {}, TypeError, "share must be"),
        (["fourier"], {"fourier_harmonic": 3}, ValueError, "fourier_harmonics"),
        (["fourier"], {"fourier_harmonics": 65}, ValueError, "fourier_harmonics"),
        ([], {"fourier_harmonics": 3}, ValueError, "only be given with the name"),
        ([], {"recompute": "yes"}, TypeError, "recompute must be"),
        ([], {"dry_run": None}, TypeError, "dry_run must be"),
        (["mish"], {"targets": "7"}, ValueError, "targets has '7', which matches no"),
        ([], {"exclude": [nn.ReLU]}, ValueError, "exclude has .*ReLU"),
        ([], {"targets": nn.GELU()}, TypeError, "globs or module classes"),
        (["maxout"], {}, ValueError, "last axis"),
        (["abs_relu"], {}, ValueError, "last axis"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, keys, error, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Conv1d(4, 4, 1), nn.GELU())
    model.append(nn.Conv1d(4, 4, 1))
    before = repr(model)
    with pytest.raises(error, match=message):
        fa.patch(model, *arguments, **keys)
    assert repr(model) == before


def test_patching_nothing_is_an_error():
    with pytest.raises(TypeError, match="model must be"):
        fa.patch("gpt2")
    with pytest.raises(ValueError, match=r"Linear has nothing to patch. Looked for .* nn.GELU"):
        fa.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="nothing to patch"):
        fa.patch(nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1), nn.Dropout(), nn.Linear(2, 2)))
    with pytest.raises(ValueError, match=r"(?s)only the feed-forward.*1: Sigmoid"):
        fa.patch(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()), "raf")


def test_a_curve_goes_to_its_blocks_device_and_is_not_shared_between_two():
    model, _ = build("timm_vit")
    model.blocks[1].to("meta")
    with pytest.raises(ValueError, match="share must be False"):
        fa.patch(model, "fourier")
    fa.patch(model, "fourier", share=False)
    assert [each.device.type for each in fa.activation_parameters(model)] == ["cpu", "meta"]


def test_patching_leaves_the_seed_and_the_statistics_alone():
    model, _ = build("resnet")
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fa.patch(model.train(), "mish")
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("name", ["bert", "gpt2", "phi3", "encoder", "timm_packed"])
def test_recompute_keeps_less_is_reported_and_can_be_changed(name):
    model, x = precise(name)
    expected = results(model, x)
    fa.patch(model)
    fused = kept_bytes(model, x)
    assert "keeps only its input" in fa.patch(model, recompute=True).replaced[0].outcome
    assert kept_bytes(model, x) < fused
    assert_close(results(model, x), expected, rtol=1e-5, atol=1e-6)
    assert "keeps only" not in fa.patch(model, recompute=False).replaced[0].outcome
    assert kept_bytes(model, x) == fused


@pytest.mark.parametrize("name", ["bert", "llama", "encoder"])
def test_unpatch_gives_back_the_model(name):
    model, x = build(name)
    state = [(type(each), set(vars(each))) for each in model.modules()]
    fa.patch(model)
    fa.unpatch(model)
    assert [(type(each), set(vars(each))) for each in model.modules()] == state
    assert torch.equal(logits(model, x), logits(build(name)[0], x))
    fa.patch(model, "mish")
    with pytest.raises(ValueError, match="cannot bring back"):
        fa.unpatch(model)


@pytest.mark.parametrize("activation", [None, "fourier", "maxout"])
def test_a_dry_run_reports_the_same_and_changes_nothing(activation):
    model, _ = build("bert")
    state, seed = [(type(m), set(vars(m))) for m in model.modules()], torch.get_rng_state()
    report = fa.patch(model, activation, dry_run=True)
    assert [(type(m), set(vars(m))) for m in model.modules()] == state
    assert torch.equal(torch.get_rng_state(), seed)
    assert fa.patch(model, activation) == report


BLOCKS = [f"bert.encoder.layer.{n}.intermediate.intermediate_act_fn" for n in (0, 1)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"targets": "*.layer.1"}, BLOCKS[1:]),
        ({"targets": "bert.*"}, BLOCKS),  # It matches the pooler too, so only says where to look.
        ({"targets": ["*.layer.0", "*.pooler.activation"]}, [BLOCKS[0], "bert.pooler.activation"]),
        ({"targets": nn.Tanh}, ["bert.pooler.activation"]),
        ({"exclude": "*.0.intermediate"}, BLOCKS[1:]),
        ({"targets": ["bert.encoder", nn.Tanh], "exclude": nn.Tanh}, BLOCKS),
    ],
)
def test_targets_and_exclude(options, expected):
    model, _ = build("bert")
    assert paths(fa.patch(model, "mish", **options).replaced) == expected
    assert list(activations(model)) == expected


@pytest.mark.parametrize("name", ["bert", "llama", "encoder"])
def test_a_plain_patch_stays_in_copies_and_pickles(name):
    model, x = patched(name, None)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert kept_bytes(twin, x) == kept_bytes(model, x) < kept_bytes(build(name)[0], x)


@pytest.mark.parametrize("name", ["bert", "llama", "encoder"])
def test_a_patched_model_can_be_copied_and_pickled(name):
    model, x = patched(name)
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        (coefficients,) = fa.activation_parameters(twin)
        assert coefficients is not fa.activation_parameters(model)[0]
        assert torch.equal(logits(twin, x), logits(model, x))
        assert kept_bytes(twin, x) == kept_bytes(model, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "activation"),
    [("bert", None), ("bert", "fourier"), ("gpt2", None), ("llama", "fourier"), ("phi3", None)],
)
def test_a_patched_model_compiles_as_one_graph(name, activation):
    model, x = patched(name, activation)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    with kernel_calls() as calls:
        found = results(model, x, compiled)
    assert len(graphs) == 1
    assert len(calls) >= 4
    assert_close(found, results(model, x))


def test_a_patched_model_exports_and_traces():
    model, x = patched("timm_vit")
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))
    mlp = model.blocks[0].mlp
    assert_close(torch.fx.symbolic_trace(mlp)(zoo.VECTORS), mlp(zoo.VECTORS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_the_fused_dropout(reentrant):
    gradients = []
    for checkpointed in (False, True):
        model, x = build("gpt2")
        fa.patch(model, "fourier")
        for block in model.transformer.h if checkpointed else ():
            block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=reentrant)
        torch.manual_seed(1)
        model.train()(x, labels=x, use_cache=False).loss.backward()
        gradients.append([each.grad for each in model.parameters()])
    assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpoints_a_layer_that_runs_its_own_code(reentrant):
    found = []
    for checkpointed in (False, True):
        model, run = census.build("transformers", "bart")
        model.config.use_cache = False
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert len(fa.patch(model.train()).replaced) == 4
        run(model).sin().sum().backward()
        found.append([each.grad for each in model.parameters()])
    assert_close(*found)


@pytest.mark.parametrize("activation", ["raf", "fourier"])
@pytest.mark.parametrize("name", ["vit", "gpt2", "llama", "resnet"])
def test_a_patched_model_fine_tunes(name, activation):
    model, x = build(name)
    fa.patch(model, activation)
    start = [each.detach().clone() for each in fa.activation_parameters(model)]
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(10):
        output = logits(model, x).flatten(0, -2)
        loss = F.cross_entropy(output, torch.arange(len(output)) % 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]
    assert all((a != b).all() for a, b in zip(start, fa.activation_parameters(model), strict=True))


@pytest.mark.slow
def test_a_plain_patch_imports_no_model_library():
    script = """
import sys, fourier_act as fa
from torch import nn
fa.patch(nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2)))
assert not {"transformers", "timm", "peft"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_examples_of_the_docs():
    run_page("patching.md")
