"""Activations that users define with the public decorator."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import fourier_act as fa
from fourier_act.catalogue.definition import Centering
from fourier_act.codegen.derive import derive

where, exp = fa.primitives.where, fa.primitives.exp


@fa.activation(alpha=fa.Learnable(1.0, above=0))
def snake(x, alpha):
    """x + sin^2(alpha x) / alpha."""
    return x + fa.primitives.sin(alpha * x) ** 2 / alpha


@pytest.mark.slow
@pytest.mark.parametrize("channels", [None, 5])
def test_snake_runs_fused_with_its_gradients(backend, channels):
    module = snake.module(channels, device=backend.device)
    nn.init.uniform_(module.alpha, 0.5, 2)
    x = torch.randn(7, 5, device=backend.device, requires_grad=True)
    grad = torch.randn_like(x)
    exact = x.double() + torch.sin(module.alpha.double() * x) ** 2 / module.alpha.double()
    gradients = torch.autograd.grad(exact, (x, module.alpha), grad.double())
    for y in (module(x), snake(x, module.alpha)):
        torch.testing.assert_close(y, exact.float())
        torch.testing.assert_close(torch.autograd.grad(y, (x, module.alpha), grad), gradients)


def test_snake_can_be_a_gate(backend):
    gate, up = torch.randn(2, 3, 8, device=backend.device)
    y = fa.functional.gated(gate, up, snake.module(device=backend.device))
    torch.testing.assert_close(y, (gate + gate.sin() ** 2) * up)


def test_the_class_is_like_a_built_in_one():
    module = snake.module(768, alpha=2)
    assert repr(module) == "Snake(channels=768, axis=-1)"
    assert module.alpha.tolist() == [2] * 768
    assert "sin^2" in snake.module.__doc__
    assert fa.activation_parameters(fa.FeedForward(4, 768, module)) == [module.alpha]
    with pytest.raises(ValueError, match="alpha must be above 0"):
        snake.module(alpha=0)


def test_it_survives_saving():
    module, file = snake.module(3, alpha=2), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(module))):
        assert type(twin) is snake.module
        assert twin.alpha.tolist() == [2, 2, 2]


def test_it_compiles_in_one_graph():
    module, x = snake.module(3), torch.randn(2, 3)
    compiled = torch.compile(lambda x: snake(module(x), 2.0), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), snake(module(x), 2.0))


@pytest.fixture
def plain():
    """Saves compiling a kernel where the kernel is not what is tested."""
    with fa.use_backend("reference"):
        yield


def test_a_local_formula_takes_arguments_in_its_own_order_and_can_be_copied(plain):
    @fa.activation("Line", shift=fa.Learnable(1.0), scale=2.0)
    def line(value, scale, shift):
        return scale * value + shift

    x = torch.tensor(10.0)
    assert (line(x), line(x, 3, 4)) == (21, 34)
    twin = copy.deepcopy(line.module(scale=5))
    assert (repr(twin), twin(x)) == ("Line(scale=5.0)", 51)


def test_formulas_of_one_name_stay_apart(plain):
    def named_relu(factor):
        @fa.activation()
        def relu(x):
            return factor * x

        return relu

    doubling, tripling, x = named_relu(2), named_relu(3), torch.tensor(-1.0)
    assert (doubling(x), tripling(x), fa.functional.relu(x)) == (-2, -3, 0)


def test_negative_part_keeps_an_overflow_out_of_the_gradient(plain):
    @fa.activation()
    def guarded(x):
        return where(x > 0, x, exp(fa.primitives.negative_part(x)))

    x = torch.tensor([1000.0, -1.0], requires_grad=True)
    guarded(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([1, math.exp(-1)])


def test_noise_without_parameters_follows_the_module(plain):
    @fa.activation()
    def jitter(x, noise):
        return x if noise is None else x + noise.per_element

    module, x = jitter.module(), torch.zeros(1000)
    assert module(x).mean().item() == pytest.approx(0.5, abs=0.05)
    assert module.to("meta")(x.to("meta")).is_meta
    assert not module.state_dict()
    assert torch.equal(module.eval()(x), x)


def test_a_formula_that_centres_rows_has_shared_parameters():
    centred = fa.activation(share=Centering(1.0), a=fa.Learnable(1.0))(lambda x, a: a * x)
    with pytest.raises(ValueError, match=r"channels: .*shared"):
        centred.module(3)
    with pytest.raises(ValueError, match=r"a: .*shared"):
        centred(torch.zeros(3), torch.ones(3))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x if x > 0 else 0, "cannot branch.*use where"),
        (lambda x: max(x, 0), "cannot branch.*use where"),
        (lambda x: torch.sin(x), "fourier_act.primitives, not with torch"),
        (lambda x: math.sin(x), "fourier_act.primitives, not with torch"),
        (lambda x: x.clamp(0, 1), "cannot use clamp; it has .*exp"),
        (lambda x: x**0.5, "only whole powers"),
        (lambda x: None, "only its arguments and .*numbers, got None"),
        (lambda x: x * math.inf, "finite numbers"),
        (lambda x: x * (x > 0), "a comparison is not a number; use where"),
        (lambda x: x > 0, "a comparison is not a number"),
        (lambda x: where(x, 1, 2), "must be a comparison"),
        (lambda x: 1.0, "must depend on x"),
        (lambda x: x / 0, "divide by zero"),
        (lambda x, alpha: alpha * x, r"takes \['alpha'\] after x"),
    ],
)
def test_a_formula_that_cannot_be_fused_is_refused_at_once(formula, message):
    with pytest.raises(TypeError, match=message):
        fa.activation()(formula)


@pytest.mark.parametrize(
    ("define", "error", "message"),
    [
        (lambda: fa.activation(lambda x: x), TypeError, "parentheses"),
        (lambda: fa.activation(a=1.0)(lambda x: x), TypeError, r"declares \['a'\]"),
        (lambda: fa.activation(a="1")(lambda x, a: x), TypeError, "a must be a number"),
        (lambda: fa.activation(axis=1.0)(lambda x, axis: x), ValueError, "argument axis"),
        (lambda: fa.activation(x=1.0)(lambda z, x: z), ValueError, "argument x"),
        (lambda: fa.activation(half=1.0)(lambda x, half: x).module, ValueError, "argument half"),
    ],
)
def test_a_bad_declaration_is_refused(define, error, message):
    with pytest.raises(error, match=message):
        define()


class Settings:
    gain = 2.0


def scaled(x):
    return Settings.gain * x


def test_a_definition_keeps_the_meaning_that_it_had(plain, monkeypatch):
    def define():
        return fa.activation(slope_formula=lambda x: scaled(x) / x)(lambda x: scaled(x))

    first, x = define(), torch.tensor([1.0, -3.0])
    monkeypatch.setattr(Settings, "gain", 5.0)
    second = define()
    for activation, gain in [(first, 2), (second, 5)]:
        exported = torch.export.export(activation.module(), (x,), strict=True).module()
        assert activation(x).tolist() == exported(x).tolist() == [gain, -3 * gain]
        assert derive(activation.definition.functor).derivatives.results == [f"{gain}.0"]


def test_a_definition_does_not_take_over_one_whose_kernel_is_the_same(plain):
    guarded = fa.activation()(lambda x: where(x > 0, x, exp(fa.primitives.negative_part(x))))
    fa.activation()(lambda x: where(x > 0, x, exp(x)))
    assert torch.func.grad(guarded)(torch.tensor(1000.0)) == 1


@pytest.mark.slow
def test_compiled_it_leaks_no_nan_from_a_branch_that_is_not_taken():
    unguarded = fa.activation()(lambda x: where(x > 0, x, exp(x)))
    x = torch.tensor([1000.0, 0.0], requires_grad=True)
    torch.compile(unguarded.module(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [1, 1]
