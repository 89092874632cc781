"""A Fourier series added to a base activation: the module, its sharing and its files."""

import copy
import io
import json
import math

import pytest
import torch
from support import blocks, inputs
from support.backends import each_fused_backend, kernel_calls
from support.cases import DTYPES
from support.graphs import results
from torch import nn

import fourier_act as fa


def series(x, coefficients, omega):
    harmonics = coefficients.shape[-1] // 2
    angles = x.double()[..., None] * omega * torch.arange(1, harmonics + 1)
    waves = torch.cat([torch.ones_like(angles[..., :1]), angles.cos(), angles.sin()], -1)
    return (waves * coefficients.double()).sum(-1)


def bent(base="gelu", **options):
    """One that has learned something."""
    act = fa.FourierActivation(base=base, **options)
    with torch.no_grad():
        act.coefficients.normal_(std=0.3)
    return act


class Overwrites(nn.Module):
    def forward(self, x):
        return x.mul_(0.5).tanh_()


BASES = {
    "name": lambda: "Mish",
    "raf": lambda: "raf",
    "ours": fa.SiLU,
    "torch": nn.GELU,
    "in place": lambda: nn.ReLU(inplace=True),
    "unfused in place": lambda: nn.ELU(inplace=True),
    "hidden in place": Overwrites,
    "parameters": lambda: nn.PReLU(6),
    "plain series": fa.FourierActivation,
    "residual": lambda: bent("relu"),
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("options", [{}, {"channels": 6, "learn_omega": True}])
def test_it_is_the_base_plus_the_series(base, options):
    act = bent(BASES[base](), harmonics=3, omega=0.5, **options).double()
    x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    before, hidden = x.detach().clone(), x * 1
    found = act(hidden)
    assert torch.equal(hidden, before)
    expected = act.base(x * 1) + series(x, act.coefficients, act.omega)
    torch.testing.assert_close(found, expected)
    leaves, grad = [x, *act.parameters()], torch.randn_like(x)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("base", BASES)
def test_it_starts_as_the_base_and_learns_at_once(base):
    act, x = fa.FourierActivation(base=BASES[base]()), torch.randn(50, 6)
    assert not act.coefficients.any()
    torch.testing.assert_close(act(x), act.base(x.clone()), rtol=2e-6, atol=2e-6)
    act(x).sum().backward()
    assert act.coefficients.grad.all()


FUSED = {
    "gelu": ["gelu", fa.GELU(), nn.GELU()],
    "gelu_tanh": ["gelu_tanh", fa.GELUTanh(), fa.GELU("tanh"), nn.GELU("tanh")],
    "silu": ["silu", fa.SiLU(), nn.SiLU(), nn.SiLU(inplace=True)],
    "swish": ["swish", fa.Swish(0.5)],
    "relu": ["relu", fa.ReLU(), nn.ReLU(), nn.ReLU(inplace=True)],
    "relu2": ["relu2", fa.ReLU2()],
    "quick_gelu": ["quick_gelu"],
}
on_fused_backends = pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)


@on_fused_backends
@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_kernel_each_way_and_keeps_only_its_input(backend, name):
    for base in FUSED[name]:
        act = bent(base).to(backend.device)
        x = inputs.normal((64,), device=backend.device).requires_grad_()
        with kernel_calls() as calls:
            found = results(act, x, act)
        assert len(calls) == 2
        assert [each for each in blocks.kept_tensors(act, x) if each.shape == x.shape] == [x]

        def apart(x, act=act):
            return act.base(x * 1) + series(x, act.coefficients, 1).float()

        torch.testing.assert_close(found, results(apart, x, act))


@on_fused_backends
@pytest.mark.parametrize("kind", [*blocks.BLOCKS, blocks.Packed])
@pytest.mark.parametrize("options", [{}, {"channels": blocks.WIDE, "learn_omega": True}])
def test_a_block_fuses_it(backend, kind, options):
    act = bent(nn.SiLU(), **options, device=backend.device, dtype=torch.float64)
    block, x = blocks.make(kind, act, backend.device), blocks.tokens(backend.device)
    blocks.assert_follows_layers(block, x)
    with kernel_calls() as calls:
        block(x).sum().backward()
    assert {call.op.functor for call in calls} == {"residual"}
    if kind is not blocks.Packed:
        assert len(calls) == 2
        assert blocks.count_kept_wide(block, x) == blocks.expected_kept(block)


@pytest.mark.parametrize("kind", [*blocks.BLOCKS, blocks.Packed])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_takes_an_unfused_base(kind, recompute):
    act = bent(nn.Sequential(nn.ELU(inplace=True))).double()
    blocks.assert_follows_layers(blocks.make(kind, act, recompute=recompute), blocks.tokens())


def test_a_hook_on_the_base_runs():
    act, x = bent(nn.GELU()), torch.randn(9)
    act.base.register_forward_hook(lambda module, given, output: output * 0)
    torch.testing.assert_close(act(x), series(x, act.coefficients, 1).float())
    with pytest.raises(ValueError, match="is not one functor"):
        act.bind()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"harmonics": 5, "omega": 1e3, "learn_omega": True}])
@pytest.mark.parametrize("name", [*FUSED, "elu"])
def test_a_series_of_zeros_adds_nothing_anywhere(kernels, name, options, dtype):
    largest = torch.finfo(dtype).max
    ends = torch.tensor([largest, -largest, math.inf, -math.inf, math.nan], dtype=dtype)
    x = torch.cat([inputs.wide_range(dtype)[::16], inputs.far_range(dtype)[::8], ends])
    act = fa.FourierActivation(**options, base=name, device=kernels.device, dtype=dtype)
    x = x.to(kernels.device)
    found, expected = results(act, x, act), results(act.base, x, act.base)
    error = 0 if name in ("relu", "elu") else max(torch.finfo(dtype).eps, 2e-6 * dtype.itemsize / 8)
    error = min(error, 2e-12) if dtype is torch.float64 else error
    torch.testing.assert_close(found[:2], expected, rtol=error, atol=error, equal_nan=True)
    assert all(gradient.isfinite().all() for gradient in found[2:])


def tiny_model():
    act = bent(nn.GELU(), omega=0.5, learn_omega=True)
    unfused = act.on(nn.ELU(inplace=True))
    return nn.Sequential(act, fa.GatedFFN(8, 16, act.on("silu")), unfused, bent("relu", channels=8))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 4096])
def test_it_compiles_without_a_graph_break(rows):
    model, x = tiny_model(), torch.randn(rows, 8)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        results(compiled, x, model), results(model, x, model), rtol=1e-4, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_it_exports_as_standard_operators(strict):
    model, x = tiny_model(), torch.randn(4, 8)
    program = torch.export.export(model, (x,), strict=strict)
    assert "fourier_act" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


def test_torch_fx_traces_it():
    model, x = tiny_model(), torch.randn(4, 8)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_configuration_selects_it():
    act = fa.get_activation("fourier", 6, fourier_base="SiLU", fourier_per_channel=True)
    assert (type(act.base), act.coefficients.shape) == (fa.SiLU, (6, 5))
    assert not act.coefficients.any()


def test_a_cast_keeps_the_series_in_float32_and_takes_the_base_along():
    act = bent(nn.PReLU()).bfloat16()
    assert (act.coefficients.dtype, act.base.weight.dtype) == (torch.float32, torch.bfloat16)
    assert act(torch.randn(4).bfloat16()).dtype == torch.bfloat16
    assert bent("prelu").bfloat16().base.weight.dtype == torch.float32


def test_coefficients_can_be_assigned():
    act = bent()
    act.coefficients = new = nn.Parameter(torch.ones(5))
    assert act.coefficients is new
    assert list(act.state_dict()) == ["residual_coefficients"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"base is 'gleu'.*Did you mean"):
        fa.FourierActivation(base="gleu")
    with pytest.raises(TypeError, match="base must be the name of an activation or a module"):
        fa.FourierActivation(base=torch.relu)
    with pytest.raises(ValueError, match="with a base, init must"):
        fa.FourierActivation(base="gelu", init="relu")
    with pytest.raises(ValueError, match="base must keep the shape"):
        fa.FourierActivation(base=nn.Linear(4, 1))(torch.ones(4))
    with pytest.raises(ValueError, match="only a residual curve"):
        fa.FourierActivation().on("relu")
    for act, base in ((fa.FourierActivation(), nn.ReLU()), (bent(), None)):
        with pytest.raises(AttributeError, match="only the constructor can"):
            act.base = base
    with pytest.raises(TypeError, match="base must return a tensor"):
        fa.FourierActivation(base=nn.RNN(4, 4))(torch.ones(1, 4))
    assert fa.FourierActivation().base is None


def shared(**options):
    act = bent("relu", omega=0.5, **options)
    return nn.Sequential(act, act.on("silu"), act.on(nn.PReLU()))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(model):
    with torch.device("meta"):
        made = shared(learn_omega=model[0].learn_omega, trainable=model[0].trainable)
    made.load_state_dict(model.state_dict(), assign=True)
    return made


def refilled(model):
    state = model.state_dict()
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    return model


@pytest.mark.parametrize(
    "way", [copy.deepcopy, pickled, assigned, refilled, lambda model: model.double().float()]
)
@pytest.mark.parametrize("options", [{}, {"learn_omega": True}, {"trainable": False}])
def test_one_series_on_several_bases_stays_one(way, options):
    model, x = shared(**options), torch.randn(9)
    expected = model(x)
    first, second, third = model = way(model)
    assert first.coefficients is second.coefficients is third.coefficients
    assert first.omega is second.omega is third.omega
    assert first.state_owner is second.state_owner is third.state_owner
    assert [type(each.base) for each in model] == [fa.ReLU, fa.SiLU, nn.PReLU]
    assert torch.equal(model(x), expected)
    assert len(fa.activation_parameters(model)) == 1 + first.learn_omega + first.trainable


def test_a_shared_series_is_saved_without_aliases_and_loaded_as_one():
    model = shared()
    state = model.state_dict()
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state)
    state["1.residual_coefficients"] += 1
    with pytest.raises(RuntimeError, match="belong to one shared activation"):
        model.load_state_dict(state)
    model[1].load_state_dict(bent(omega=3.0).state_dict())
    assert model[0].omega == 3.0


def test_a_twin_has_no_hooks_of_the_original():
    act = bent()
    act.register_forward_hook(lambda *_: torch.zeros(3))
    assert act.on("relu")(torch.ones(3)).all()


@pytest.mark.parametrize("base", ["gelu", "prelu", nn.PReLU()])
@pytest.mark.parametrize("learn_omega", [False, True])
def test_freezing_leaves_no_parameter_and_shares_nothing(base, learn_omega):
    act, x = bent(base, omega=0.5, learn_omega=learn_omega), torch.randn(9)
    frozen, expected = act.freeze(), act(x)
    assert not list(frozen.parameters())
    assert frozen.state_dict().keys() == act.state_dict().keys()
    act.reset_parameters()
    assert not act.coefficients.any()
    torch.testing.assert_close(frozen(x), expected)


@pytest.mark.parametrize("base", ["gelu", nn.GELU("tanh"), nn.ReLU(), fa.Swish(1.5), fa.ELU(0.3)])
@pytest.mark.parametrize("options", [{}, {"channels": 4, "axis": 0, "learn_omega": True}])
def test_a_file_holds_the_base(base, options, tmp_path):
    act, x = bent(base, omega=0.5, **options), torch.randn(4, 3)
    act.save(tmp_path / "curve.json")
    torch.testing.assert_close(fa.FourierActivation.load(tmp_path / "curve.json")(x), act(x))
    assert json.loads((tmp_path / "curve.json").read_text()).keys() == {"base", "residual"}


def test_a_base_that_no_file_holds_has_to_be_given(tmp_path):
    act, x = bent(nn.PReLU(init=0.7), omega=2.0), torch.randn(9)
    act.save(tmp_path / "curve.json")
    torch.save(nn.Sequential(act).state_dict(), tmp_path / "model.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"it is a residual curve.*give it as base="):
            fa.FourierActivation.load(path)
        assert torch.equal(fa.FourierActivation.load(path, base=act.base)(x), act(x))


@pytest.mark.parametrize(
    "base",
    [None, "gelu", {"name": "maxout"}, {"name": "elu", "arguments": {"device": 0}}, {"name": 3}],
)
def test_a_file_with_a_bad_base_is_refused(base, tmp_path):
    residual = {"K": 1, "w": 1, "a0": 0, "a": [0], "b": [0]}
    (tmp_path / "curve.json").write_text(json.dumps({"base": base, "residual": residual}))
    with pytest.raises(ValueError, match=r"cannot load a curve from.*base"):
        fa.FourierActivation.load(tmp_path / "curve.json")


def test_the_two_kinds_are_never_taken_for_each_other(tmp_path):
    plain, residual = fa.FourierActivation(omega=2.0), bent(omega=0.5)
    # Release 0.1 and the method's author look for these entries.
    assert not residual.state_dict().keys() & {"coefficients", "a0", "a", "b"}
    with pytest.raises(RuntimeError, match="it is a residual curve"):
        plain.load_state_dict(residual.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="it is a plain series"):
        residual.load_state_dict(plain.state_dict(), strict=False)
    assert (plain.omega, residual.omega) == (2.0, 0.5)
    plain.save(tmp_path / "curve.json")
    with pytest.raises(ValueError, match="this is a plain series"):
        fa.FourierActivation.load(tmp_path / "curve.json", base="gelu")
