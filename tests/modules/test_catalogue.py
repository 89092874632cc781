"""The class, the function and the stub that each definition gets."""

import ast
import copy
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE
from fourier_act.codegen.stubs import NAMESAKES, stubs
from fourier_act.modules import namesakes

each_definition = pytest.mark.parametrize("definition", CATALOGUE.values(), ids=list(CATALOGUE))


def moved(definition):
    """Arguments that differ from their defaults and from each other."""
    return {
        name: argument.default + 0.125 * (place + 1)
        for place, (name, argument) in enumerate(definition.arguments.items())
    }


def module_of(definition, channels=None, **arguments):
    if definition.learnable:
        arguments["channels"] = channels
    return getattr(fa, definition.class_name)(**arguments)


@each_definition
def test_class_and_function_pass_every_argument_to_the_formula(definition):
    x, arguments = torch.randn(4, 5, dtype=torch.float64), moved(definition)
    keywords = {name: x.new_tensor(value) for name, value in arguments.items()}
    seen = x - keywords.pop(definition.centering, 0) * x.mean(-1, keepdim=True)
    expected = definition.formula(seen, **keywords, **({"noise": None} if definition.noisy else {}))
    function = getattr(fa.functional, definition.name)
    for channels in (None, 5):
        module = module_of(definition, channels, dtype=torch.float64, **arguments).eval()
        torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(function(x, **arguments), expected)
    torch.testing.assert_close(function(x, *arguments.values()), expected)


@each_definition
def test_modules_survive_saving_and_copying(definition):
    module, x = module_of(definition, 3, **moved(definition)).eval(), torch.randn(2, 3)
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(module)):
        assert type(twin) is type(module)
        assert repr(twin) == repr(module)
        assert torch.equal(twin(x), module(x))


@each_definition
def test_modules_come_back_from_the_meta_device(definition):
    arguments = moved(definition)
    module = module_of(definition, 3, device="meta", inplace=True, **arguments)
    assert module(torch.empty(2, 3, device="meta")).shape == (2, 3)
    module.to_empty(device="cpu").reset_parameters()
    state = {name: value.tolist() for name, value in module.named_parameters()}
    assert state == {name: torch.full((3,), arguments[name]).tolist() for name in state}
    assert tuple(state) == definition.learnable


def test_signatures_and_docstrings_are_real():
    def shown(function):
        signature = inspect.signature(function)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(inspect.Signature(bare))

    placement = "device=None, dtype=None)"
    assert shown(fa.ELU) == f"(alpha=1.0, inplace=False, *, {placement}"
    assert shown(fa.FELU) == (
        f"(channels=None, *, alpha=1.0, axis=-1, trainable=True, inplace=False, {placement}"
    )
    assert shown(fa.functional.relu) == "(x)"
    assert shown(fa.functional.eelu) == (
        "(x, alpha=1.0, beta=1.0, eps=0.1, *, axis=-1, training=False)"
    )
    assert "Li et al." in fa.MPELU.__doc__
    assert "Li et al." in fa.functional.mpelu.__doc__
    with pytest.raises(TypeError, match=r"ELU.__init__.*'slope'"):
        fa.ELU(slope=1)


def test_repr():
    assert repr(fa.SiLU(inplace=True)) == "SiLU()"
    assert repr(fa.LeakyReLU(0.2)) == "LeakyReLU(slope=0.2)"
    assert repr(fa.EELU(8, axis=1).freeze()) == "EELU(channels=8, axis=1, eps=0.1, trainable=False)"


def test_inplace_never_overwrites_the_input():
    x = torch.tensor([-1.0, 2.0])
    assert fa.ReLU(inplace=True)(x).tolist() == [0, 2]
    assert x.tolist() == [-1, 2]


def test_a_shared_parameter_is_itself_the_table():
    module = fa.PReLU()
    assert module.weight.shape == (1,)
    assert module.bind()[1] is module.weight


def test_a_constant_can_be_changed_later():
    module = fa.LeakyReLU()
    module.slope = 0.5
    assert module(torch.tensor(-2.0)) == -1


def test_channels_lie_on_the_chosen_axis():
    x, weight = torch.randn(2, 3, 4), torch.tensor([0.1, 0.2, 0.3])
    module = fa.PReLU(3, axis=1)
    module.load_state_dict({"weight": weight})
    torch.testing.assert_close(module(x), nn.functional.prelu(x, weight))
    torch.testing.assert_close(fa.functional.prelu(x, weight, axis=1), module(x))


@pytest.mark.parametrize("beta", [0.5, torch.tensor(0.5), torch.tensor([0.5]).bfloat16()])
def test_functions_mix_shared_and_per_channel_arguments(beta):
    x, alpha = -torch.rand(4, 3), torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    y = fa.functional.mpelu(x, alpha, beta)
    torch.testing.assert_close(y, alpha * torch.expm1(0.5 * x))
    y.sum().backward()
    torch.testing.assert_close(alpha.grad, torch.expm1(0.5 * x).sum(0))


def test_eelu_is_noisy_only_in_training():
    x = torch.ones(1000)
    torch.manual_seed(1)
    from_module = fa.EELU(eps=0.5)(x)
    torch.manual_seed(1)
    assert torch.equal(fa.functional.eelu(x, eps=0.5, training=True), from_module)
    assert from_module.std() > 0
    assert torch.equal(fa.functional.eelu(x, eps=0.5), x)


def test_freezing_copies_the_curve_into_buffers():
    module, x = fa.MPELU(3), torch.randn(2, 3)
    nn.init.uniform_(module.beta, 1, 2)
    frozen, expected = module.freeze(), module(x)
    nn.init.zeros_(module.beta)
    assert len(list(module.parameters())) == 2
    assert not list(frozen.parameters())
    assert torch.equal(frozen(x), expected)
    fa.MPELU(3, trainable=False).load_state_dict(frozen.state_dict())


def resized_prelu():
    module = fa.PReLU()
    module.weight = nn.Parameter(torch.ones(3))
    return module


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fa.MPELU(1)(X), ValueError, "1 channels on axis -1"),
        (lambda: fa.MPELU(2)(X), ValueError, "2 channels on axis -1"),
        (lambda: fa.MPELU(2, axis=2)(X), ValueError, "axis 2"),
        (lambda: resized_prelu()(X), ValueError, r"weight must have shape \(1,\)"),
        (lambda: fa.PReLU(0), ValueError, "channels must be at least 1"),
        (lambda: fa.PReLU(0.25), TypeError, "channels must be an integer"),
        (lambda: fa.PReLU(trainable="no"), TypeError, "trainable must be True or False"),
        (lambda: fa.PELU(beta=0.1), ValueError, "beta must be above 0.1"),
        (lambda: fa.ELU(True), TypeError, "alpha must be a number"),
        (lambda: fa.ELU(float("nan")), ValueError, "alpha must be finite"),
        (lambda: fa.CELU(1e-50), ValueError, "alpha must fit float32"),
        (lambda: fa.PReLU(weight=-1e39), ValueError, "weight must fit float32"),
        (lambda: fa.functional.celu(X, 0), ValueError, "alpha must be above 0"),
        (lambda: fa.functional.elu(X, torch.ones(1)), TypeError, "alpha must be a number"),
        (lambda: fa.functional.prelu(X.long()), TypeError, "x must be float"),
        (lambda: fa.functional.prelu([1.0]), TypeError, "x must be a tensor"),
        (lambda: fa.functional.prelu(X, torch.ones(3).long()), TypeError, "weight must be float"),
        (lambda: fa.functional.prelu(X, torch.ones(2)), ValueError, "weight must hold.* 3 chan"),
        (lambda: fa.functional.prelu(X, torch.ones(1, 3)), ValueError, "weight must hold"),
        (lambda: fa.functional.prelu(X, torch.ones(3), axis=-3), ValueError, "axis -3"),
        (lambda: fa.functional.prelu(X, X[0].to("meta")), ValueError, "weight must be on"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Mixed(nn.Module):
    """One of each way in which a module or a function binds its arguments."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            fa.SiLU(), fa.ELU(0.5), fa.PReLU(), fa.MPELU(3), fa.AbsReLU(), fa.EELU(3)
        )
        self.alpha = nn.Parameter(torch.rand(3))

    def forward(self, x):
        x = fa.functional.mpelu(fa.functional.tanh(self.layers(x)) - 1, self.alpha, 2.0)
        return fa.functional.eelu(fa.functional.abs_relu(x, 0.5), training=True)


@pytest.mark.parametrize(
    "trace",
    [lambda model: torch.compile(model, backend="eager", fullgraph=True), torch.fx.symbolic_trace],
    ids=["compile", "fx"],
)
def test_modules_and_functions_trace(trace):
    model, x = Mixed(), torch.randn(4, 3)
    outputs = []
    for runner in (model, trace(model)):
        torch.manual_seed(1)
        outputs.append(runner(x))
    torch.testing.assert_close(*outputs)


def test_compiled_code_follows_a_changed_constant():
    module, x = fa.LeakyReLU(), torch.tensor([-1.0])
    run_module = torch.compile(module, backend="eager", fullgraph=True)
    run_function = torch.compile(fa.functional.leaky_relu, backend="eager", fullgraph=True)
    for slope in (0.5, 0.25, 0.125):
        module.slope = slope
        assert run_module(x) == run_function(x, slope) == -slope


def test_stubs_declare_what_runs():
    def parameters(node):
        return [argument.arg for argument in node.args.args + node.args.kwonlyargs]

    declared = {}
    for path, text in stubs().items():
        assert Path(fa.__path__[0]).parent.joinpath(path).with_suffix(".py").is_file()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                declared[getattr(fa.functional, node.name)] = parameters(node)
            elif isinstance(node, ast.ClassDef):
                constructor = next(n for n in node.body if isinstance(n, ast.FunctionDef))
                declared[getattr(fa, node.name)] = parameters(constructor)[1:]
    assert sorted(NAMESAKES) == namesakes.__all__
    assert len(declared) + len(NAMESAKES) == 2 * len(CATALOGUE)
    for member, names in declared.items():
        assert list(inspect.signature(member).parameters) == names


def test_a_type_checker_sees_classes_and_functions(tmp_path):
    pytest.importorskip("mypy")
    package = Path(fa.__path__[0])
    files = {
        f"fourier_act/{name}": (package / name).read_text(encoding="utf-8")
        for name in ("__init__.py", "functional.py", "modules/__init__.py")
    }
    files |= stubs()
    files["user.py"] = (
        "import fourier_act as fa\n"
        "fa.MPELU(8, alpha=0.5), fa.functional.elu(..., alpha=0.5), fa.functional.raf\n"
        "fa.MPELU(8, gamma=0.5)\n"
        "fa.functional.elu(..., alpha='big')\n"
    )
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    # Without site-packages, because reading torch's types would take a minute.
    options = ["--strict", "--no-site-packages", "--follow-imports=silent", "user.py"]
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *options], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    errors = [line for line in report.splitlines() if re.match(r"user.py:\d+: error", line)]
    assert [line.split(":")[1] for line in errors] == ["3", "4"], report
    assert 'Unexpected keyword argument "gamma"' in errors[0]
    assert 'incompatible type "str"' in errors[1]
