"""A curve trains, stays tied and comes back with an adapter, by each of PEFT's routes."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter
from support.paths import DATA
from support.zoo import TOKENS, as_if_trained, build, patched
from torch.testing import assert_close

import fourier_act as fa

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AUTO = transformers.AutoModelForCausalLM


def lora(**options):
    settings = {"r": 2, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**{**settings, "task_type": "CAUSAL_LM", **options})


def stock():
    return build("llama")[0]


def with_a_curve(**options):
    fa.patch(model := stock(), "fourier", residual=True, **options)
    return model


def adapted(config=None, **options):
    return as_if_trained(peft.get_peft_model(with_a_curve(**options), config or lora()))


def logits(model, **options):
    return model.eval()(input_ids=TOKENS, **options).logits


def training(model):
    """By what an optimiser would get."""
    named = model.named_parameters()
    return [each for name, each in named if "coefficients" in name and each.requires_grad]


def own_adapter(model):
    model.add_adapter(lora())
    return model


def second_adapter(model):
    model = peft.get_peft_model(model, lora())
    model.add_adapter("second", lora())
    model.set_adapter("second")
    return model


def by_peft(config, **options):
    return lambda model: peft.get_peft_model(model, copy.deepcopy(config), **options)


IA3 = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
ADAPTION = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
SAVED_ROUTES = {
    "LoRA": by_peft(lora()),
    "IA3": by_peft(IA3),
    "a prompt": by_peft(PROMPT),
    "the curve listed": by_peft(lora(modules_to_save=["act_fn"])),
    "a block listed": by_peft(lora(target_modules=["q_proj"], modules_to_save=["1.mlp"])),
    "every block listed": by_peft(lora(target_modules=["q_proj"], modules_to_save=["mlp"])),
    "after k-bit preparation": lambda m: by_peft(lora())(peft.prepare_model_for_kbit_training(m)),
}
ROUTES = {
    **SAVED_ROUTES,
    "an adaption prompt": by_peft(ADAPTION),
    "mixed": by_peft(lora(), mixed=True),
    "injected": lambda model: peft.inject_adapter_in_model(lora(), model),
    "transformers' own": own_adapter,
    "a second one": second_adapter,
}


@pytest.mark.parametrize(("share", "count"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("route", ROUTES)
def test_a_curve_that_patch_added_trains_with_a_new_adapter(route, share, count):
    model = ROUTES[route](with_a_curve(share=share))
    assert len(curves := training(model)) == count
    assert list(map(id, curves)) == list(map(id, fa.activation_parameters(model)))
    if route != "an adaption prompt":  # which not every PEFT can run on every transformers
        logits(model).square().sum().backward()
        assert all(each.grad.all() for each in curves)


@pytest.mark.parametrize("route", SAVED_ROUTES)
def test_it_is_saved_with_the_adapter_and_is_off_without_it(tmp_path, route):
    model = as_if_trained(SAVED_ROUTES[route](with_a_curve()))
    with model.disable_adapter():
        assert_close(logits(model), logits(stock()), rtol=1e-4, atol=1e-4)
    assert len(training(model)) == 1
    model.save_pretrained(tmp_path)
    for options in ({}, {"low_cpu_mem_usage": route != "a prompt"}):
        loaded = peft.PeftModel.from_pretrained(stock(), tmp_path, **options)
        assert_close(logits(loaded), logits(model))
        assert len(fa.activation_parameters(loaded)) == 1
        assert not training(loaded)


def test_a_frozen_curve_stays_frozen():
    by_hand = with_a_curve()
    fa.activation_parameters(by_hand)[0].requires_grad_(False)
    for base in (by_hand, with_a_curve(fourier_trainable=False)):
        assert not training(second_adapter(base))


def test_a_curve_that_was_frozen_for_one_adapter_can_train_with_the_next():
    fa.activation_parameters(model := with_a_curve())[0].requires_grad_(False)
    assert not training(model := second_adapter(model))
    assert len(training(peft.get_peft_model(model.unload().requires_grad_(), lora()))) == 1


def test_recompute_outlasts_adding_loading_and_merging_an_adapter(tmp_path):
    def keeps_hidden_values(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            model(input_ids=tokens)
        return any(each.numel() == tokens.numel() * model.config.intermediate_size for each in kept)

    tokens = torch.ones(11, 31, dtype=torch.long)
    assert keeps_hidden_values(adapted())
    (model := adapted(recompute=True)).save_pretrained(tmp_path)
    fa.patch(base := stock(), recompute=True)
    assert not keeps_hidden_values(model)
    assert not keeps_hidden_values(loaded := fa.load_adapter(base, tmp_path, is_trainable=True))
    assert not keeps_hidden_values(loaded.merge_and_unload().requires_grad_())


def test_a_curve_that_came_with_the_base_belongs_to_it(tmp_path):
    as_if_trained(with_a_curve()).save_pretrained(tmp_path)
    model = second_adapter(AUTO.from_pretrained(tmp_path))
    assert not training(model)
    one = logits(model)
    model.base_model.set_adapter(["default", "second"])
    assert not torch.allclose(logits(model), one)
    model.set_adapter("second")
    assert len(training(fa.add_to_adapter(model))) == 1
    fa.patch(base := AUTO.from_pretrained(tmp_path), "fourier", fourier_harmonics=3)
    assert len(training(peft.get_peft_model(base, lora()))) == 1


def test_a_loaded_curve_that_is_patched_in_again_trains_with_a_new_adapter(tmp_path):
    with_a_curve().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    fa.patch(model, "fourier", residual=True)
    (curve,) = fa.activation_parameters(peft.get_peft_model(model, lora()))
    assert curve.requires_grad


def test_the_callers_config_is_left_alone():
    before = (config := lora()).to_dict()
    model = adapted(config)
    assert config.to_dict() | {"base_model_name_or_path": None} == before
    reused = peft.get_peft_model(stock(), model.peft_config["default"])
    assert not fa.activation_parameters(reused)
    assert "fourier_act" not in reused.peft_config["default"].to_dict()


@pytest.mark.parametrize("origin", ["patched", "loaded adapter", "loaded base", "pickled"])
def test_a_reference_that_is_copied_by_name_equals_the_adapter(tmp_path, origin):
    model = adapted()
    if origin == "loaded adapter":
        model.save_pretrained(tmp_path)
        model = peft.PeftModel.from_pretrained(stock(), tmp_path, is_trainable=True)
    elif origin == "loaded base":
        with_a_curve().save_pretrained(tmp_path)
        model = peft.get_peft_model(AUTO.from_pretrained(tmp_path), lora())
        as_if_trained(fa.add_to_adapter(model))
    elif origin == "pickled":
        model = pickle.loads(pickle.dumps(model))
    expected, (curve,) = logits(model), training(model)
    model.add_adapter("ref", model.peft_config["default"])
    assert list(map(id, training(model))) == [id(curve)]
    for name, each in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(each)
    curve.data += 1
    model.set_adapter("ref")
    assert_close(logits(model), expected)


@pytest.mark.parametrize("config", [lora(), IA3], ids=["LoRA", "IA3"])
@pytest.mark.parametrize("weights", [{"default": 0.5}, {"default": 0.25, "second": 2.0}], ids=str)
def test_a_weighted_adapter_has_the_weighted_change_of_the_curve(tmp_path, config, weights):
    (start,) = fa.activation_parameters(base := as_if_trained(with_a_curve()))
    model = by_peft(config)(base)
    model.add_adapter("second", copy.deepcopy(config))
    expected = start.detach().clone()
    for name, weight in weights.items():
        model.set_adapter(name)
        expected += weight * (training(as_if_trained(model))[0] - start)
    before = logits(model)
    how = {} if config is IA3 else {"combination_type": "cat"}
    model.add_weighted_adapter(list(weights), list(weights.values()), "both", **how)
    assert_close(logits(model), before)
    assert len(training(model)) == 1
    model.set_adapter("both")
    assert_close(fa.activation_parameters(model), [expected])
    model.save_pretrained(tmp_path)
    assert_close(logits(fa.load_adapter(stock(), tmp_path / "both")), logits(model))


def test_a_frozen_second_adapter_leaves_the_first_in_training(tmp_path):
    (other := adapted()).save_pretrained(tmp_path)
    expected, (curve,) = logits(model := adapted()), training(model)
    model.load_adapter(tmp_path, "frozen")
    assert list(map(id, training(model))) == [id(curve)]
    assert_close(logits(model), expected)
    model.set_adapter("frozen")
    assert_close(logits(model), logits(other))


def test_each_row_of_a_batch_has_its_adapters_curve(tmp_path):
    sources = {"plain": peft.get_peft_model(stock(), lora()), "a": adapted(), "b": adapted()}
    for name, source in sources.items():
        source.save_pretrained(tmp_path / name)
    model = peft.PeftModel.from_pretrained(stock(), tmp_path / "plain", "plain")
    for name in "ab":
        model.load_adapter(tmp_path / name, name)
    assert_close(logits(model), logits(sources["plain"]), rtol=1e-4, atol=1e-4)
    sources["__base__"] = stock()
    for active, names in (("plain", ["a", "b"]), ("a", ["__base__", "a"]), ("b", ["b", "plain"])):
        model.set_adapter(active)
        expected = [logits(sources[name])[row] for row, name in enumerate(names)]
        assert_close(
            logits(model, adapter_names=names), torch.stack(expected), rtol=1e-4, atol=1e-4
        )


def test_experts_refuse_a_batch_of_mixed_adapters():
    model = peft.get_peft_model(patched("mixtral")[0], lora(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="a batch of its own"):
        logits(model, adapter_names=["default", "__base__"])


def test_an_adapter_may_not_change_the_activation_of_others(tmp_path):
    peft.get_peft_model(patched("llama", "mish")[0], lora()).save_pretrained(tmp_path)
    expected = logits(model := peft.get_peft_model(stock(), lora()))
    with pytest.raises(ValueError, match="other adapters"):
        model.load_adapter(tmp_path, "second")
    assert_close(logits(model), expected)


def test_a_hot_swap_needs_the_same_activations(tmp_path):
    (source := peft.get_peft_model(patched("llama", "mish")[0], lora())).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use load_adapter"):
        hotswap_adapter(peft.get_peft_model(stock(), lora()), str(tmp_path), "default")
    model = peft.get_peft_model(patched("llama", "mish")[0], lora())
    hotswap_adapter(model, str(tmp_path), "default")
    assert_close(logits(model), logits(source))
    adapted().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use load_adapter"):
        hotswap_adapter(adapted(), str(tmp_path), "default")


def test_a_model_whose_adapters_are_all_deleted_takes_a_new_one():
    model = as_if_trained(second_adapter(with_a_curve()))
    model.delete_adapter("second")
    model.delete_adapter("default")
    model.add_adapter("new", lora(init_lora_weights=True))
    model.set_adapter("new")
    assert len(training(model)) == 1
    assert_close(logits(model), logits(with_a_curve()))


@pytest.mark.parametrize("base_has_it", [False, True])
def test_every_loader_brings_the_curve(tmp_path, base_has_it):
    base = as_if_trained(with_a_curve(fourier_omega=0.3)) if base_has_it else stock()
    base.save_pretrained(tmp_path / "base")

    def new_base():
        return AUTO.from_pretrained(tmp_path / "base")

    fa.patch(model := new_base(), "fourier", residual=True, fourier_omega=0.3)
    model = as_if_trained(fa.add_to_adapter(peft.get_peft_model(model, lora())))
    model.save_pretrained(folder := str(tmp_path / "adapter"))
    config = peft.PeftConfig.from_pretrained(folder)
    assert (config.task_type, config.modules_to_save) == ("CAUSAL_LM", None)
    config.save_pretrained(folder)  # as after an edit
    by_hand = peft.get_peft_model(new_base(), config)
    peft.set_peft_model_state_dict(by_hand, peft.load_peft_weights(folder))
    for loaded in (
        by_hand,
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        peft.PeftModel.from_pretrained(new_base(), folder, config=lora()),
        peft.PeftMixedModel.from_pretrained(new_base(), folder),
        AUTO.from_pretrained(folder),
        type(base).from_pretrained(folder),
    ):
        assert_close(logits(loaded), logits(model))
        assert_close(fa.activation_parameters(loaded), training(model), rtol=0, atol=0)


def test_transformers_own_loader_keeps_the_curve_in_float32_and_frozen(tmp_path):
    (model := adapted()).save_pretrained(tmp_path)
    (loaded := stock().bfloat16()).load_adapter(str(tmp_path))
    assert_close(fa.activation_parameters(loaded), training(model), rtol=0, atol=0)
    assert not training(loaded)


def test_an_adapter_of_a_stock_model_loads_onto_a_patched_one(tmp_path):
    (plain := peft.get_peft_model(stock(), lora())).save_pretrained(tmp_path)
    for trains in (False, True):
        base = with_a_curve()  # The first patch wraps the loader, so it comes before the look-up.
        model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=trains)
        assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
        assert len(training(model)) == trains
    with pytest.raises(ValueError, match="the saved one has none"):
        model.load_adapter(tmp_path, "default")
    as_a_template = peft.LoraConfig.from_pretrained(tmp_path)
    as_a_template.inference_mode = False
    assert len(training(peft.get_peft_model(with_a_curve(), as_a_template))) == 1


def test_an_adapter_that_is_injected_from_its_entries_gets_the_curves_that_they_have():
    for base, count in ((stock(), 0), (with_a_curve(), 1)):
        source = as_if_trained(peft.inject_adapter_in_model(lora(), base))
        entries = peft.get_peft_model_state_dict(source)
        model = peft.inject_adapter_in_model(lora(), with_a_curve(), state_dict=entries)
        peft.set_peft_model_state_dict(model, entries)
        assert_close(logits(model), logits(source), rtol=1e-4, atol=1e-4)
        assert len(training(model)) == count


def test_merging_takes_the_named_adapters_curve_and_unloading_none():
    model = as_if_trained(second_adapter(with_a_curve()))
    expected = logits(model)
    model.set_adapter("default")
    with pytest.raises(ValueError, match="Only one adapter"):
        model.merge_and_unload(adapter_names=["default", "second"])
    merged = copy.deepcopy(model).merge_and_unload(adapter_names=["second"])
    assert_close(logits(merged), expected, rtol=1e-4, atol=1e-4)
    assert_close(logits(as_if_trained(model).unload()), logits(with_a_curve()))


def test_pissa_that_is_saved_as_lora_keeps_its_curve(tmp_path):
    model = peft.get_peft_model(with_a_curve(), lora(init_lora_weights="pissa"))
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(start := str(tmp_path / "start"))
    expected = logits(as_if_trained(model))
    model.save_pretrained(tmp_path / "lora", path_initial_model_for_weight_conversion=start)
    assert_close(
        logits(fa.load_adapter(stock(), tmp_path / "lora")), expected, rtol=1e-4, atol=1e-4
    )


def test_an_adapter_of_a_model_that_is_stock_again_is_a_stock_adapter(tmp_path):
    model = peft.get_peft_model(patched("llama", "mish")[0], lora())
    model.save_pretrained(tmp_path)
    for layer in model.model.model.layers:
        layer.mlp.act_fn = torch.nn.SiLU()
    model.save_pretrained(tmp_path)
    assert "fourier" not in (tmp_path / "adapter_config.json").read_text()


def test_the_saved_config_has_the_form_of_the_second_release(tmp_path):
    adapted().save_pretrained(tmp_path)
    folders = tmp_path, DATA / "models-0.2" / "adapter"
    now, then = (json.loads((each / "adapter_config.json").read_text()) for each in folders)
    assert now["fourier_act"]["activations"] == then["fourier_act"]["activations"]
    assert now["modules_to_save"] == then["modules_to_save"]
