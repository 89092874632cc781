"""Higher derivatives of the Fourier series, which run on its kernels at every order."""

import pytest
import torch
from support import blocks
from support.backends import each_fused_backend, kernel_calls
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fourier_act as fa
from fourier_act.contract.formulas import fourier

CHANNELS = 4
BASES = {
    None: lambda x: 0,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": lambda x: x * x.sigmoid(),
    "relu": torch.relu,
    "mish": lambda x: x * functional.softplus(x).tanh(),
}
CURVES = {
    "shared": {},
    "K=1 per channel": {"harmonics": 1, "channels": CHANNELS},
    "K=5 learned omega": {"harmonics": 5, "learn_omega": True},
    "per channel, learned omega": {"channels": CHANNELS, "axis": 1, "learn_omega": True},
    "frozen": {"trainable": False},
    "omega alone": {"trainable": False, "learn_omega": True},
    "on gelu": {"base": "gelu"},
    "on gelu_tanh": {"base": "gelu_tanh", "harmonics": 3},
    "on silu, everything learned": {"base": "silu", "channels": CHANNELS, "learn_omega": True},
    "on relu": {"base": "relu"},
    "on an unfused base": {"base": "mish"},
}
FEW = ["shared", "on silu, everything learned"]


def on_each_backend(names):
    """Triton's interpreter takes few, since each check makes many calls."""
    pairs = [
        (each, name)
        for each in each_fused_backend()
        for name in (FEW if each.interpreted else names)
    ]
    parameters = [pytest.param(*pair, id=f"{pair[0]}-{pair[1]}") for pair in pairs]
    return pytest.mark.parametrize(("backend", "name"), parameters, indirect=["backend"])


@pytest.fixture(autouse=True)
def _no_plain_series(request, monkeypatch):
    if "plain" not in request.node.name:
        monkeypatch.delattr(fourier, "series")


def curve(name, device="cpu", dtype=torch.float64, **more):
    options = {"omega": 0.7, **CURVES[name], **more}
    act = fa.FourierActivation(**options, device=device, dtype=dtype)
    with torch.no_grad():
        act.coefficients.normal_(std=0.5)
    return act


class Written(nn.Module):
    """The same curve in PyTorch's operators, in float64."""

    def __init__(self, act, name):
        super().__init__()
        self.act, self.base = act, BASES[CURVES[name].get("base")]

    def forward(self, x):
        act, x = self.act, x.double()
        orders = torch.arange(1, act.harmonics + 1, device=x.device)
        angles = (x * act.omega)[..., None] * orders
        return self.base(x) + act.a0 + (act.a * angles.cos() + act.b * angles.sin()).sum(-1)


def leaves_of(act, *tensors):
    return [each for each in (*tensors, *act.parameters()) if each.requires_grad]


def derivatives(output, leaves, orders):
    """Each order differentiates a nonlinear mix of all the gradients of the one before."""
    found, results = [output], []
    for order in range(1, orders + 1):
        total = sum((each.double() * 0.3 + 1).sin().sum() for each in found)
        found = grad(total, leaves, create_graph=order < orders, materialize_grads=True)
        results.append([each.detach().double() for each in found])
    return results


def points(device="cpu", dtype=torch.float64, shape=(3, CHANNELS)):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


@on_each_backend(CURVES)
@pytest.mark.parametrize("form", ["alone", "gate", "packed gate"])
def test_three_orders_in_every_operand(backend, name, form):
    act, both = curve(name, backend.device), points(backend.device, shape=(3, 2 * CHANNELS))
    x, up = both.chunk(2, -1)
    calls = {
        "alone": lambda: act(x),
        "gate": lambda: fa.functional.gated(x, up, act),
        "packed gate": lambda: fa.functional.gated(both, activation=act),
    }
    expected = Written(act, name)(x) * (1 if form == "alone" else up)
    orders, leaves = 2 if backend.interpreted and form != "alone" else 3, leaves_of(act, both)
    torch.testing.assert_close(
        derivatives(calls[form](), leaves, orders), derivatives(expected, leaves, orders)
    )


@pytest.mark.parametrize("name", [*FEW, "omega alone"])
@pytest.mark.parametrize("learns", ["x", "up", "parameters"])
def test_one_operand_alone_needs_gradients(name, learns):
    act, x, up = curve(name), points(), points()
    x.requires_grad_(learns == "x"), up.requires_grad_(learns == "up")
    leaves = leaves_of(act.requires_grad_(learns == "parameters"), x, up)
    outputs = fa.functional.gated(x, up, act), Written(act, name)(x) * up
    torch.testing.assert_close(*[derivatives(output, leaves, 3) for output in outputs])


@pytest.mark.parametrize("name", FEW)
def test_a_clamped_and_interleaved_gate(name):
    act, both = curve(name), points(shape=(8, 2 * CHANNELS))
    clamp = fa.Clamp(gate_max=0.5, activation_max=0.8, up_limit=1.0, up_softcap=2.0, up_offset=1.0)
    found = fa.functional.gated(both, activation=act, clamp=clamp, interleaved=True)
    up = 2 * (both[:, 1::2].clamp(-1, 1) / 2).tanh() + 1
    expected = Written(act, name)(both[:, ::2].clamp(max=0.5)).clamp(max=0.8) * up
    leaves = leaves_of(act, both)
    torch.testing.assert_close(derivatives(found, leaves, 3), derivatives(expected, leaves, 3))


@pytest.mark.parametrize("name", FEW)
def test_a_tracer_sees_every_order(name):
    act, x = curve(name), points()
    traced = make_fx(lambda x: second_derivative(act, x))(x)
    assert traced.code.count("fourier_act.backward") == 2
    other = points()
    with torch.no_grad():
        found = traced(other)
    torch.testing.assert_close(found, second_derivative(act, other))


@pytest.mark.parametrize("name", FEW)
def test_a_gate_of_one_tensor_with_itself(name):
    act, x = curve(name), points()
    outputs = fa.functional.gated(x, x, act), Written(act, name)(x) * x
    torch.testing.assert_close(*[derivatives(output, leaves_of(act, x), 3) for output in outputs])


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVES)
def test_finite_differences_of_the_first_and_second_derivatives(name):
    act = curve(name)
    leaves = leaves_of(act, points(), points())

    def gate(x, up, *parameters):  # gradcheck moves the module's own parameters
        return fa.functional.gated(x, up, act)

    def gradients(*leaves):
        return grad(gate(*leaves).square().sum(), leaves, create_graph=True)

    assert gradgradcheck(gate, leaves, fast_mode=True)
    assert gradcheck(gradients, leaves, fast_mode=True)
    assert gradgradcheck(gradients, leaves, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize("kind", [*blocks.BLOCKS, blocks.Packed])
@pytest.mark.parametrize("name", [*FEW, "K=5 learned omega"])
@pytest.mark.parametrize("recompute", [False, True])
def test_three_orders_through_a_block(kind, name, recompute):
    act = curve(name, **({"channels": blocks.WIDE} if "channels" in CURVES[name] else {}))
    block, x = blocks.make(kind, act, dropout=0.25, recompute=recompute), blocks.tokens()
    leaves = leaves_of(block, x)
    torch.manual_seed(1)
    found = derivatives(block(x), leaves, 3)
    setattr(block, blocks.activation_name(block), Written(act, name))
    torch.manual_seed(1)
    torch.testing.assert_close(found, derivatives(blocks.layer_by_layer(block, x), leaves, 3))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", FEW)
def test_narrow_dtypes_and_channels_last(name, dtype, error):
    act = curve(name, dtype=dtype)
    x = points(dtype=dtype, shape=(2, 3, 5, CHANNELS)).detach()
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    outputs = act(x), Written(act, name)(x)
    found, expected = [derivatives(output, leaves_of(act, x), 2)[-1] for output in outputs]
    for each, exact in zip(found, expected, strict=True):
        assert (each - exact).abs().max() <= error * exact.abs().max()


def test_an_empty_input():
    act, x = curve("on silu, everything learned"), points(shape=(0, CHANNELS))
    assert not any(each.any() for each in derivatives(act(x), leaves_of(act, x), 3)[-1])


def second_derivative(act, x):
    (first,) = grad(act(x).sum(), x, create_graph=True)
    return grad(first.sum(), x, create_graph=True)[0]


def test_under_checkpointing():
    act, x = curve("on gelu"), points()
    outputs = checkpoint(act, x, use_reentrant=False), act(x)
    torch.testing.assert_close(*[derivatives(output, leaves_of(act, x), 3) for output in outputs])


@pytest.mark.parametrize("base", [None, "gelu"])
def test_what_is_kept_does_not_grow_with_the_harmonics(base):
    def kept(harmonics):
        act, x = fa.FourierActivation(harmonics, base=base, learn_omega=True), torch.randn(4096)
        tensors = blocks.kept_tensors(second_derivative, act, x.requires_grad_())
        return sum(each.untyped_storage().nbytes() >= x.nbytes for each in tensors)

    assert kept(1) == kept(64)
    assert base or kept(64) == 1  # x alone, since the gradient of a sum is one number


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_each_order_of_a_derivative_in_x_is_one_kernel(backend):
    with kernel_calls() as calls:
        second_derivative(curve("shared"), points())
    assert len(calls) == 3


@pytest.mark.parametrize("name", FEW)
def test_batched_gradients_take_the_plain_formula(name):
    act, x = curve(name), points()
    hessians = [
        torch.autograd.functional.hessian(lambda x, f=f: f(x).square().sum(), x, vectorize=True)
        for f in (act, Written(act, name))
    ]
    torch.testing.assert_close(*hessians)
