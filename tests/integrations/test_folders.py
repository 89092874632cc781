"""A model's folder says what the model holds, and loads as that by each of transformers' routes."""

import copy
import inspect
import json
import subprocess
import sys
from operator import attrgetter

import peft
import pytest
import torch
import transformers
from support.zoo import as_if_trained, build, logits, patched
from torch import nn
from torch.testing import assert_close

import fourier_act as fa
from fourier_act.integrations.inspection.sites import Placement
from fourier_act.integrations.saving import pretrained, wrapping
from fourier_act.integrations.saving.wrappers import WRAPPERS

AUTO = transformers.AutoModelForCausalLM


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("name", "make"),
    [("llama", nn.SiLU), ("llama", fa.SiLU), ("gpt2", lambda: nn.GELU("tanh"))],
)
def test_a_model_that_is_stock_again_saves_a_stock_folder(tmp_path, name, make, loaded):
    (model, x), (stock, _) = patched(name, residual=True), build(name)
    model.save_pretrained(tmp_path / "curve")
    if loaded:
        model = AUTO.from_pretrained(tmp_path / "curve")
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, fa.FourierActivation):
            model.set_submodule(path, make())
    folders = tmp_path / "again", tmp_path / "stock"
    model.save_pretrained(folders[0])
    stock.save_pretrained(folders[1])
    files, configs = (
        [{each.name for each in folder.iterdir()} for folder in folders],
        [json.loads((folder / "config.json").read_text()) for folder in folders],
    )
    assert files[0] == files[1]
    assert configs[0] == configs[1]
    assert_close(logits(AUTO.from_pretrained(folders[0]), x), logits(stock, x))


def test_the_folders_curve_is_loaded_whatever_config_is_given(tmp_path):
    model, x = patched("llama", residual=True)
    model.save_pretrained(folder := tmp_path / "curve")
    build("llama")[0].save_pretrained(tmp_path / "stock")
    changed = copy.deepcopy(model.config)
    changed.use_cache = False
    saved = transformers.AutoConfig.from_pretrained(folder)
    for config in (model.config, saved, str(tmp_path / "stock"), changed):
        for kind in (type(model), AUTO):
            loaded = kind.from_pretrained(folder, config=config)
            assert_close(logits(loaded, x), logits(model, x))
    assert not loaded.config.use_cache
    assert "fourier_act" not in changed.to_dict()


def test_a_folder_with_both_a_model_and_an_adapter_is_refused(tmp_path):
    model, _ = patched("llama", residual=True)
    model.save_pretrained(tmp_path)
    peft.get_peft_model(AUTO.from_pretrained(tmp_path), peft.LoraConfig()).save_pretrained(tmp_path)
    for load in (AUTO.from_pretrained, type(model).from_pretrained, fa.FourierActivation.load):
        with pytest.raises(ValueError, match=r"holds both a model .*and an adapter"):
            load(str(tmp_path))


def test_a_model_may_lack_layers_of_the_saved_one_but_no_kind_of_place(tmp_path):
    patched("llama")[0].save_pretrained(tmp_path)
    assert len(fa.activation_parameters(AUTO.from_pretrained(tmp_path, num_hidden_layers=1))) == 1
    config = json.loads((tmp_path / "config.json").read_text())
    config["fourier_act"]["activations"][0]["at"].append(
        "tower.0.act"
    )  # as a release may rename it
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"has no tower\.\*\.act"):
        AUTO.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_from_config_builds_the_curve_at_its_start(tmp_path, name):
    model, x = patched(name, residual=True)
    model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    for _ in range(2):  # The config is left as it was.
        built = AUTO.from_config(config).eval()
        assert_close(fa.activation_parameters(built), [torch.zeros(5)])
    built.load_state_dict(model.state_dict())
    assert_close(logits(built, x), logits(model, x))


def test_a_config_that_different_models_share_is_not_saved_by_itself(tmp_path):
    student, _ = build("llama")
    teacher = type(student)(student.config)
    fa.patch(student, "fourier")
    with pytest.raises(RuntimeError, match="Call save_pretrained on the model"):
        teacher.config.save_pretrained(tmp_path)
    teacher.save_pretrained(tmp_path)
    assert "fourier" not in (tmp_path / "config.json").read_text()
    teacher.cycle = [teacher]
    del teacher
    for model in (student, copy.deepcopy(student)):
        model.config.save_pretrained(tmp_path)
        assert "fourier_act" in json.loads((tmp_path / "config.json").read_text())


@pytest.fixture
def on_two_devices(monkeypatch):
    """Each block counts as on a CPU of its own."""
    blocks = {}

    def placement(modules):
        return Placement(
            torch.device("cpu", blocks.setdefault(modules[-1], len(blocks))), torch.float
        )

    def load(folder):
        with monkeypatch.context() as patching:
            patching.setattr(pretrained, "placement", placement)
            return AUTO.from_pretrained(folder)

    return load


@pytest.mark.parametrize("residual", [False, True])
def test_a_curve_on_several_devices_runs_and_does_not_train(tmp_path, on_two_devices, residual):
    model, x = patched("llama", residual=residual)
    model.save_pretrained(tmp_path)
    spread = on_two_devices(tmp_path)
    assert len(fa.activation_parameters(spread)) == 2
    assert_close(logits(spread, x), logits(model, x))

    adapted = peft.get_peft_model(copy.deepcopy(spread), peft.LoraConfig())
    logits(adapted, x).sum().backward()  # The curve is frozen here.
    for each in (spread, copy.deepcopy(spread), fa.add_to_adapter(adapted)):
        with pytest.raises(RuntimeError, match="share=False"):
            logits(each, x).sum().backward()

    spread.save_pretrained(tmp_path / "again")
    assert len(fa.activation_parameters(AUTO.from_pretrained(tmp_path / "again"))) == 1
    fa.patch(spread, "fourier", share=False)
    logits(spread, x).sum().backward()
    as_if_trained(spread).save_pretrained(tmp_path / "apart")
    apart = on_two_devices(tmp_path / "apart")
    assert_close(logits(apart, x), logits(spread, x))
    logits(apart, x).sum().backward()


def method_of(wrapper):
    module, _, path = wrapper.method.partition(":")
    return attrgetter(path)(pytest.importorskip(module))


def test_each_method_of_the_table_is_wrapped_once_and_keeps_its_signature():
    list(map(method_of, WRAPPERS))
    for _ in range(2):
        fa.register_with_transformers()
    for wrapper in WRAPPERS:
        method = getattr(found := method_of(wrapper), "__func__", found)
        assert method.__code__.co_filename == wrapping.__file__
        assert method.__wrapped__.__code__.co_filename != wrapping.__file__
        assert inspect.signature(method) == inspect.signature(method.__wrapped__)


@pytest.mark.parametrize(
    "wrapper", [each for each in WRAPPERS if each.needed_for], ids=lambda each: each.method
)
def test_nothing_is_saved_without_a_method_that_it_needs(tmp_path, monkeypatch, wrapper):
    def save(model):
        model.save_pretrained(tmp_path / "model")
        model = peft.get_peft_model(model, peft.LoraConfig())
        model.save_pretrained(tmp_path / "start")
        start = str(tmp_path / "start")
        model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=start)

    model, _ = patched("llama")
    monkeypatch.setattr(wrapping, "_waiting", [wrapper._replace(method=wrapper.method + "_gone")])
    with pytest.raises(RuntimeError, match=r"_gone, which .* does not have"):
        save(model)
    assert not (tmp_path / "end").exists()
    save(build("llama")[0])  # Other models are not affected.


@pytest.mark.slow
def test_a_plain_patch_changes_no_library_and_a_named_one_adds_no_global_hook():
    script = """
import peft, torch, transformers, fourier_act as fa
from torch import nn

def methods():
    kinds = transformers.PreTrainedModel, transformers.PretrainedConfig, peft.PeftModel
    return [dict(vars(kind)) for kind in kinds]

before, model = methods(), nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))
assert fa.patch(model).replaced
assert methods() == before
fa.patch(model, "fourier")
assert all(now != then for now, then in zip(methods(), before))
assert not any(v for k, v in vars(nn.modules.module).items() if k.startswith("_global"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
