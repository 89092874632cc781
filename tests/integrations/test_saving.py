"""Learned curves and their sharing survive each way of saving a model."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import zoo
from support.graphs import run_page
from support.paths import DATA
from support.zoo import activations, as_if_trained, build, logits, patched
from torch.testing import assert_close

import fourier_act as fa
from fourier_act.modules.start import return_to_start

KEYS = [f"model.layers.{layer}.mlp.act_fn.coefficients" for layer in (0, 1)]


def assert_same(found, expected, x):
    assert_close(logits(found, x), logits(expected, x))
    assert_close(
        fa.activation_parameters(found), fa.activation_parameters(expected), rtol=0, atol=0
    )
    assert repr(activations(found)) == repr(activations(expected))


def saved(folder, name="llama", *arguments, **options):
    model, x = patched(name, *arguments, **options)
    model.save_pretrained(folder)
    return model, x


def edit_weights(folder, edit):
    file = folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(file).items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("activation", ["fourier", "raf"])
def test_state_dicts(tmp_path, activation, assign):
    model, x = patched("timm_vit", activation)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    for state in (
        torch.load(tmp_path / "model.pt"),
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
    ):
        with torch.device("meta" if assign else "cpu"):
            twin = zoo.vit().eval()
            fa.patch(twin, activation)
        twin.load_state_dict(state, assign=assign)
        assert_same(twin, model, x)


def test_safetensors_model_helpers(tmp_path):
    (model, x), (twin, _) = patched("timm_vit"), patched("timm_vit")
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(twin, tmp_path / "model.safetensors")
    assert_same(twin, model, x)


@pytest.mark.parametrize("assign", [False, True])
def test_different_curves_do_not_load_into_one(assign):
    state = patched("timm_vit", share=False)[0].state_dict()
    with pytest.raises(RuntimeError, match="differ, but belong to one shared activation"):
        patched("timm_vit")[0].load_state_dict(state, strict=False, assign=assign)


@pytest.mark.parametrize("name", [*zoo.TRANSFORMERS, "bloom"])
def test_from_pretrained_brings_back_the_curve_and_so_do_the_usual_loaders(tmp_path, name):
    model, x = saved(tmp_path, name)
    loaded, info = fa.from_pretrained(type(model), tmp_path, output_loading_info=True)
    assert type(loaded) is type(model)
    assert not any(info.values())
    assert_same(loaded, model, x)
    assert list(map(type, loaded.modules())) == list(map(type, model.modules()))  # and fused
    assert all(each.requires_grad for each in fa.activation_parameters(loaded))
    assert_same(type(model).from_pretrained(tmp_path, attn_implementation="eager"), model, x)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(fa.activation_parameters(base), fa.activation_parameters(model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activation", "options"),
    [
        ("fourier", {"share": False, "fourier_omega": 0.3, "fourier_harmonics": 5}),
        ("fourier", {"fourier_trainable": False}),
        (fa.FourierActivation(learn_omega=True, channels=zoo.WIDE), {}),
        ("raf", {"raf_version": "C", "raf_degrees": (3, 2), "raf_input_scaling": True}),
        ("prelu", {}),
        ("eelu", {}),
        ("maxout", {"maxout_pieces": 3}),
        ("elu", {"elu_alpha": 0.3}),
    ],
    ids=str,
)
def test_settings_survive_two_rounds_and_another_patch(tmp_path, activation, options):
    model, x = saved(tmp_path / "first", "llama", activation, **options)
    auto = transformers.AutoModelForCausalLM
    fa.from_pretrained(auto, tmp_path / "first").save_pretrained(
        tmp_path / "second", max_shard_size="4kB"
    )
    loaded = fa.from_pretrained(auto, tmp_path / "second")
    if isinstance(activation, str):
        assert not fa.patch(loaded, activation, **options).replaced
    assert_same(loaded, model, x)


@pytest.mark.slow
def test_a_new_process_refuses_a_folder_until_one_call_is_made(tmp_path):
    for name in ("gpt2", "bloom"):
        saved(tmp_path / name, name)
    script = """
import sys, transformers
load = transformers.AutoModel.from_pretrained
for folder in sys.argv[1:]:
    for options in ({}, {"attn_implementation": "eager"}):
        try:
            load(folder, **options)
        except ValueError as error:
            assert "fourier_act.register_with_transformers()" in str(error), error
        else:
            raise SystemExit("it loaded")
assert "fourier_act" not in sys.modules

import fourier_act as fa
fa.register_with_transformers()
for folder in sys.argv[1:]:
    model = transformers.AutoModel.from_pretrained(folder)
    assert len(fa.activation_parameters(model)) == 1

import peft  # only now
peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(folder)
assert "fourier_act" in open(folder + "/adapter_config.json").read()
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "gpt2", tmp_path / "bloom"], check=True
    )


@pytest.mark.slow
def test_a_pickled_model_is_saved_with_its_record_by_a_new_process(tmp_path):
    model, x = patched("llama", "mish")
    torch.save(model, tmp_path / "model.pt")
    script = "import torch; torch.load('model.pt', weights_only=False).save_pretrained('.')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(type(model).from_pretrained(tmp_path), model, x)


def test_a_config_that_the_first_release_marked_in_memory_is_brought_up_to_date(tmp_path):
    model, x = build("llama")
    model.model.layers[0].mlp.act_fn = torch.nn.ELU()
    recipe = {"name": "mish", "arguments": {}, "at": ["model.layers.0.mlp.act_fn"]}
    record = {"base_model_prefix": "model", "replaced": {"hidden_act": "silu"}}
    model.config.fourier_act = {**record, "activations": [recipe]}
    model.config.hidden_act = "fourier_act:mish"
    fa.register_with_transformers()
    model.save_pretrained(tmp_path)
    assert_close(logits(type(model).from_pretrained(tmp_path), x), logits(model, x))


SWAPS = {"another curve": fa.RationalActivation, "a fixed one": fa.Mish, "torch's": torch.nn.ELU}


@pytest.mark.parametrize("make", SWAPS.values(), ids=SWAPS)
def test_an_activation_that_was_swapped_by_hand_is_saved(tmp_path, make):
    model, x = patched("llama")
    model.model.layers[1].mlp.act_fn = make()
    as_if_trained(model).save_pretrained(tmp_path)
    assert_close(logits(type(model).from_pretrained(tmp_path), x), logits(model, x))


def test_a_swap_by_hand_after_a_plain_patch_is_saved(tmp_path):
    model, x = patched("llama", None)
    model.model.layers[1].mlp.act_fn = fa.Mish()
    fa.register_with_transformers()  # which a plain patch does not do
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path), model, x)


@pytest.mark.parametrize(("old", "name"), [(torch.nn.ELU, "raf"), (torch.nn.PReLU, "prelu")])
def test_a_start_that_was_taken_from_the_old_activation_is_saved(tmp_path, old, name):
    model, _ = build("llama")
    model.model.layers[0].mlp.act_fn = old()
    for each in model.model.layers[0].mlp.act_fn.parameters():
        each.data += 1
    fa.patch(model, name, share=False)
    start = copy.deepcopy(model.model.layers[0].mlp.act_fn.state_dict())
    as_if_trained(model).save_pretrained(tmp_path)
    loaded = fa.from_pretrained(type(model), tmp_path).model.layers[0].mlp.act_fn
    return_to_start(loaded)
    assert_close(loaded.state_dict(), start)


def test_a_config_that_is_saved_by_itself_has_the_record(tmp_path):
    model, x = patched("llama")
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_same(type(model).from_pretrained(tmp_path), model, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloading_device_map_gets_the_whole_curve(tmp_path, dtype):
    model, x = saved(tmp_path / "model", "llama", "fourier", fourier_omega=0.3)
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded", "dtype": dtype}
    loaded = type(model).from_pretrained(tmp_path / "model", **options)
    assert_close(fa.activation_parameters(loaded), fa.activation_parameters(model), rtol=0, atol=0)
    if dtype is torch.float32:
        assert_same(loaded, model, x)


def test_a_plain_patch_saves_an_ordinary_folder(tmp_path):
    model, x = saved(tmp_path, "llama", None)
    assert "fourier" not in (tmp_path / "config.json").read_text()
    for loaded in (
        type(model).from_pretrained(tmp_path),
        fa.from_pretrained(type(model), tmp_path),
    ):
        assert_close(logits(loaded, x), logits(model, x))


def test_the_first_releases_config_loads(tmp_path):
    model, x = saved(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["hidden_act"] = "fourier_act:fourier"
    config["attn_implementation"] = "fourier_act:fourier (load it with ...)"
    arguments = {"harmonics": 2, "omega": 1.0, "init": [0, 0, 0, 1, 0], "channels": None}
    arguments |= {"axis": -1, "learn_omega": False, "trainable": True}
    at = ["model.layers.0.mlp.act_fn", "model.layers.1.mlp.act_fn"]
    config["fourier_act"] = {
        "base_model_prefix": "model",
        "activations": [{"name": "fourier", "arguments": arguments, "at": at}],
        "replaced": {"hidden_act": "silu"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(fa.from_pretrained(type(model), tmp_path), model, x)


def test_loading_under_another_head_and_with_options(tmp_path):
    model, x = saved(tmp_path / "whole")
    base = fa.from_pretrained(
        transformers.AutoModel, tmp_path / "whole", attn_implementation="eager", device_map="cpu"
    )
    assert base.config._attn_implementation == "eager"
    assert_same(base, model.model, x)
    base.save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    classifier = fa.from_pretrained(kind, tmp_path / "base", num_labels=3)
    assert logits(classifier, x).shape == (2, 3)
    assert_same(classifier.model, model.model, x)


def test_parts_of_a_model_that_were_patched_apart_are_all_saved(tmp_path):
    model, x = build("llama")
    fa.patch(model.model.layers[0].mlp, "raf")
    fa.patch(model.model.layers[1:], "fourier")
    as_if_trained(model).save_pretrained(tmp_path)
    assert_same(fa.from_pretrained(type(model), tmp_path), model, x)


@pytest.mark.skipif(transformers.__version__ < "5", reason="its towers are not models yet")
def test_a_model_of_two_towers(tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1, "vocab_size": 50, "image_size": 32}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=tower))
    fa.patch(model.vision_model, "fourier")
    model.text_model.save_pretrained(tmp_path / "text")
    assert "fourier" not in (tmp_path / "text" / "config.json").read_text()
    fa.patch(model, "fourier")
    as_if_trained(model).eval().save_pretrained(tmp_path)
    loaded = fa.from_pretrained(transformers.CLIPModel, tmp_path)
    assert len(fa.activation_parameters(loaded)) == 1
    assert_close(loaded(zoo.TOKENS, zoo.IMAGES)[0], model(zoo.TOKENS, zoo.IMAGES)[0])
    model.vision_model.save_pretrained(tmp_path / "vision")
    for folder in (tmp_path, tmp_path / "vision"):
        alone = fa.from_pretrained(transformers.CLIPVisionModel, folder)
        assert_close(alone(zoo.IMAGES)[0], model.vision_model(zoo.IMAGES)[0])


def test_other_models_of_the_same_config_object_are_not_affected():
    model, _ = build("llama")
    config = model.config
    before, sibling = config.to_dict(), type(model)(config)
    fa.patch(model, "fourier")
    assert sibling.config.to_dict() == before
    assert model.model.layers[0].self_attn.config is model.config


def test_missing_coefficients_are_an_error(tmp_path):
    model, x = saved(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.pop(KEYS[0]))
    assert_same(fa.from_pretrained(type(model), tmp_path), model, x)  # One copy is enough.
    edit_weights(tmp_path, lambda tensors: tensors.pop(KEYS[1]))
    with pytest.raises(ValueError, match="lacks the coefficients"):
        fa.from_pretrained(type(model), tmp_path)


def test_coefficients_of_another_shape_are_an_error_even_if_mismatches_are_ignored(tmp_path):
    model, _ = saved(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({key: torch.ones(7) for key in KEYS}))
    with pytest.raises(ValueError, match="lacks the coefficients"):
        fa.from_pretrained(type(model), tmp_path, ignore_mismatched_sizes=True)


def test_an_omega_that_was_loaded_after_the_patch_is_not_dropped(tmp_path):
    model, x = patched("llama")
    model.get_submodule("model.layers.0.mlp.act_fn").load_state_dict(
        fa.FourierActivation(omega=0.5).state_dict()
    )
    model.save_pretrained(tmp_path)
    assert_same(fa.from_pretrained(type(model), tmp_path), model, x)


def test_a_folder_with_different_curves_for_one_instance_is_an_error(tmp_path):
    model, _ = saved(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors[KEYS[1]].add_(1e-3))
    with pytest.raises(ValueError, match="holds different curves"):
        fa.from_pretrained(type(model), tmp_path)


def test_a_wrong_class_is_an_error(tmp_path):
    saved(tmp_path)
    with pytest.raises(TypeError, match="model_class must be"):
        fa.from_pretrained(tmp_path, transformers.AutoModel)
    config = json.loads((tmp_path / "config.json").read_text())
    config["fourier_act"]["activations"][0]["at"] = ["elsewhere.act"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="none of the saved activations' places"):
        fa.from_pretrained(transformers.AutoModel, tmp_path)


def test_a_module_from_outside_the_catalogue_has_to_be_given(tmp_path):
    model, x = build("llama")
    fa.patch(model, torch.nn.PReLU(init=0.7), share=False)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="must be an instance of PReLU"):
        fa.from_pretrained(type(model), tmp_path)
    assert_same(fa.from_pretrained(type(model), tmp_path, activation=torch.nn.PReLU()), model, x)


class OwnCurve(transformers.LlamaForCausalLM):
    """A class that builds its activation itself, and so needs no patch."""

    def __init__(self, config):
        super().__init__(config)
        curve = fa.FourierActivation()
        for layer in self.model.layers:
            layer.mlp.act_fn = curve
        self.post_init()


def test_transformers_starts_a_curve_that_a_checkpoint_lacks_and_loads_one_that_it_has(tmp_path):
    build("llama")[0].save_pretrained(tmp_path / "without")
    model = OwnCurve.from_pretrained(tmp_path / "without")
    assert_close(fa.activation_parameters(model), [fa.FourierActivation().coefficients])
    as_if_trained(model).save_pretrained(tmp_path / "with")
    assert_same(OwnCurve.from_pretrained(tmp_path / "with"), model, zoo.TOKENS)
    narrow = OwnCurve.from_pretrained(tmp_path / "with", dtype=torch.bfloat16)
    assert_close(fa.activation_parameters(narrow), fa.activation_parameters(model), rtol=0, atol=0)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "down_proj"])
    return fa.add_to_adapter(peft.get_peft_model(model, config))


def train(model, x):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(x, labels=x).loss.backward()
        optimizer.step()


def trained_curves(model):
    return [each for each in fa.activation_parameters(model) if each.requires_grad]


@pytest.mark.parametrize(("activation", "count"), [("fourier", 1), ("raf", 2), ("prelu", 2)])
def test_lora_trains_shares_and_saves_the_curve(tmp_path, activation, count):
    base, x = patched("llama", activation, fourier_omega=0.5)
    model = fa.add_to_adapter(with_lora(copy.deepcopy(base)))  # A second call changes nothing.
    assert len(trained_curves(model)) == len(fa.activation_parameters(model)) == count
    train(model, x)
    for now, start in zip(trained_curves(model), fa.activation_parameters(base), strict=True):
        assert (now != start).float().mean() > 0.5
    with model.disable_adapter():
        assert_close(logits(model, x), logits(base, x))
    model.save_pretrained(tmp_path / "adapter")

    loaded = fa.load_adapter(copy.deepcopy(base), tmp_path / "adapter")
    assert_close(logits(loaded, x), logits(model, x))
    assert not trained_curves(loaded)
    resumed = fa.load_adapter(base, tmp_path / "adapter", is_trainable=True)
    assert_close(trained_curves(resumed), trained_curves(model))

    expected = logits(model, x)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = fa.from_pretrained(type(base), tmp_path / "merged")
    assert len(fa.activation_parameters(merged)) == count
    assert_close(logits(merged, x), expected, rtol=1e-4, atol=1e-4)


def test_each_adapter_has_its_own_curve():
    base, x = patched("llama")
    model = with_lora(base)
    train(model, x)
    (first,), expected = trained_curves(model), logits(model, x)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    fa.add_to_adapter(model, "second").set_adapter("second")
    (second,) = trained_curves(model)
    assert second is not first
    train(model, x)
    model.set_adapter("default")
    assert_close(logits(model, x), expected)


def test_an_adapter_loads_only_onto_the_activation_that_it_was_trained_with(tmp_path):
    with_lora(patched("llama", "raf", raf_version="B")[0]).save_pretrained(tmp_path)
    for base, _ in (patched("llama"), patched("llama", "raf")):
        with pytest.raises(ValueError, match="a base model that is not patched"):
            fa.load_adapter(base, tmp_path)
        assert not any("lora" in key for key in base.state_dict())


def test_a_saved_adapter_resumes_in_place_and_loads_beside_another(tmp_path):
    base, x = patched("llama")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = fa.add_to_adapter(peft.get_peft_model(copy.deepcopy(base), config))
    assert config.modules_to_save is None
    assert "fourier_act" not in config.to_dict()
    train(model, x)
    expected = logits(model, x)
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert type(fa.load_adapter(base, tmp_path)) is peft.PeftModelForCausalLM

    train(model, x)
    later = logits(model, x)
    fa.load_adapter(model, tmp_path, "earlier", is_trainable=True)
    assert_close(logits(model, x), later)
    model.set_adapter("earlier")
    assert len(trained_curves(model)) == 1
    assert_close(logits(model, x), expected)
    with pytest.raises(ValueError, match="adapter_name must be none of"):
        fa.load_adapter(model, tmp_path)

    model.set_adapter("default")
    model.load_adapter(tmp_path, "default", is_trainable=True)  # as Trainer resumes
    assert len(trained_curves(model)) == 1
    assert_close(logits(model, x), expected)


def lora(**options):
    settings = {"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**{**settings, **options})


@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("activation", ["mish", "fourier", "prelu"])
def test_an_adapter_patches_the_base_model_that_it_is_loaded_onto(tmp_path, activation, added):
    base, x = patched("llama", activation)
    model = peft.get_peft_model(base, lora())
    train(fa.add_to_adapter(model) if added else model, x)
    model.save_pretrained(tmp_path)
    assert_close(logits(fa.load_adapter(build("llama")[0], tmp_path), x), logits(model, x))
    loaded = peft.PeftModel.from_pretrained(build("llama")[0], tmp_path)
    assert_close(logits(loaded, x), logits(model, x))


@pytest.mark.parametrize("part", ["", "base_model.model.model.layers"])
def test_a_curve_that_is_patched_in_after_peft_is_saved_and_resumed(tmp_path, part):
    def started():
        model = peft.get_peft_model(build("llama")[0], lora())
        fa.patch(model.get_submodule(part), "fourier")
        return model

    model, x = started(), zoo.TOKENS
    train(model, x)
    (curve,) = trained_curves(model)
    model.save_pretrained(tmp_path)
    assert list(map(id, trained_curves(model))) == [id(curve)]  # as the optimiser has it
    (resumed := started()).load_adapter(tmp_path, "default", is_trainable=True)
    for loaded in (resumed, fa.load_adapter(build("llama")[0], tmp_path)):
        assert_close(logits(loaded, x), logits(model, x))
    with pytest.raises(ValueError, match="merge_and_unload"):
        fa.patch(model, "raf")


def test_lora_on_all_of_a_mixtures_layers_loads_and_merges(tmp_path):
    base, x = patched("mixtral")
    model = fa.add_to_adapter(peft.get_peft_model(base, lora(target_modules="all-linear")))
    train(model, x)
    model.save_pretrained(tmp_path / "adapter")
    expected, loaded = logits(model, x), fa.load_adapter(build("mixtral")[0], tmp_path / "adapter")
    assert_close(logits(loaded, x), expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = type(base).from_pretrained(tmp_path / "merged")
    assert len(fa.activation_parameters(merged)) == 1
    assert_close(logits(merged, x), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("activation", ["mish", "fourier"])
def test_transformers_own_adapters_bring_the_patch_back(tmp_path, activation):
    model, x = patched("llama", activation)
    model.add_adapter(lora())
    train(fa.add_to_adapter(model), x)
    model.save_pretrained(tmp_path)
    (loaded := build("llama")[0]).load_adapter(str(tmp_path))
    assert_close(logits(loaded, x), logits(model, x))
    assert len(fa.activation_parameters(loaded)) == (activation == "fourier")


def test_a_folder_and_an_adapter_of_the_first_release_load():
    folder = DATA / "models-0.1"
    stored = torch.load(folder / "logits.pt")
    model = fa.from_pretrained(transformers.AutoModelForCausalLM, folder / "model")
    assert_close(logits(model, stored["tokens"]), stored["model"])
    tuned = fa.load_adapter(model, folder / "adapter")
    assert_close(logits(tuned, stored["tokens"]), stored["adapter"])


def test_add_to_adapter_names_what_is_wrong(tmp_path):
    with pytest.raises(TypeError, match="get_peft_model"):
        fa.add_to_adapter(patched("llama")[0])
    with pytest.raises(ValueError, match="no learnable activation"):
        with_lora(build("llama")[0])
    model = with_lora(patched("llama", share=False)[0])
    with pytest.raises(ValueError, match="adapter_name must be one of"):
        fa.add_to_adapter(model, "other")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="different curve for each layer"):
        fa.load_adapter(patched("llama")[0], tmp_path)


def test_the_examples_of_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("saving.md")
