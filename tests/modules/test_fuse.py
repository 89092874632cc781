"""What `fuse` takes, which kernel it finds, and what it refuses."""

import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.written import CHANNELS, Snake, Written, assert_same, is_fused
from torch import nn

import fourier_act as fa
from fourier_act.backends import cpu_compiler
from fourier_act.fuser import examine, kernels, operators

QWEN = "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni"
OOBLECK = "diffusers.models.autoencoders.autoencoder_oobleck"
# The module, the class's names, its arguments and the kernel that serves it.
LIBRARIES = {
    "dac": ("transformers.models.dac.modeling_dac", "Snake1d", (CHANNELS,), "sine_squared"),
    "qwen": (QWEN, "Qwen2_5OmniSnakeBeta SnakeBeta", (CHANNELS,), "sine_squared"),
    "oobleck": (OOBLECK, "Snake1d", (CHANNELS,), "sine_squared"),
    "xielu": (
        "transformers.activations",
        "XIELUActivation",
        (0.8, 0.8, 0.5, -1e-6, torch.float32),
        "general_xielu",
    ),
    "star_relu": ("timm.models.metaformer", "StarReLU", (), "star_relu"),
    "new_gelu": ("transformers.activations", "NewGELUActivation", (), "gelu_tanh"),
    "fast_gelu": ("transformers.activations", "FastGELUActivation", (), "gelu_tanh"),
    "quick_gelu": ("transformers.activations", "QuickGELUActivation", (), "quick_gelu"),
    "laplace": ("transformers.activations", "LaplaceActivation", (), None),
}


def from_library(name):
    home, names, arguments, _ = LIBRARIES[name]
    library = importlib.import_module(home)
    module = next(getattr(library, n) for n in names.split() if hasattr(library, n))(*arguments)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.rand_like(parameter) / 2
    return module


def on_kinks(dtype=torch.float64):
    kinks = torch.tensor([-3, -1, -0.5, 0, 0.5, 0.75, 1, 2, 3, 6])
    return (
        torch.cat([kinks.repeat_interleave(CHANNELS), 3 * torch.randn(50)])
        .view(2, 10, -1)
        .to(dtype)
    )


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(cpu_compiler, "entry_point", lambda *_: pytest.fail("it compiled"))


@pytest.mark.parametrize("name", [name for name in LIBRARIES if LIBRARIES[name][-1]])
def test_a_librarys_activation_runs_on_a_built_in_kernel(backend, no_compiler, name):
    module = from_library(name).to(backend.device)
    fused, x = fa.fuse(module), 2 * torch.randn(2, CHANNELS, 7, device=backend.device)
    assert examine(module).built_in == LIBRARIES[name][-1]
    assert is_fused(fused, x)
    assert_same(fused, module, x)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["laplace", "b * torch.sin(30 * a * x)"])
def test_another_formula_gets_a_kernel_of_its_own(backend, source):
    module = (from_library(source) if source in LIBRARIES else Written(source)).to(backend.device)
    fused, x = fa.fuse(module), torch.randn(3, CHANNELS, device=backend.device) / 8
    assert is_fused(fused, x)
    assert_same(fused, module, x)


@pytest.mark.parametrize(
    ("source", "name", "arguments"),
    [
        ("F.relu(x).square()", "relu2", {}),
        ("x * x * (x > 0)", "relu2", {}),
        ("x / (1 + torch.exp(-x))", "silu", {}),
        ("x * F.relu6(x + 3) / 6", "hardswish", {}),
        ("F.relu6(x + 3) / 6", "hardsigmoid", {}),
        ("0.5 * x * torch.erfc(-x / 2**0.5)", "gelu", {}),
        ("x * F.softplus(x).tanh()", "mish", {}),
        ("x.float().sigmoid().to(x.dtype) * x", "silu", {}),
        ("x * torch.sigmoid(x / 0.8)", "swish", {"beta": 1.25}),
        ("x.where(x > 0, x * 0.1)", "leaky_relu", {"slope": 0.1}),
        ("a * torch.tanh(b * x) + a.exp()", "dyt", None),
        ("torch.tanh(b * x)", "dyt", None),
        ("x + torch.sin(a * x) ** 2 / a", "sine_squared", None),
        ("x + (1 - torch.cos(2 * a * x)) / (2 * a)", "sine_squared", None),
        ("x + (x.mT * a[:, None]).sin().square().mT * b", "sine_squared", None),
    ],
)
def test_a_formula_of_the_catalogue_is_known_however_it_is_written(
    no_compiler, source, name, arguments
):
    module = Written(source)
    assert examine(module)[1:3] == (name, arguments)
    assert is_fused(fa.fuse(module), on_kinks(torch.float32))
    assert_same(fa.fuse(module), module, on_kinks(torch.float32))


@pytest.mark.parametrize(
    "source",
    [
        "F.gelu(x).clamp(max=1e4)",
        "torch.where((7 * x - 22).abs() < 0.01, 0, F.relu(x))",
        "F.relu(x) + torch.exp(-1e6 * (x - 3.01) ** 2)",
        "torch.maximum(x, torch.zeros_like(x))",  # whose slope at 0 is a half
        "x * torch.sigmoid(x) * 1.00001",
        "1e-12 * x.sin()",
    ],
)
def test_a_formula_that_is_nearly_one_of_the_catalogue_is_not_taken_for_it(source):
    assert examine(Written(source)).built_in is None


UNARY = "exp expm1 sin cos tan sinh cosh atan tanh sigmoid erf erfc exp2 abs sign neg square clone"
IN_F = "relu relu6 elu selu celu silu mish gelu softplus softsign logsigmoid leaky_relu hardtanh"
IN_F += " hardswish hardsigmoid hardshrink softshrink tanhshrink"
OPERATORS = [
    *[f"torch.{name}(x)" for name in UNARY.split()],
    *[f"F.{name}(x)" for name in IN_F.split()],
    *[f"(x * x + 1).{name}()" for name in ("log", "log1p", "log2", "log10", "sqrt", "rsqrt")],
    *["F.gelu(x, approximate='tanh')", "F.softplus(x, 2, 1)", "F.threshold(x, 0.5, -2)"],
    *["F.elu(x, 0.3)", "F.celu(x, alpha=2)", "F.prelu(x, b)", "F.dropout(x, training=False)"],
    *["torch.special.ndtr(x)", "torch.special.expit(x)", "1 - +x", "2 / (x + 9.1)", "2**x"],
    *["x.add(a, alpha=3)", "x.sub(a, alpha=3)", "a.addcmul(x, x, value=2)", "x.addcdiv(x, a)"],
    *[
        "x.lerp(a, 0.3)",
        "x**3",
        "(x + 9.1) ** -2",
        "F.relu(x) ** 1.5",
        "F.relu(x) ** a",
        "(x * x + 1) ** x",
    ],
    *["x.clamp(-1, 2)", "x.clip(min=0)", "x.clamp_max(1)", "x.clamp(max=a)", "x.clamp_min(b)"],
    *["torch.max(x, b)", "x.min(other=a)", "x * (x >= 0) + (x < b).float()", "x * (x != 1)"],
    *["x.masked_fill(~(x > 0) & (x > -1) | (x == 2), 0.5)", "torch.where(a > 1, x, -x)"],
    *["x * torch.full_like(x, 3) + torch.ones_like(x)", "x.new_tensor(3) * b.expand_as(x) * x"],
    *["x.sin().mul_(2).add_(x)", "x.view(-1).sin().view_as(x)", "x.unsqueeze(1).sin().squeeze(1)"],
]


@pytest.mark.parametrize("source", OPERATORS)
def test_an_operator_has_pytorchs_values_and_slopes_on_its_kinks_too(source):
    module = Written(f"({source}) * a + 0.25 * x").double()
    with fa.use_backend("reference"):
        fused = fa.fuse(module)
        assert is_fused(fused, on_kinks())
        assert_same(fused, module, on_kinks())


FORMULAS = st.recursive(
    st.sampled_from(["x", "(a * x)", "(x - b.exp())"]),
    lambda inner: (
        st.builds("{}({})".format, st.sampled_from(["torch.sin", "F.relu", "F.elu", "abs"]), inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from("+*"), inner)
        | st.builds("torch.where({} > 0.5, {}, 1.5)".format, inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=15)
@given(FORMULAS)
def test_any_formula_of_those_operators_gives_the_same(source):
    module = Written(f"{source} + x / 3").double()
    with fa.use_backend("reference"):
        assert is_fused(fa.fuse(module), on_kinks())
        assert_same(fa.fuse(module), module, on_kinks())


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, through: through(x))
    backward = staticmethod(lambda ctx, grad: (-grad, None))


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.Linear(4, 4), "calls linear"),
        (nn.LayerNorm(4), "calls layer_norm"),
        (nn.Dropout(0.1), "calls dropout"),
        (nn.LazyLinear(3), "not initialised"),
        (Written("x - x.mean()"), "calls mean"),
        (Written("x / x.max()"), "calls max over an axis"),
        (Written("torch.cat([x, x])"), "calls cat"),
        (Written("x.floor()"), "calls floor"),
        (Written("x.div(2, rounding_mode='floor')"), "div with a rounding mode"),
        (Written("x + (x.sin() - x).detach()"), "calls detach"),
        (Written("x if x > 0 else -x"), "values into Python"),
        (Written("x.half().float()"), "rounds torch.float32 to torch.float16"),
        (Written("x.to(torch.int64).float()"), "casts to torch.int64"),
        (Written("x * torch.rand(1)"), "random numbers"),
        (Written("x.flatten()"), "another shape"),
        (Written("x.unsqueeze(0) * x.unsqueeze(-1)"), "different elements"),
        (Written("x * torch.ones(2, 3)"), r"shape \(2, 3\)"),
        (nn.Sequential(*[nn.Tanhshrink()] * 30), "too long"),
        (Written("x ** a"), "would not agree with its pow"),
        (Written("x > 0"), "its output is torch.bool"),
        (Written("(x, x)"), "does not return one tensor"),
        (Written(" + ".join(f"x * (a + {j})" for j in range(9))), "with 9 tensors"),
        (
            Doing(lambda self, x: Reversal.apply(x, torch.sin)),
            "sin under no_grad, or in an autograd",
        ),
        (Doing(lambda self, x: Reversal.apply(x, lambda x: x).sin()), "."),
        (Doing(lambda self, x: x * self.mean.add_(1)), "changes its mean"),
        (
            Doing(lambda self, x: self.mean.add_(1) + x.mean() if self.training else -x).eval(),
            "changes its mean",
        ),
        (Doing(lambda self, x: setattr(self, "calls", self.calls + 1) or -x), "changes its calls"),
        (Doing(lambda self, x: setattr(self, "last", x) or -x), "keeps a tensor"),
        (Doing(lambda self, x: -x if type(x) is torch.Tensor else x.sin()), "not give its output"),
    ],
)
def test_a_refusal_says_why(module, reason):
    with pytest.raises(fa.CannotFuse, match=f"{type(module).__name__} cannot be fused: .*{reason}"):
        fa.fuse(module)
    assert not getattr(module, "calls", 0) + getattr(module, "mean", 0)


def test_a_wrong_translation_is_refused(monkeypatch):
    monkeypatch.setitem(operators.ARITHMETIC, "cosh", lambda input: input.exp() / 2)
    with pytest.raises(fa.CannotFuse, match="would not agree with its mul, cosh"):
        fa.fuse(Written("(0.123 * x).cosh()"))


def test_a_kernel_that_is_wrong_is_never_used(monkeypatch):
    monkeypatch.setattr(kernels, "activate", lambda op, x, table: 1.01 * (0.321 * x).cos())
    module = Written("(0.321 * x).cos()")
    assert not is_fused(fa.fuse(module), on_kinks())
    assert_same(fa.fuse(module), module, on_kinks())


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"module must be an nn\.Module instance"):
        fa.fuse(nn.GELU)
    with pytest.raises(TypeError, match="example must be a tensor"):
        fa.fuse(nn.GELU(), (2, 3))


def test_an_example_serves_where_no_guess_at_the_shape_does():
    module = Written("x.view(-1, 7, 11).tanh().view(x.shape)")
    with pytest.raises(fa.CannotFuse, match="is invalid for input"):
        fa.fuse(module)
    assert is_fused(fa.fuse(module, torch.empty(2, 77)), torch.randn(3, 77))


def test_it_keeps_the_modules_tensors_and_leaves_it_and_the_seed_alone():
    module, state = Snake(), torch.get_rng_state()
    fused = fa.fuse(module)
    assert type(module) is Snake
    assert isinstance(fused, Snake)
    assert fused.alpha is module.alpha
    assert fused.floor is module.floor
    assert module.alpha.grad is None
    assert list(fused.state_dict()) == ["alpha", "floor"]
    assert torch.equal(torch.get_rng_state(), state)
    assert not is_fused(module, torch.randn(2, CHANNELS))
    assert fa.fuse(fused) is fused
    assert fa.fuse(ours := fa.SiLU()) is ours


def test_another_module_of_a_kind_is_not_analysed_again(monkeypatch):
    fa.fuse(Snake(3))
    monkeypatch.setattr(kernels, "Samples", None)
    assert is_fused(fa.fuse(Snake(9)), torch.randn(2, 9))


def test_a_module_on_the_meta_device_is_fused_once_it_is_loaded():
    with torch.device("meta"):
        fused = fa.fuse(Snake())
        assert fused(torch.empty(2, CHANNELS)).is_meta
    fused.load_state_dict(Snake().state_dict(), assign=True)
    assert is_fused(fused, on_kinks(torch.float32))
    assert_same(fused, Snake(), on_kinks(torch.float32))


class Function(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    [lambda x: nn.functional.silu(x.clamp(min=-80)), lambda x: torch.where(x > 0, x, 0)],
    ids=["clamp", "where"],
)
def test_a_guard_against_infinity_or_nan_stays(formula):
    x = torch.tensor([-torch.inf, torch.inf, torch.nan, -90, 0.5], requires_grad=True)
    torch.testing.assert_close(fa.fuse(Function(formula))(x), formula(x), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
def test_functions_of_constants(backend):
    def formula(x):
        roots = torch.full_like(x, 3.0).sqrt() + (x * 0 + 2).sqrt() + (x - x + 1).sigmoid()
        return torch.where(x * 0 + 1 > 0, x.sin() * roots, x)

    x = torch.linspace(-3, 3, 9, device=backend.device, requires_grad=True)
    fused = fa.fuse(Function(formula))
    assert_same(fused, Function(formula), x)
    assert is_fused(fused, x)


def test_parameters_in_a_list():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = nn.ParameterList([torch.tensor(0.3)])

        def forward(self, x):
            return torch.where(x > 0, x, self.slopes[0] * x)

    module, x = Scaled(), torch.linspace(-3, 3, 9, requires_grad=True)
    assert_same(fused := fa.fuse(module), module, x)
    assert is_fused(fused, x)
