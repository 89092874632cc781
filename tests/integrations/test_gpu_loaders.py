"""What the loaders of transformers and diffusers do to an MLP only on a GPU, replayed on a CPU."""

import copy
import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import census, zoo
from support.backends import kernel_calls
from torch import nn
from torch.testing import assert_close

import fourier_act as fa

pytestmark = pytest.mark.filterwarnings("ignore")
accelerate = pytest.importorskip("accelerate")
FORMULAS = {
    "SiLU": F.silu,
    "GeLU": F.gelu,
    "NewGELU": functools.partial(F.gelu, approximate="tanh"),
}


class Repository:
    """Stands for one on the Hub."""

    layer_name = "Kernel"

    def __init__(self, formula):
        self.formula = formula

    def load(self):
        formula = self.formula

        class Kernel(nn.Module):
            can_torch_compile = has_backward = True

            def forward(self, input):
                return formula(input)

        return Kernel


@pytest.fixture
def hub_kernels():
    """transformers then finds a kernel for each activation on this device, as it does on a GPU."""
    kernels = pytest.importorskip("kernels")
    if not hasattr(transformers.PreTrainedModel, "reset_kernels"):
        pytest.skip("this transformers uses no Hub kernels by default")
    mapping = {name: {"cpu": Repository(formula)} for name, formula in FORMULAS.items()}
    with kernels.use_kernel_mapping(mapping):
        yield


def loaded(name, folder, **options):
    model, x = zoo.build(name)
    model.save_pretrained(folder)
    return model, type(model).from_pretrained(folder, **options), x


def outcome(model, x):
    model.zero_grad()
    (output := zoo.logits(model, x)).square().mean().backward()
    return [output, *(each.grad for each in model.parameters())]


def with_own_forward(model):
    return [each for each in model.modules() if "forward" in vars(each)]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "mixtral"])
def test_a_hub_kernel_gives_way_to_the_block(hub_kernels, tmp_path, name):
    original, model, x = loaded(name, tmp_path)
    assert with_own_forward(model)
    assert str(fa.patch(model)) == str(fa.patch(copy.deepcopy(original)))
    for each in (model, model.train().eval(), copy.deepcopy(model)):  # A mode brings its kernels.
        with kernel_calls() as calls:
            assert_close(outcome(each, x), outcome(original, x))
        assert len(calls) >= 4


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_residual_curve_takes_a_hub_kernels_place(hub_kernels, tmp_path, name):
    original, model, x = loaded(name, tmp_path)
    fa.patch(model, "fourier", residual=True)
    assert all(
        curve.is_one_functor()
        for curve in zoo.activations(model.train().eval()).values()
        if isinstance(curve, fa.FourierActivation)
    )
    assert_close(zoo.logits(model, x), zoo.logits(original, x))
    assert len(fa.activation_parameters(model)) == 1


def test_any_other_forward_on_top_of_a_hub_kernel_runs(hub_kernels, tmp_path):
    original, model, x = loaded("llama", tmp_path)
    fa.patch(model)
    for each in (original, model):
        first, second = (layer.mlp.act_fn for layer in each.model.layers)
        first.forward = MethodType(lambda self, x: x.tanh(), first)
        hook = accelerate.hooks.ModelHook()
        hook.post_forward = lambda module, output: -output
        accelerate.hooks.add_hook_to_module(second, hook)
    assert_close(outcome(model, x), outcome(original, x))


def dispatched(model):
    """With the hooks that a device map over several GPUs brings."""
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
@pytest.mark.parametrize("patched_first", [False, True])
def test_the_hooks_of_a_device_map_run(library, patched_first):
    pytest.importorskip(library)
    original, run = census.build(library, {"transformers": "llama", "diffusers": "DiT"}[library])
    model, moves = copy.deepcopy(original), []
    for change in (fa.patch, dispatched)[:: 1 if patched_first else -1]:
        change(model)
    for each in (dispatched(original), model):
        moves.append([])
        for path, module in each.named_modules():
            if hook := getattr(module, "_hf_hook", None):
                hook.post_forward = lambda _, y, path=path, to=moves[-1]: to.append(path) or y
    with kernel_calls() as calls:
        assert_close(run(model), run(original), rtol=1e-4, atol=1e-4)
    assert calls or library == "diffusers"  # whose MLP has its activation in a hooked submodule
    assert moves[0] == moves[1] != []


def test_weights_that_are_offloaded(tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    original, model, x = loaded("llama", tmp_path, **options)
    for arguments in ({"recompute": True}, {"activation": "fourier", "residual": True}):
        fa.patch(model, **arguments)
        assert_close(zoo.logits(model, x), zoo.logits(original, x))


def test_diffusers_offloading_and_casting_layer_by_layer():
    hooks = pytest.importorskip("diffusers.hooks")
    original, run = census.build("diffusers", "DiT")
    fa.patch(model := copy.deepcopy(original), recompute=True)
    for each in (original, model):
        hooks.apply_layerwise_casting(each, torch.float8_e4m3fn, torch.float32)
        hooks.apply_group_offloading(each, torch.device("cpu"), offload_type="leaf_level")
    assert_close(run(model), run(original), rtol=1e-4, atol=1e-4)


def test_a_layer_whose_hook_is_gone_is_owned_again():
    model, x = zoo.build("llama")
    fa.patch(model)
    accelerate.hooks.remove_hook_from_submodules(dispatched(model))
    with kernel_calls() as calls:
        outcome(model, x)
    assert calls[-1].value is not None


def test_the_scale_that_flux_gives_lora_for_one_call():
    peft = pytest.importorskip("peft")
    pytest.importorskip("diffusers")
    original, run = census.build("diffusers", "Flux")
    targets = ["net.0.proj", "net.2"]
    original.add_adapter(peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    fa.patch(model := copy.deepcopy(original), recompute=True)
    found = []
    for each in (model, original):
        output = run(functools.partial(each, joint_attention_kwargs={"scale": 0.5}))
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        found.append(torch.autograd.grad(output.square().sum(), trained, materialize_grads=True))
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("omega", [1, 2])
def test_a_curve_can_be_offloaded_with_its_buffers(omega, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), fa.FourierActivation(omega=omega))
    expected = model(x := torch.randn(2, 4))
    places = {"0": "cpu", "1": "disk"}
    accelerate.dispatch_model(model, places, offload_dir=tmp_path, offload_buffers=True)
    assert torch.equal(model(x), expected)
