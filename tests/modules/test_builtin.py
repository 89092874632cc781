"""PyTorch's operators stand in for some kernels, and keep the same promises."""

import pytest
import torch
from support import inputs
from support.backends import kernel_calls
from support.cases import CASES, DTYPES
from support.exact import assert_within, check, expect

import fourier_act as fa
from fourier_act.modules.builtin import BUILTIN

KINKS = [-3.0, -0.05, -0.0, 0.0, 1.0, 3.0, 6.0]
FAR = [-1e37, -1e20, -200.0, -8.0, -1e-7, 1e-7, 200.0, 1e20, 1e37]
SERVED = [case for case in CASES if case.name in BUILTIN]


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.full_like(y, 1.5))


@pytest.mark.parametrize("case", SERVED, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_small_input_keeps_the_bounds(case, dtype):
    module = case.build(dtype=dtype)
    for x in inputs.wide_range(dtype).split(BUILTIN[case.name].small):
        check(case, module, x, inputs.upstream(x.shape, dtype))
        assert_within({"value": module(x)}, {"value": expect(case, module, x, x)["value"]}, x)


@pytest.mark.parametrize("name", BUILTIN)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_default_gives_the_kernels_results(name, dtype):
    x = torch.cat([4 * torch.randn(200), torch.tensor(KINKS + FAR)]).to(dtype)
    x = x[x.isfinite()]
    for function in (fa.get_activation(name), getattr(fa.functional, name)):
        with fa.use_backend("cpu"):
            expected = value_and_gradient(function, x)
        torch.testing.assert_close(value_and_gradient(function, x), expected)
        # The tails keep their digits.
        tolerance = max(1e-3, 2 * torch.finfo(dtype).eps)
        torch.testing.assert_close(function(x), expected[0], rtol=tolerance, atol=1e-30)
        assert function(torch.tensor(torch.nan, dtype=dtype)).isnan()
        with pytest.raises(TypeError, match="x must be"):
            function(torch.arange(3))


@pytest.mark.parametrize("name", BUILTIN)
def test_a_16_bit_output_may_be_changed_in_place(name):
    x = torch.randn(8).bfloat16().requires_grad_()
    module = fa.get_activation(name)
    expected = torch.autograd.grad(module(x).sum(), x)
    assert torch.equal(*torch.autograd.grad(module(x.clone()).add_(1).sum(), x), *expected)


@pytest.mark.parametrize(
    ("kind", "constant"), [(fa.LeakyReLU, 0.3), (fa.BReLU, 2.5), (fa.DisReLU, 0.7)]
)
def test_constants_reach_the_operator(kind, constant):
    x = 3 * torch.randn(100)
    with fa.use_backend("cpu"):
        expected = kind(constant)(x)
    assert torch.equal(kind(constant)(x), expected)
    assert torch.equal(getattr(fa.functional, kind.definition.name)(x, constant), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "size", "training", "on_kernels"),
    [
        ("relu", torch.float32, 2**18, True, False),
        ("relu", torch.bfloat16, 2**17, True, False),
        ("relu", torch.bfloat16, 2**18, True, True),
        ("silu", torch.float32, 2048, True, False),
        ("silu", torch.float32, 2049, False, True),
        ("tanh", torch.float32, 4, False, False),
        ("tanh", torch.float32, 4, True, True),
    ],
)
def test_which_one_runs(name, dtype, size, training, on_kernels):
    x = torch.randn(size, dtype=dtype, requires_grad=training)
    with kernel_calls() as calls:
        fa.get_activation(name)(x), getattr(fa.functional, name)(x)
    assert len(calls) == 2 * on_kernels


def test_a_gate_and_a_named_backend_run_the_kernels():
    x = torch.randn(4)
    with kernel_calls() as calls:
        fa.functional.gated(x, x, fa.ReLU())
        with fa.use_backend("cpu"):
            fa.ReLU()(x), fa.functional.relu(x)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("shape", "channels", "axis"),
    [((3, 4), None, -1), ((3, 4), 4, -1), ((4, 4), 4, 0), ((2, 4, 4), 4, 1), ((2, 4, 4), 4, -1)],
)
def test_a_small_prelu_has_its_channels_where_the_kernel_does(shape, channels, axis):
    module, x = fa.PReLU(channels, axis=axis), torch.randn(shape)
    torch.nn.init.normal_(module.weight)
    with fa.use_backend("cpu"):
        expected = module(x)
    with torch.no_grad():
        torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize("name", BUILTIN)
def test_a_saved_tensor_hook_may_return_another_dtype(name):
    module, x = fa.get_activation(name), torch.randn(50).bfloat16().float()
    expected = value_and_gradient(module, x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda kept: kept):
        torch.testing.assert_close(value_and_gradient(module, x), expected)


def test_a_limit_need_not_fit_the_inputs_dtype():
    x = torch.tensor([-2.0, 3.0]).half()
    assert fa.BReLU(1e5)(x).tolist() == fa.functional.brelu(x, 1e5).tolist() == [0, 3]
    assert fa.DisReLU(1e5)(x).tolist() == [-2, 3]
