"""Clamped gates, and halves that are interleaved."""

import math
import pickle

import pytest
import torch
from support import inputs
from support.backends import kernel_calls
from support.blocks import kept_tensors
from torch import nn
from torch.nn import functional as F

import fourier_act as fa
from fourier_act.contract.op import Op
from fourier_act.functional import gated
from fourier_act.modules.mlp import gated_feed_forward, packed_feed_forward

EVERY_LIMIT = fa.Clamp(
    gate_max=1.5, activation_max=0.875, up_limit=2.0, up_softcap=3.0, up_offset=1.0
)
# Each family's activation and clamp, and its gate as its source has it.
FAMILIES = {
    "gpt_oss": (
        fa.Swish(1.702),
        fa.Clamp(gate_max=1.5, up_limit=1.5, up_offset=1),
        lambda g, u: (u.clamp(-1.5, 1.5) + 1) * (g := g.clamp(max=1.5)) * (g * 1.702).sigmoid(),
    ),
    "deepseek_v4": (
        "silu",
        fa.Clamp(gate_max=1.5, up_limit=1.5),
        lambda g, u: F.silu(g.clamp(max=1.5)) * u.clamp(-1.5, 1.5),
    ),
    "step3p7": (
        "silu",
        fa.Clamp(activation_max=1.5, up_limit=1.5),
        lambda g, u: F.silu(g).clamp(max=1.5) * u.clamp(-1.5, 1.5),
    ),
    "inkling2": (
        fa.SoftcappedSiLU(4.0),
        fa.Clamp(up_softcap=2.5),
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 2.5 * (u / 2.5).tanh(),
    ),
    "unclamped": ("silu", None, lambda g, u: F.silu(g) * u),
}
FORMS = {
    "apart": lambda x: x.chunk(2, -1),
    "packed": lambda x: x.chunk(2, -1),
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
}


def call(form, x, activation, clamp):
    operands = x.chunk(2, -1) if form == "apart" else (x, None)
    return gated(*operands, activation, clamp=clamp, interleaved=form == "interleaved")


def every_limit(activation, gate, up):
    activated = activation(gate.clamp(max=1.5)).clamp(max=0.875)
    return activated * (3 * torch.tanh(up.clamp(-2, 2) / 3) + 1)


def with_gradients(output, leaves):
    grad = inputs.upstream(output.shape, torch.bfloat16, output.device).to(output.dtype)
    return [each.double() for each in (output, *torch.autograd.grad(output, leaves, grad))]


def off_the_kinks(shape, dtype, device):
    """PyTorch's releases disagree on the gradient of clamp at its limit."""
    x = inputs.normal(shape, dtype, device)
    return torch.where((x.abs() == 1.5) | (x.abs() == 2), 0, x).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_gate(backend, family, form, dtype):
    activation, clamp, theirs = FAMILIES[family]
    x = off_the_kinks((3, 2 * 603), dtype, backend.device)
    wide = x.detach().double().requires_grad_()
    torch.testing.assert_close(
        with_gradients(call(form, x, activation, clamp), x),
        with_gradients(theirs(*FORMS[form](wide)), wide),
        rtol=max(4e-6, torch.finfo(dtype).eps),
        atol=8e-6,
    )


@pytest.mark.parametrize("form", ["apart", "interleaved"])
@pytest.mark.parametrize("name", ["fourier", "raf", "snake", "eelu", "abs_relu", "maxout"])
def test_an_activation_learns_under_every_limit(backend, name, form):
    module = fa.get_activation(name, 43, device=backend.device, dtype=torch.float64)
    x = off_the_kinks((7, 86), torch.float64, backend.device)
    leaves = [x, *module.parameters()]
    torch.manual_seed(0)
    found = call(form, x, module, EVERY_LIMIT)
    torch.manual_seed(0)
    expected = every_limit(module, *FORMS[form](x))
    torch.testing.assert_close(with_gradients(found, leaves), with_gradients(expected, leaves))


def test_the_gradient_is_0_at_a_limit_and_nan_passes_them_all(backend):
    pairs = [(1.5, 1), (1, 2), (1, -2), (math.inf, math.inf), (math.nan, 1), (1, math.nan)]
    x = torch.tensor(pairs, device=backend.device, requires_grad=True)
    y = gated(x, None, "identity", clamp=fa.Clamp(gate_max=1.5, up_limit=2))
    assert y[:4, 0].tolist() == [1.5, 2, -2, 3]
    assert y[4:].isnan().all()
    assert torch.autograd.grad(y.sum(), x)[0][:4].tolist() == [[0, 1.5], [2, 0], [-2, 0], [0, 0]]
    y = gated(x[:2], None, "identity", clamp=fa.Clamp(activation_max=1.5))
    assert torch.autograd.grad(y.sum(), x)[0][:2].tolist() == [[0, 1.5], [2, 1]]


def test_one_kernel_each_way_keeps_the_projection_and_writes_its_gradient():
    x = torch.randn(5, 12, requires_grad=True)
    (kept,) = kept_tensors(lambda x: call("interleaved", x, "silu", EVERY_LIMIT), x)
    assert kept.data_ptr() == x.data_ptr()
    with kernel_calls() as calls:
        (dx,) = torch.autograd.grad(call("interleaved", x, "silu", EVERY_LIMIT).sum(), x)
    forward, backward = calls
    assert [forward.x.data_ptr(), forward.up.data_ptr()] == [x[0, i].data_ptr() for i in (0, 1)]
    assert [each.data_ptr() for each in (backward.dx, backward.dup)] == [
        dx[0, i].data_ptr() for i in (0, 1)
    ]


@pytest.mark.parametrize("shape", [(2,), (0, 6), (3, 0), (4, 3, 10)], ids=str)
def test_interleaved_halves_of_any_layout(backend, shape):
    x = off_the_kinks(shape[::-1], torch.float64, backend.device)
    x = x.permute(*range(len(shape))[::-1])
    module = fa.PReLU(3, axis=1, device=x.device) if len(shape) == 3 else fa.SiLU()
    found = call("interleaved", x, module, EVERY_LIMIT)
    expected = every_limit(module, *FORMS["interleaved"](x))
    torch.testing.assert_close(with_gradients(found, x), with_gradients(expected, x))


class Block(nn.Module):
    def __init__(self, form, activation, recompute=False):
        super().__init__()
        self.form, self.activation, self.recompute = form, activation, recompute
        self.first = nn.ModuleList(
            [nn.Linear(6, 21), nn.Linear(6, 21)] if form == "apart" else [nn.Linear(6, 42)]
        )
        self.last = nn.Linear(21, 6)

    def forward(self, x):
        options = {"clamp": EVERY_LIMIT, "recompute": self.recompute}
        layers = *self.first, self.activation, self.last
        if self.form == "apart":
            return gated_feed_forward(x, *layers, **options)
        return packed_feed_forward(x, *layers, interleaved=self.form == "interleaved", **options)

    def by_hand(self, x):
        hidden = torch.cat([projection(x) for projection in self.first], -1)
        return self.last(every_limit(self.activation, *FORMS[self.form](hidden)))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "activation", [fa.SiLU, fa.FourierActivation, fa.AbsReLU, nn.Softplus], ids=lambda a: a.__name__
)
@pytest.mark.parametrize("form", FORMS)
def test_in_a_block(backend, form, activation, recompute):
    block = Block(form, activation(), recompute).to(backend.device, torch.float64)
    x = (2 * inputs.normal((9, 6), torch.float64, backend.device)).requires_grad_()
    leaves = [x, *block.parameters()]
    found, expected = (with_gradients(each(x), leaves) for each in (block, block.by_hand))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["silu", "fourier"])
def test_higher_orders(form, name):
    x = off_the_kinks((3, 4), torch.float64, "cpu")
    assert torch.autograd.gradgradcheck(lambda x: call(form, x, name, EVERY_LIMIT), x)
    y = call(form, x, name, EVERY_LIMIT).sum()
    once = torch.autograd.grad(y, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, x, create_graph=True), once)


class Gate(nn.Module):
    def forward(self, x):
        return gated(x, clamp=fa.Clamp(gate_max=1.0, up_limit=0.5), interleaved=True)


@pytest.mark.slow
@pytest.mark.parametrize("module", [Gate(), Block("interleaved", fa.SiLU())], ids=["gate", "block"])
def test_compiled_exported_and_traced(module):
    x = inputs.normal((4, 6)).requires_grad_()
    torch.compiler.reset()
    for twin in (
        torch.compile(module, backend="aot_eager", fullgraph=True),
        torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.export.export(module, (x,)).module(),
        torch.fx.symbolic_trace(module),
        torch.vmap(module),
    ):
        found, expected = with_gradients(twin(x), x), with_gradients(module(x), x)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_a_clamp_and_the_softcapped_silu_pickle():
    clamp, module = pickle.loads(pickle.dumps((EVERY_LIMIT, fa.SoftcappedSiLU(2.0))))
    assert (clamp, repr(module)) == (EVERY_LIMIT, "SoftcappedSiLU(cap=2.0)")


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda x: fa.Clamp(up_limit=0), ValueError, "up_limit must be above 0"),
        (lambda x: fa.Clamp(up_softcap=-1), ValueError, "up_softcap must be above 0"),
        (lambda x: fa.Clamp(gate_max=math.nan), ValueError, "gate_max must be finite"),
        (lambda x: fa.Clamp(up_offset="1"), TypeError, "up_offset must be a number"),
        (lambda x: gated(x, clamp=7.0), TypeError, "clamp must be a fourier_act.Clamp"),
        (lambda x: gated(x, x, interleaved=True), ValueError, "up must be None"),
        (lambda x: gated(x[:3], interleaved=True), ValueError, "side by side"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt(torch.ones(4))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Op("silu", clamp=(1.0, 1.0, 1.0, 1.0, 0.0)), "no gate"),
        (Op("silu", packed=1, clamp=(1.0,)), "hold 5 numbers"),
        (Op("silu", packed=3, clamp=(1.0, 1.0, -1.0, 1.0, 0.0)), "up_limit must be above 0"),
    ],
)
def test_the_registered_operator_checks_a_clamp(op, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.fourier_act.forward(torch.ones(4), None, None, None, "", *op)
