"""A tensor that loses its storage, or leaves its device, raises an error and reaches no kernel."""

from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import fourier_act as fa
from fourier_act.contract.checks import check_memory

WIDTH = 8


def view_of_a_flat_buffer(*shape, device):
    """As FSDP has its parameters. Without its storage, it still has an address above 0."""
    return torch.rand(2, *shape, device=device)[1].requires_grad_()


def gate(backend, strided=False):
    """A call, and its operands by name."""
    x, up, grad = (view_of_a_flat_buffer(WIDTH, WIDTH, device=backend.device) for _ in range(3))
    act = fa.FourierActivation(device=backend.device)
    act.coefficients = torch.nn.Parameter(view_of_a_flat_buffer(5, device=backend.device))
    operands = {"x": x, "up": up, "table": act.coefficients, "grad": grad}
    return lambda: fa.functional.gated(x, up.t() if strided else up, act), operands


def error_of(call):
    """Only its text, since pytest would read the freed tensors to show a traceback."""
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@pytest.mark.parametrize("is_known", [False, True], ids=["first call", "known call"])
@pytest.mark.parametrize("name", ["x", "up", "table"])
def test_freed_before_forward(backend, name, is_known):
    call, operands = gate(backend)
    if is_known:
        call()
    operands[name].untyped_storage().resize_(0)
    assert "storage freed" in error_of(call)


@pytest.mark.parametrize("strided", [False, True], ids=["as it lies", "copied first"])
@pytest.mark.parametrize("name", ["x", "up", "table", "grad"])
def test_freed_before_backward(backend, name, strided):
    call, operands = gate(backend, strided)
    call()
    output = call()
    operands[name].untyped_storage().resize_(0)
    assert "storage freed" in error_of(lambda: output.backward(operands["grad"].detach()))


def test_a_table_that_is_emptied_before_backward(backend):
    """As ZeRO-3 leaves a parameter."""
    call, operands = gate(backend)
    output = call()
    operands["table"].data = output.new_empty(0)
    assert "storage freed" in error_of(output.sum().backward)


def test_a_table_that_comes_back_elsewhere_in_time_is_read_there(backend):
    call, operands = gate(backend)
    table = operands["table"]
    expected = torch.autograd.grad(call().sum(), operands["x"])
    output, storage = call(), table.untyped_storage()
    kept = storage.clone()
    storage.resize_(0).resize_(len(kept)).copy_(kept)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), operands["x"]), expected)


MOVED = {
    "table": lambda tensor: tensor.shape == (5,),
    "seed": lambda tensor: tensor.dtype == torch.int64,
    "all": lambda tensor: True,
}


@pytest.mark.parametrize("moved", MOVED)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_whose_hook_does_not_bring_a_tensor_back(backend, recompute, moved):
    block = fa.FeedForward(WIDTH, 16, "fourier", dropout=0.5, recompute=recompute)
    assert_refused(block.to(backend.device), backend.device, MOVED[moved])


@pytest.mark.parametrize("moved", ["table", "all"])
def test_an_activation_whose_hook_does_not_bring_a_tensor_back(backend, moved):
    assert_refused(fa.FourierActivation(device=backend.device), backend.device, MOVED[moved])


def test_a_table_with_a_sound_address_on_another_device():
    """The meta device, which stands for another one above, has no addresses."""
    table = mock.Mock(device=torch.device("cuda", 0), data_ptr=lambda: 2**46, get_device=lambda: 0)
    with pytest.raises(RuntimeError, match="must stay on cpu, and is on cuda:0"):
        check_memory(torch.ones(1), table)


def assert_refused(module, device, is_moved):
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    x = torch.randn(4, WIDTH, device=device, requires_grad=True)
    for _ in range(2):  # The second call is planned.
        with saved_tensors_hooks(lambda t: t.to(elsewhere) if is_moved(t) else t, lambda t: t):
            output = module(x)
        with pytest.raises(RuntimeError, match=f"must stay on {x.device}, and is on {elsewhere}"):
            output.backward(torch.ones_like(output))
