"""What release 0.1 pickled opens, and computes what it did then."""

import importlib
import pickle
from unittest import mock

import pytest
import torch
from support.paths import DATA

import fourier_act as fa
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.op import Op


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
