"""What earlier releases stored opens, and computes what it did then."""

import importlib
import pickle
from unittest import mock

import pytest
import torch
from support import stored_models
from support.backends import kernel_calls
from support.blocks import kept_tensors
from support.paths import DATA
from support.stored_models import TOKENS, X

import fourier_act as fa
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.op import Op

SECOND = DATA / "models-0.2"


def test_every_activation_both_blocks_and_a_traced_model():
    stored = torch.load(DATA / "modules-0.1.pt", weights_only=False)
    assert isinstance(stored["modules"][-1], torch.fx.GraphModule)
    outputs = [module(stored["x"]) for module in stored["modules"]]
    torch.testing.assert_close(outputs, stored["outputs"])
    assert all(repr(module) for module in stored["modules"])


def test_a_traced_model_with_an_activation_of_the_users():
    stored = torch.load(DATA / "traced-0.1.pt", weights_only=False)
    importlib.import_module("support.own_activations")
    first, *_ = models = stored["models"]
    again = [
        pickle.loads(pickle.dumps(first)),
        torch.compile(first, backend="eager", fullgraph=True),
    ]
    with fa.use_backend("reference"):
        outputs = [model(stored["x"]) for model in models + again]
    torch.testing.assert_close(outputs, stored["outputs"] + stored["outputs"][:1] * 2)


def test_one_that_is_not_defined_is_asked_for():
    with (
        mock.patch.dict(FUNCTORS, clear=True),
        pytest.raises(ValueError, match="Import the module"),
    ):
        fa.stored.activate(Op("user_0123456789abcdef"), torch.ones(1))


@pytest.mark.parametrize(
    ("file", "build"),
    [("modules.pt", stored_models.modules), ("patched.pt", stored_models.patched_models)],
)
def test_pickles_and_state_dicts_of_the_second_release(file, build):
    built = build()
    for name, (model, state, expected) in torch.load(SECOND / file, weights_only=False).items():
        built[name].load_state_dict(state)
        for each in (model, pickle.loads(pickle.dumps(model)), built[name]):
            torch.testing.assert_close(each(X), expected, msg=name)
            torch.testing.assert_close(each.state_dict(), state, msg=name)


@pytest.mark.parametrize("name", ["omega", "residual omega"])
def test_a_pickled_curve_of_the_second_release_takes_its_state_dict_in_a_functional_call(name):
    curve, state, expected = torch.load(SECOND / "modules.pt", weights_only=False)[name]
    torch.testing.assert_close(torch.func.functional_call(curve, state, X), expected)


def test_what_the_second_release_fused_opens_fused():
    for name, (model, _, _) in torch.load(SECOND / "patched.pt", weights_only=False).items():
        kept = len(kept_tensors(model, X.clone().requires_grad_()))
        with kernel_calls() as calls:
            model(X.clone().requires_grad_()).sum().backward()
        if name == "rebuilt":
            fa.unpatch(model)
            assert kept < len(kept_tensors(model, X.clone().requires_grad_()))
        else:
            assert any(call.dx is not None for call in calls), name


@pytest.mark.parametrize("name", ["fourier", "residual", "omega"])
def test_curve_files_of_the_second_release(name):
    *_, expected = torch.load(SECOND / "modules.pt", weights_only=False)[name]
    torch.testing.assert_close(fa.FourierActivation.load(SECOND / f"{name}.json")(X), expected)


@pytest.mark.parametrize("name", ["residual", "channels", "raf", "adapter"])
def test_folders_of_the_second_release(name):
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    if name == "adapter":
        model = fa.load_adapter(auto.from_pretrained(SECOND / "base"), SECOND / name)
    else:
        model = fa.from_pretrained(auto, SECOND / name)
    torch.testing.assert_close(model(TOKENS).logits, torch.load(SECOND / "logits.pt")[name])
    assert len(fa.activation_parameters(model)) == {"channels": 2, "raf": 2}.get(name, 1)
