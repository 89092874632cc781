"""When Inductor gets the formula, and that the formula then keeps the kernels' promises."""

import numpy as np
import pytest
import torch
from promises.test_accuracy import check_problem
from promises.test_extremes import FAR_CASES, assert_right_far_out, far_problem
from promises.test_tails import LOWER_TAILS, TANH_AND_EXPM1
from support import inputs
from support.backends import HAS_GPU, forgetting_calls, kernel_calls
from support.cases import CASES, DEFAULTS, DTYPES, pick
from support.exact import array, assert_within, expect, run
from support.graphs import Everything, results
from torch import nn

import fourier_act as fa
from fourier_act.backends import inlined
from fourier_act.contract.formulas import derived
from fourier_act.ops import compiled, dispatch, registered

CPU = torch.device("cpu")
SMALL, LARGE = (4, 64), (compiled.SMALL // 32, 64)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def inlinable(cases):
    return [case for case in cases if inlined.takes(case.build().bind()[0])]


@pytest.fixture
def always_inlined(monkeypatch):
    """The operators that Inductor would get, run one by one."""
    monkeypatch.setattr(dispatch, "for_forward", lambda *_: inlined.INLINED)
    with fa.use_backend("cpu"), forgetting_calls(), kernel_calls() as calls:
        yield
    assert not calls


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", inlinable(CASES), ids=str)
def test_the_formula_keeps_the_bounds(always_inlined, case, dtype):
    for per_channel in {False, case.has_channels}:
        check_problem(case, dtype, CPU, per_channel)


@pytest.mark.parametrize("case", inlinable(FAR_CASES), ids=str)
def test_the_formula_far_out(always_inlined, case):
    module, x, grad, bounds = far_problem(case, torch.float32, CPU)
    assert_right_far_out(case, run(module, x, grad), bounds, x)


def check_inductors_code(cases, dtype, device):
    """One graph for all the cases, since most of a compilation's time does not depend on them."""
    x = torch.cat([torch.tensor([-8, -1e-7, 1e-7]).to(dtype), inputs.wide_range(dtype)]).to(device)
    modules = [case.build(device, dtype, len(x) if case.has_channels else None) for case in cases]
    grad = inputs.upstream(x.shape, dtype, device)
    leaves = [x.clone().requires_grad_() for _ in cases]
    together = torch.compile(
        lambda leaves: [module(leaf) for module, leaf in zip(modules, leaves, strict=True)],
        fullgraph=True,
    )
    with kernel_calls() as calls:
        values = together(leaves)
        torch.autograd.backward(values, [grad] * len(values))
    assert not calls
    for case, module, value, leaf in zip(cases, modules, values, leaves, strict=True):
        found = {
            "value": value,
            "x": leaf.grad,
            **{k: p.grad for k, p in module.named_parameters()},
        }
        bounds = expect(case, module, x, grad)
        assert_within(found, bounds, x)
        if dtype is torch.float32 and case.name in (*LOWER_TAILS, *TANH_AND_EXPM1.split()):
            np.testing.assert_allclose(array(value)[:3], bounds["value"].exact[:3], rtol=1e-3)


@pytest.mark.slow
def test_inductors_own_code_keeps_the_bounds_and_the_tails():
    cases = pick("gelu", "tanh", "elu", "softplus", "swish_trainable", "relu")
    check_inductors_code(cases, torch.float32, CPU)


def groups_for_a_gpu(size=6):
    """Without one, a case that takes both functions that differ between the devices."""
    if not HAS_GPU:
        return [(pick("softplus"), torch.float32)]
    cases = inlinable(DEFAULTS) + pick("fourier", "raf")
    groups = [cases[start : start + size] for start in range(0, len(cases), size)]
    return [(group, dtype) for group in groups for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cases", "dtype"), groups_for_a_gpu(), ids=lambda v: f"from {v[0]}" if type(v) is list else v
)
def test_inductors_code_for_a_gpu_keeps_the_bounds_and_the_tails(cases, dtype, monkeypatch):
    """There the formula takes Inductor's own exp and log1p. A CPU rehearses with those."""
    monkeypatch.setattr(derived, "_is_cpu_float32", lambda x: False)
    check_inductors_code(cases, dtype, torch.device("cuda") if HAS_GPU else CPU)


@pytest.mark.slow
def test_everything_on_the_default_backend_gives_the_eager_results():
    model, x = Everything(dropout=0.25).double(), torch.randn(3, 4, dtype=torch.float64)
    function = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(function, x, model), results(model, x, model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape", "on_kernels"),
    [
        (fa.GELU, LARGE, False),
        (fa.PReLU, LARGE, False),
        (fa.MPELU, SMALL, False),
        (fa.MPELU, LARGE, True),
        (fa.FourierActivation, SMALL, False),
        (fa.FourierActivation, LARGE, True),
        (lambda: fa.FourierActivation(21), SMALL, True),
        (fa.EELU, SMALL, True),
        (lambda: fa.GatedFFN(64, 64), SMALL, False),
        (lambda: fa.GatedFFN(64, 64), LARGE, True),
    ],
)
def test_which_one_runs(make, shape, on_kernels):
    function = torch.compile(make(), backend="aot_eager", fullgraph=True)
    with kernel_calls() as calls:
        function(torch.randn(shape, requires_grad=True)).sum().backward()
    assert len(calls) == 2 * on_kernels


@pytest.mark.slow
def test_no_size_compiles_again():
    model = nn.Sequential(fa.GELU(), fa.MPELU(64), fa.FeedForward(64, 8, "fourier"))
    function = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [(SMALL, "default"), ((9000, 64), "fail_on_recompile")]:
        x = torch.randn(shape)
        with torch.compiler.set_stance(stance):
            found = results(function, x, model)[:2]
        torch.testing.assert_close(found, results(model, x, model)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["relu", "silu"])
def test_the_formula_keeps_the_input_and_no_mask(name):
    function, kept = torch.compile(fa.get_activation(name), fullgraph=True), []
    x = torch.randn(SMALL, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        function(x)
    assert [(each.shape, each.dtype) for each in kept if each.dim()] == [(x.shape, x.dtype)]


def test_a_registered_call_is_checked_once_for_each_kind(monkeypatch):
    checks, check = [], registered.check_call
    monkeypatch.setattr(registered, "check_call", lambda *a: checks.append(1) or check(*a))
    op, table = fa.PReLU(3).bind()
    with forgetting_calls(), torch.no_grad():
        for _ in range(3):
            torch.ops.fourier_act.forward(torch.ones(2, 3), table, None, None, "", *op)
        assert len(checks) == 1
        with pytest.raises(ValueError, match="3 channels"):
            torch.ops.fourier_act.forward(torch.ones(2, 4), table, None, None, "", *op)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [(torch.ones(2, 4), ValueError, "3 channels"), (torch.ones(2, 3).int(), TypeError, "x must")],
)
def test_bad_input_keeps_its_error(x, error, message):
    with pytest.raises(error, match=message):
        torch.compile(nn.Sequential(fa.Mish(), fa.MPELU(3)), backend="aot_eager")(x)
