"""A folder of Fourier curves loads, trains and is saved again where this library is missing."""

import json
import os
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import zoo
from support.paths import ROOT
from support.zoo import TOKENS, as_if_trained, build, logits, patched
from torch.testing import assert_close

import fourier_act as fa

pytestmark = pytest.mark.slow
AUTO = transformers.AutoModelForCausalLM
CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # The kernels and plain PyTorch round differently.


def residual(name="llama", **keys):
    return lambda: patched(name, residual=True, **keys)[0]


def given(make):
    return lambda: patched("llama", make())[0]


def on_two_bases():
    model, _ = build("llama")
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    fa.patch(model, "fourier", residual=True)
    return as_if_trained(model)


BASES = ("gelu", "gelu_tanh", "quick_gelu", "swish", "relu", "relu2")
LOADS = {
    "shared": residual(),
    "per block": residual(share=False),
    "per channel": residual(fourier_per_channel=True, fourier_omega=0.3),
    "learned omega": residual(fourier_learn_omega=True, fourier_harmonics=5),
    "two bases": on_two_bases,
    "no base": lambda: patched("llama")[0],
    "frozen": given(fa.FourierActivation.pretrained),
    "another axis": given(lambda: fa.FourierActivation(channels=7, axis=1, base="silu")),
    "beta": given(lambda: fa.FourierActivation(base=fa.Swish(beta=2.0))),
    **{base: residual(fourier_base=base) for base in BASES},
    **{name: residual(name) for name in ("gpt2", "phi3", "mixtral", "bloom")},
}
OTHERS = {
    "raf": lambda: patched("llama", "raf")[0],
    "mish": lambda: patched("llama", "mish")[0],
    "on elu": residual(fourier_base="elu"),
}
EDITS = {
    "name": ({"name": "os.system"}, "pip install fourier-act"),
    "base": ({"base": {"name": "__import__('os')"}}, "pip install fourier-act"),
    "harmonics": ({"arguments": {"harmonics": "2"}}, "a wrong harmonics"),
    "omega": ({"arguments": {"omega": float("nan")}}, "a wrong omega"),
    "place": ({"at": ["elsewhere.act"]}, "has no elsewhere.act"),
    "one place": ({"at": ["model.layers.0.mlp.act_fn", "moved.0.act"]}, "has no moved.*.act"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("folders")


@pytest.fixture(scope="module")
def models(root):
    torch.manual_seed(0)
    models = {name: make() for name, make in LOADS.items()}
    for name, model in models.items():
        model.save_pretrained(root / "loads" / name)
    for name, make in OTHERS.items():
        make().save_pretrained(root / "refused" / name)
    for name, (edit, _) in EDITS.items():
        models["shared"].save_pretrained(folder := root / "refused" / name)
        config = json.loads((folder / "config.json").read_text())
        (recipe,) = config["fourier_act"]["activations"]
        recipe |= {**edit, "arguments": recipe["arguments"] | edit.get("arguments", {})}
        (folder / "config.json").write_text(json.dumps(config))
    models["shared"].save_pretrained(folder := root / "refused" / "lacking")
    state = {k: v for k, v in models["shared"].state_dict().items() if "coefficients" not in k}
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    build("llama")[0].save_pretrained(root / "stock")
    peft.get_peft_model(LOADS["shared"](), peft.LoraConfig()).save_pretrained(root / "adapter")
    torch.save(TOKENS, root / "tokens.pt")
    return models


def run(root, *arguments):
    environment = {**os.environ, "HF_MODULES_CACHE": str(root / "modules")}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


@pytest.fixture(scope="module")
def outcomes(root, models):
    run(root, ROOT / "tests/support/without_library.py", root)
    return torch.load(root / "outcomes.pt", weights_only=False)


def count(model):
    return sum(name.endswith("coefficients") for name, _ in model.named_parameters())


@pytest.mark.parametrize("name", LOADS)
def test_a_folder_loads_trains_and_comes_back(root, models, outcomes, name):
    model, outcome = models[name], outcomes[name]
    assert outcome["class"] is type(model)
    assert outcome["curves"] == count(model)
    assert_close(outcome["logits"], logits(model, TOKENS), **CLOSE)
    assert_close(outcome["again"], outcome["tuned"])

    back = AUTO.from_pretrained(root / "loads" / f"{name}.again")
    assert repr(zoo.activations(back)) == repr(zoo.activations(model))
    assert_close(logits(back, TOKENS), outcome["tuned"], **CLOSE)
    gradients = torch.autograd.grad(
        model(TOKENS, labels=TOKENS).loss, [*fa.activation_parameters(model), model.lm_head.weight]
    )
    tuned = [p - 0.01 * g for p, g in zip(fa.activation_parameters(model), gradients, strict=False)]
    assert_close(fa.activation_parameters(back), tuned)


def test_the_other_routes_give_the_same_model_and_leave_stock_models_alone(models, outcomes):
    model, routes = models["shared"], outcomes["routes"]
    for found in routes["logits"]:
        assert_close(found, logits(model, TOKENS), **CLOSE)
    for found in (*routes["curves"], routes["without a head"]):
        assert_close(found, fa.activation_parameters(model), rtol=0, atol=0)
    assert_close(routes["stock"], logits(*build("llama")))


def test_without_trust_it_is_refused_with_advice(outcomes):
    for refusal in outcomes["routes"]["refusals"]:
        assert "trust_remote_code=True, or pip install fourier-act" in refusal
    assert "fourier_act.load_adapter" in outcomes["routes"]["adapter"]


def test_other_activations_ask_for_the_library_and_a_wrong_folder_is_refused(root, outcomes):
    for name in OTHERS:
        assert "pip install fourier-act" in outcomes[name]
        assert not list((root / "refused" / name).glob("*.py"))
    for name, (_, words) in EDITS.items():
        assert words in outcomes[name]
    assert "the checkpoint lacks" in outcomes["lacking"]


def test_with_the_library_installed_trust_leads_to_the_kernels(root, models):
    script = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
assert type(model.model.layers[0].mlp.act_fn) is sys.modules["fourier_act"].FourierActivation
assert type(model.config) is transformers.LlamaConfig
"""
    run(root, "-c", script, root / "loads" / "shared")
