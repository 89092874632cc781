"""`FourierActivation.load` reads what `save_pretrained` writes."""

import json

import peft
import pytest
import safetensors.torch
import torch
from support import zoo
from support.zoo import as_if_trained, build, patched
from torch import nn
from torch.testing import assert_close

import fourier_act as fa

X = torch.linspace(-3, 3, 2 * zoo.WIDE).view(2, -1)
load = fa.FourierActivation.load


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {}),
        ("llama", {"residual": True, "fourier_omega": 0.3}),
        ("gpt2", {"residual": True, "fourier_learn_omega": True}),
        ("vit", {"residual": True}),
    ],
    ids=str,
)
def test_a_folder_its_file_and_its_shards(tmp_path, name, keys):
    model, _ = patched(name, **keys)
    curve = next(iter(zoo.activations(model).values()))
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="4kB")
    for path in ("whole", "whole/model.safetensors", "shards"):
        loaded = load(tmp_path / path, learn_omega=curve.learn_omega)
        assert_close(loaded(X), curve(X), rtol=0, atol=0)


def test_an_adapter(tmp_path):
    model = peft.get_peft_model(patched("llama", residual=True)[0], peft.LoraConfig())
    as_if_trained(model).save_pretrained(tmp_path)
    assert_close(load(tmp_path)(X), model.model.model.layers[0].mlp.act_fn(X), rtol=0, atol=0)


def test_each_place_has_its_own_base_and_axis(tmp_path):
    model, _ = build("llama")
    curve = as_if_trained(fa.FourierActivation(channels=2, axis=0, base=fa.Swish(beta=2.0)))
    places = [layer.mlp for layer in model.model.layers]
    places[0].act_fn, places[1].act_fn = curve, curve.on(nn.PReLU())
    fa.register_with_transformers()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="choose one with name="):
        load(tmp_path)
    assert_close(load(tmp_path, name="0.mlp.act_fn")(X), curve(X), rtol=0, atol=0)
    with pytest.raises(ValueError, match="its base is a PReLU"):
        load(tmp_path, name="1.mlp.act_fn")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_file_by_itself(tmp_path, dtype):
    values = torch.randn(3, 5).to(dtype)
    entries = {"act.coefficients": values, "steps": torch.arange(3)}
    safetensors.torch.save_file(entries, tmp_path / "any")
    assert_close(load(tmp_path / "any").coefficients.double(), values.double(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [7]},
        {"shape": [-1, -5]},
        {"data_offsets": [8, 28]},
        {"dtype": "I32"},
        {"shape": 5},
    ],
    ids=str,
)
def test_a_damaged_file_is_refused(tmp_path, change):
    entry = {"dtype": "F32", "shape": [5], "data_offsets": [0, 20]}
    header = json.dumps({"coefficients": entry | change}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(20)
    for part, words in ((content, "'coefficients' is damaged"), (content[:30], "too long")):
        (tmp_path / "file").write_bytes(part)
        with pytest.raises(ValueError, match=words):
            load(tmp_path / "file")


def test_a_folder_without_a_curve_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a folder with none of model\.safetensors"):
        load(tmp_path)
    index = {"weight_map": {"coefficients": "../other"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="must name files of its folder"):
        load(tmp_path)
    build("llama")[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no Fourier curve"):
        load(tmp_path)
