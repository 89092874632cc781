"""Any shape, strides, alignment and storage offset, for x and for the upstream gradient."""

import math
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import inputs
from support.backends import each_fused_backend, kernel_calls
from support.cases import CASES, DTYPES, KINDS, pick
from support.exact import assert_within, check, expect, run

import fourier_act as fa

LAYOUT_KINDS = KINDS + pick("fourier:K=3", "fourier:K=2,learned_omega")


@st.composite
def placements(draw, shape):
    """Strides and an offset: the axes in any order, each dense, padded, stepped or broadcast."""
    dense = draw(st.booleans())
    strides, step = [0] * len(shape), 1
    for axis in reversed(draw(st.permutations(range(len(shape))))):
        kinds = ["dense", "dense", "padded", "stepped", "broadcast"]
        kind = "dense" if dense else draw(st.sampled_from(kinds))
        if kind != "broadcast":
            strides[axis] = step * (2 if kind == "stepped" else 1)
            step = strides[axis] * max(shape[axis], 1) + 3 * (kind == "padded")
    return tuple(strides), draw(st.integers(0, 5))


def placed(values, strides, offset):
    """A view into storage that is otherwise NaN, so that a stray read shows."""
    extent = sum(size * stride for size, stride in zip(values.shape, strides, strict=True))
    view = values.new_full((offset + extent + 64,), math.nan).as_strided(
        values.shape, strides, offset
    )
    first = tuple(slice(None if stride else 1) for stride in strides)
    view[first] = values[first]
    return view


@pytest.mark.slow
def test_any_strides(kernels):
    sizes = st.sampled_from([1, 2, 3, 5, 16, 19, 40])
    shapes = st.lists(sizes, min_size=1, max_size=4).filter(lambda s: math.prod(s) <= 2000)

    # On a GPU, Triton compiles new kernels for most examples.
    @settings(max_examples=40 if kernels.name == "triton" else 150)
    @given(st.sampled_from(LAYOUT_KINDS), st.sampled_from(DTYPES), shapes, st.data())
    def holds(case, dtype, shape, data):
        x, grad = (
            placed(make(shape, dtype, kernels.device), *data.draw(placements(shape)))
            for make in (inputs.normal, inputs.upstream)
        )
        axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
        module = case.build(x.device, dtype, None if axis is None else shape[axis], axis)
        found = check(case, module, x, grad)
        assert all(result.isfinite().all() for result in found.values())

    holds()


@pytest.mark.parametrize("case", KINDS, ids=str)
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_the_gradients_of_sums_and_transposes(backend, case, axis):
    x = inputs.normal((2, 20, 20), device=backend.device)
    module = case.build(x.device, channels=axis and 20, axis=axis)
    grad = inputs.upstream(x.shape, device=x.device)
    for view in (grad[:1, :1, :1], grad[:1, :1], grad[:, :, :1], grad.mT):
        check(case, module, x, view.expand_as(x))


def test_overlapping_rows(backend):
    (case,) = pick("mpelu")
    x, grad = (make((90,), device=backend.device) for make in (inputs.normal, inputs.upstream))
    for channels in (None, 40):
        module = case.build(x.device, channels=channels)
        check(case, module, x.unfold(0, 40, 7), grad.unfold(0, 40, 7))


# The case, the shape at size n, and the channel axis.
BOUNDARIES = {
    "flat": ("fourier", lambda n: (n,), None),
    "flat with noise": ("eelu:training", lambda n: (n,), None),
    "channels": ("mpelu", lambda n: (2, n), 1),
    "rows of channels": ("mpelu", lambda n: (n, 3), 1),
    "within a channel": ("mpelu", lambda n: (2, n), 0),
    "centered rows": ("abs_relu", lambda n: (2, n), None),
    "scaled rows": ("raf:scaled", lambda n: (2, n), None),
}


@cache
def boundary_problem(kind, size, dtype, device):
    id_, shape_at, axis = BOUNDARIES[kind]
    (case,), shape = pick(id_), shape_at(size)
    x, grad = inputs.normal(shape, dtype, device), inputs.upstream(shape, dtype, device)
    module = case.build(device, dtype, None if axis is None else shape[axis], axis)
    return module, x, grad, expect(case, module, x, grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", BOUNDARIES)
def test_sizes_around_every_vector_tile_and_chunk(kernels, kind, dtype):
    sizes = [2**power + beside for power in range(2, 15) for beside in (-1, 0, 1)]
    for size in (31, 129, 1025, 4097) if kernels.interpreted else sizes:
        module, x, grad, bounds = boundary_problem(kind, size, dtype, kernels.device)
        assert_within(run(module, x, grad), bounds, x)


@pytest.mark.parametrize("case", [case for case in KINDS if not case.has_rows], ids=str)
def test_a_0d_tensor(backend, case):
    x = torch.tensor(-0.7, device=backend.device)
    check(case, case.build(x.device), x, torch.full_like(x, 1.5))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_empty_tensor(backend, case):
    for shape, axis in [((0,), None), ((2, 0), None), ((0, 3), 1), ((3, 0), 0)]:
        x = torch.empty(shape, device=backend.device)
        module = case.build(x.device, channels=None if axis is None else 3, axis=axis)
        found = run(module, x, torch.empty_like(x))
        assert found["value"].shape == found["x"].shape == shape
        assert not any(found[name].any() for name in case.learnable)


DENSE = {
    "contiguous": (0, 1, 2, 3),
    "channels_last": (0, 2, 3, 1),
    "sequence first": (1, 0, 2, 3),
    "reversed": (3, 2, 1, 0),
}


def in_memory_order(tensor, order):
    return torch.empty_permuted(tensor.shape, order, device=tensor.device).copy_(tensor)


@pytest.mark.parametrize("order", DENSE.values(), ids=DENSE)
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_a_dense_layout_is_kept(backend, case, order):
    x = in_memory_order(inputs.normal((2, 3, 4, 5), device=backend.device), order)
    grad = in_memory_order(inputs.upstream(x.shape, device=x.device), order)
    found = check(case, case.build(x.device, channels=3, axis=1), x, grad)
    assert found["value"].stride() == x.stride()
    if not case.has_rows or order[-1] == 3:
        assert found["x"].stride() == x.stride()


@pytest.mark.parametrize("order", DENSE.values(), ids=DENSE)
@pytest.mark.parametrize("channels", [None, 3])
@pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)
def test_a_dense_layout_is_not_copied(backend, channels, order):
    x, grad = (in_memory_order(torch.randn(2, 3, 4, 5).to(backend.device), order) for _ in "xg")
    with kernel_calls() as calls:
        found = run(fa.FourierActivation(channels=channels, axis=1, device=x.device), x, grad)
    forward, backward = calls
    assert forward.x.data_ptr() == backward.x.data_ptr() == x.data_ptr()
    assert forward.output_or_grad.data_ptr() == found["value"].data_ptr()
    assert backward.output_or_grad.data_ptr() == grad.data_ptr()
    assert backward.dx.data_ptr() == found["x"].data_ptr()


LAZY = {
    "negated": lambda t: torch._neg_view(-t),
    "imaginary part of a conjugate": lambda t: torch.complex(t, -t).conj().imag,
    "zero": lambda t: torch._efficientzerotensor(t.shape, device=t.device),
}


@pytest.mark.parametrize("operand", ["x", "coefficients", "grad"])
@pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)
def test_a_tensor_whose_values_are_not_in_its_memory(backend, lazy, operand):
    def results(x, coefficients, grad):
        leaves = [x.detach().requires_grad_(), coefficients.detach().requires_grad_()]
        value = fa.functional.fourier(*leaves)
        return [value, *torch.autograd.grad(value, leaves, grad)]

    shapes = {"x": (3, 20), "coefficients": (5,), "grad": (3, 20)}
    operands = {name: torch.randn(shape, device=backend.device) for name, shape in shapes.items()}
    view = lazy(operands[operand])
    resolved = torch.tensor(view.tolist() if view.is_neg() else 0.0, device=view.device)
    found = results(**{**operands, operand: view})
    expected = results(**{**operands, operand: resolved.expand_as(view)})
    torch.testing.assert_close(found, expected)


def test_parameters_of_any_strides(backend):
    x, table = torch.randn(4, 3, device=backend.device), torch.randn(10, 3, device=backend.device)
    for view in (table[::2].T, table[::2, 1], table[:5, :1].T.expand(3, 5)):
        results = []
        for coefficients in (view.detach(), view.contiguous()):
            value = fa.functional.fourier(x, coefficients.requires_grad_())
            results.append([value, *torch.autograd.grad(value, coefficients, x)])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_saved_tensor_hook_may_return_another_layout(backend):
    x = torch.randn(6, 10, device=backend.device, requires_grad=True)
    module, grad = fa.FourierActivation(device=x.device), torch.randn_like(x)
    leaves = x, module.coefficients
    expected = torch.autograd.grad(module(x), leaves, grad)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda kept: torch.stack([kept, -kept], -1)[..., 0], lambda kept: kept
    ):
        output = module(x)
    torch.testing.assert_close(torch.autograd.grad(output, leaves, grad), expected)
