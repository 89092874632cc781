"""fa.functional.gated."""

import pytest
import torch
from support.backends import kernel_calls
from support.blocks import kept_tensors
from torch import nn
from torch.nn import functional as F

import fourier_act as fa
from fourier_act.functional import gated
from fourier_act.modules import gate as gate_module
from fourier_act.modules import tables


def pair(device=None, dtype=torch.float64):
    return [torch.randn(3, 5, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(2)]


def with_gradients(output, inputs):
    upstream = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)
    return output, torch.autograd.grad(output, inputs, upstream.to(output.dtype))


def assert_same(found, expected, inputs):
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))


@pytest.fixture
def _first_use():
    gate_module._look_up.cache_clear()
    tables._kept_table.cache_clear()


@pytest.mark.parametrize(
    ("arguments", "oracle"), [((), F.silu), (("GELU",), F.gelu), (("relu",), F.relu)]
)
def test_against_torch(backend, arguments, oracle):
    gate, up = pair(backend.device)
    assert_same(gated(gate, up, *arguments), oracle(gate) * up, (gate, up))


def test_a_name_is_the_activation_as_it_starts():
    gate, up = pair()
    for name in sorted(set(fa.ELEMENTWISE_ACTIVATIONS) - {"maxout"}):
        module = fa.get_activation(name, dtype=torch.float64).eval()
        assert_same(gated(gate, up, name), module(gate) * up, (gate, up))


@pytest.mark.parametrize("name", ["fourier", "raf", "mpelu", "abs_relu", "maxout"])
def test_a_module_learns(backend, name):
    module = fa.get_activation(name, 16, device=backend.device, dtype=torch.float64)
    gate, up = pair(backend.device)
    assert_same(gated(gate, up, module), module(gate) * up, (gate, up, *module.parameters()))


def test_halves_of_a_packed_projection_are_all_that_is_kept(backend):
    packed = torch.randn(3, 5, 64, device=backend.device, requires_grad=True)
    gate, up = packed.chunk(2, -1)
    (kept,) = kept_tensors(gated, gate, up)
    assert kept.untyped_storage().data_ptr() == packed.data_ptr()
    assert_same(gated(gate, up), F.silu(gate) * up, packed)


def test_gate_and_up_may_be_one_tensor(backend):
    x, _ = pair(backend.device)
    assert_same(gated(x, x), F.silu(x) * x, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_rounded_once(backend, dtype):
    gate, up = pair(backend.device, dtype)
    output = gated(gate, up)
    assert output.dtype == dtype
    exact = F.silu(gate.double()) * up.double()
    torch.testing.assert_close(output.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-6)


def test_foreign_and_hooked_modules_are_called():
    gate, up = pair()
    assert_same(gated(gate, up, nn.Softmax(-1)), gate.softmax(-1) * up, (gate, up))
    hooked = fa.SiLU()
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_same(gated(gate, up, hooked), 2 * F.silu(gate) * up, (gate, up))


def test_gradcheck():
    inputs = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda gate, up: gated(gate, up, "fourier"), inputs)


@pytest.mark.usefixtures("_first_use")
@pytest.mark.parametrize("activation", ["silu", "leaky_relu", "raf", fa.PReLU()], ids=str)
def test_compiles_whole(activation):
    torch.compiler.reset()
    function = torch.compile(gated, fullgraph=True, dynamic=True, backend="aot_eager")
    gate, up = pair(dtype=torch.float32)
    assert_same(function(gate, up, activation), gated(gate, up, activation), (gate, up))
    kept = kept_tensors(function, gate, up, activation)
    assert sum(tensor.numel() == gate.numel() for tensor in kept) == 2


class Gate(nn.Module):
    def forward(self, gate, up):
        return gated(gate, up, "fourier")


def in_inference_mode(gate, up):
    with torch.inference_mode():
        return Gate()(gate, up)


def with_meta_as_default(gate, up):
    with torch.device("meta"):
        return Gate()(gate, up)


def exported(gate, up):
    return torch.export.export(Gate(), (gate, up)).module()(gate, up)


def traced(gate, up):
    return torch.fx.symbolic_trace(Gate())(gate, up)


@pytest.mark.usefixtures("_first_use")
@pytest.mark.parametrize(
    "first",
    [in_inference_mode, with_meta_as_default, exported, traced, torch.func.vmap(Gate().forward)],
)
def test_a_name_may_be_first_used_in_any_mode(first):
    gate, up = pair()
    expected = fa.FourierActivation(dtype=torch.float64)(gate) * up
    torch.testing.assert_close(first(gate, up), expected)
    assert_same(Gate()(gate, up), expected, (gate, up))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gate": torch.ones(3, dtype=torch.int32)}, TypeError, "gate must be float16"),
        ({"gate": [1.0]}, TypeError, "gate must be a tensor"),
        ({"up": 2.0}, TypeError, "up must be a tensor"),
        ({"up": torch.ones(4)}, ValueError, r"up must have shape \(3,\)"),
        ({"up": torch.ones(3).double()}, ValueError, "up must have .*float32"),
        ({"up": torch.ones(3, device="meta")}, ValueError, "up must have .*device cpu"),
        ({"activation": "gleu"}, ValueError, "gelu"),
        ({"activation": "swiglu"}, ValueError, "swiglu"),
        ({"activation": "maxout"}, ValueError, "pass a Maxout module"),
        ({"activation": nn.SiLU}, TypeError, "activation must be a name or a module instance"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        gated(**{"gate": torch.ones(3), "up": torch.ones(3), **arguments})


@pytest.mark.parametrize("activation", ["silu", "fourier", "mpelu", "abs_relu", "eelu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2,), (3, 10), (2, 37, 48), (0, 6)], ids=str)
def test_a_packed_gate_is_its_two_halves(backend, activation, dtype, shape):
    module = fa.get_activation(activation, shape[-1] // 2, device=backend.device)
    x = torch.randn(shape[::-1], device=backend.device).to(dtype).permute(*range(len(shape))[::-1])
    leaves, found = [x.contiguous().requires_grad_(), *module.parameters()], []
    for operands in ([leaves[0], None], leaves[0].chunk(2, -1)):
        torch.manual_seed(1)
        y = fa.functional.gated(*operands, module)
        found.append([y, *torch.autograd.grad(y, leaves, y.detach())])
    torch.testing.assert_close(*found)
    torch.testing.assert_close(fa.functional.gated(x), fa.functional.gated(*x.chunk(2, -1)))


def test_a_packed_gates_gradient_is_written_where_it_belongs():
    x = torch.randn(5, 12, requires_grad=True)
    with kernel_calls() as calls:
        (dx,) = torch.autograd.grad(fa.functional.gated(x).sum(), x)
    assert [calls[1].dx.data_ptr(), calls[1].dup.data_ptr()] == [
        dx[0, i].data_ptr() for i in (0, 6)
    ]


def test_a_packed_gate_at_higher_orders_and_traced():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(fa.functional.gated, x)
    torch.compiler.reset()
    compiled = torch.compile(fa.functional.gated, backend="aot_eager", fullgraph=True)
    assert torch.autograd.gradcheck(compiled, x)
    traced = torch.fx.symbolic_trace(lambda x: fa.functional.gated(x))
    torch.testing.assert_close(traced(x), torch.vmap(fa.functional.gated)(x))
    with pytest.raises(ValueError, match="side by side"):
        fa.functional.gated(torch.ones(2, 3))
