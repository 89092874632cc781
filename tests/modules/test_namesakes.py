"""A class with torch.nn's name takes its arguments, and means the same by them."""

import inspect
import pickle

import pytest
import torch
from torch import nn

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE

NAMES = [each.class_name for each in CATALOGUE.values() if hasattr(nn, each.class_name)]
VALUES = {
    "alpha": 0.7,
    "approximate": "tanh",
    "beta": -2.5,
    "threshold": 1.5,
    "negative_slope": 0.2,
    "num_parameters": 4,
    "init": 0.1,
    "inplace": False,
    "device": "cpu",
    "dtype": torch.float64,
}


def assert_alike(ours, theirs):
    x = torch.randn(3, 4, 5, 4, dtype=torch.float64, requires_grad=True)
    for module in (ours, theirs):
        for parameter in module.parameters():
            parameter.data *= torch.arange(1, len(parameter) + 1)
    found, expected = (
        [y := each(x), *torch.autograd.grad(y.square().sum(), [x, *each.parameters()])]
        for each in (pickle.loads(pickle.dumps(ours)), theirs)
    )
    torch.testing.assert_close(found, expected)


def arguments_of(name):
    return {
        key: VALUES[key] for key in inspect.signature(getattr(nn, name)).parameters if key in VALUES
    }


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_by_keyword_and_by_position(backend, name):
    ours, theirs, arguments = getattr(fa, name), getattr(nn, name), arguments_of(name)
    assert_alike(ours(**arguments), theirs(**arguments))
    if name == "PReLU":  # by position, the count is `channels`, which are on the last axis
        arguments["num_parameters"] = 1
    assert_alike(ours(*arguments.values()), theirs(*arguments.values()))


def test_softplus_on_each_backend(backend):
    x = torch.tensor([-1e37, -3.0, 0.0, 0.7, 0.8, 50.0, 1e37], device=backend.device)
    for arguments in [(2.0, 1.5), (0.5, torch.inf), (1, 20)]:
        leaves = [x.clone().requires_grad_(), x.double().requires_grad_()]
        found = fa.Softplus(*arguments)(leaves[0])
        expected = nn.Softplus(arguments[0], min(arguments[1], 100))(leaves[1])
        (found.sum() + expected.sum()).backward()
        torch.testing.assert_close(found, expected.float())
        torch.testing.assert_close(leaves[0].grad, leaves[1].grad.float())


def test_the_arguments_reach_a_block():
    for ours, theirs in [(fa.GELU("tanh"), nn.GELU("tanh")), (fa.Softplus(3), nn.Softplus(3))]:
        block, x = fa.FeedForward(4, 8, ours, dtype=torch.float64), torch.randn(5, 4).double()
        torch.testing.assert_close(block(x), block.fc2(theirs(block.fc1(x))))


def test_identity_ignores_its_arguments():
    x = torch.randn(3)
    assert fa.Identity(54, unused="argument")(x) is x


def test_torchs_name_for_the_slope_is_the_slope():
    module = fa.LeakyReLU(0.3)
    module.negative_slope += 0.2
    assert module(torch.tensor(-2.0)) == -1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fa.GELU("exact"), ValueError, "approximate must be one of none, tanh"),
        (lambda: fa.Softplus(0), ValueError, "beta must not be 0"),
        (lambda: fa.Softplus(threshold="20"), TypeError, "threshold must be a number"),
        (lambda: fa.LeakyReLU(0.1, negative_slope=0.2), TypeError, "only one of them"),
        (lambda: fa.PReLU(3, num_parameters=3), TypeError, "only one of them"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
