"""A fused module gives what its original would, whatever happens to it afterwards."""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support.backends import kernel_calls
from support.blocks import kept_tensors
from support.written import CHANNELS, Snake, Written, assert_same, is_fused, results
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import fourier_act as fa

GLOBAL = {"rate": 1.0}
COARSE = {"rtol": 0.03, "atol": 0.1}  # the original rounds after each operator


@pytest.fixture
def x():
    return 2 * torch.randn(3, 4, CHANNELS)


class Swish(nn.Module):
    of_class = 1.0

    def __init__(self):
        super().__init__()
        self.own, self.config, self.inner = 1.5, SimpleNamespace(rates=[1.0]), nn.Sigmoid()

    def forward(self, x, rate=1.0):
        rate *= self.own * self.of_class * self.config.rates[0] * GLOBAL["rate"]
        return x * self.inner((rate if self.training else 2 * rate) * x)


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patch: patch.setattr(module, "own", 3.0),
        lambda module, patch: patch.setattr(Swish, "of_class", 3.0),
        lambda module, patch: module.config.rates.insert(0, 3.0),
        lambda module, patch: patch.setitem(GLOBAL, "rate", 3.0),
        lambda module, patch: module.eval(),
    ],
)
@pytest.mark.parametrize("changed", ["original", "fused"])
def test_it_follows_whatever_the_forward_reads(x, monkeypatch, change, changed):
    module = Swish()
    fused = fa.fuse(module)
    before = fused(x)
    change(module if changed == "original" else fused, monkeypatch)
    assert not torch.allclose(fused(x), before)
    assert is_fused(fused, x)
    assert_same(fused, module, x)


def test_what_can_no_longer_be_fused_runs_as_it_is_written(x):
    module, seen = Swish(), []
    fused = fa.fuse(module)
    torch.testing.assert_close(fused(x, rate=2.0), module(x, 2.0))
    with module.inner.register_forward_hook(lambda _, inputs, y: seen.append(y)):
        fused(x)
    torch.testing.assert_close(seen, [torch.sigmoid(1.5 * x)])
    fused.inner = nn.Softmax(-1)
    assert_same(fused, module, x)


def test_a_mode_that_cannot_be_fused_runs_as_it_is_written(x):
    module = nn.Sequential(Snake(), nn.Dropout(0.5)).eval()
    fused = fa.fuse(module)
    assert is_fused(fused, x)
    outputs = [(torch.manual_seed(1), each.train()(x))[1] for each in (fused, module)]
    assert torch.equal(*outputs)


def test_a_new_number_needs_no_new_kernel(x):
    with fa.use_backend("reference"):
        calls = [fa.fuse(Written(f"torch.sin({w} * x)"))(x.requires_grad_()) for w in (7, 7.5)]
    first, second = (y.grad_fn.call[1] for y in calls)
    assert first.functor == second.functor
    assert (first.constants, second.constants) == ((7,), (7.5,))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module, "logscale", True),
        lambda module: setattr(module, "alpha", nn.Parameter(torch.tensor(0.7))),
        lambda module: setattr(module, "alpha", nn.Parameter(torch.rand(4, 1) + 0.5)),
        lambda module: setattr(module, "floor", torch.tensor(0.5)),
        lambda module: parametrize.register_parametrization(module, "alpha", nn.Softplus()),
        lambda module: prune.l1_unstructured(module, "alpha", 1),
        lambda module: module.requires_grad_(False),
        lambda module: module.double(),
    ],
)
@pytest.mark.parametrize("changed", ["original", "fused"])
def test_it_follows_its_parameters(x, change, changed):
    module, twin = Snake(), Snake()
    fused = fa.fuse(module)
    fused(x)
    for each in (module if changed == "original" else fused, twin):
        torch.manual_seed(0)
        change(each)
    assert is_fused(fused, x)
    assert_same(fused, twin, x)


def test_a_parameter_that_only_chooses_a_branch_gets_no_gradient(x):
    module = Written("torch.where(x > b, x, a * x)")
    with fa.use_backend("reference"):
        assert is_fused(fa.fuse(module), x)
        assert results(fa.fuse(module), x)[-1] is None


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("own", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("source", ["torch.tanh(a * x)", "torch.tanh(b[0] * x)"])
def test_types_are_promoted_as_in_the_original(x, given, own, source):
    module = Written(source).to(own)
    assert is_fused(fa.fuse(module), x.to(given))
    assert_same(fa.fuse(module), module, x.to(given), **COARSE)


@pytest.mark.parametrize(
    ("make", "fuses"),
    [
        (lambda: torch.randn(2, CHANNELS), True),
        (lambda: torch.randn(2, CHANNELS, 3, 4), True),
        (lambda: torch.randn(2, 3, CHANNELS).mT, True),
        (lambda: torch.randn(2, CHANNELS, CHANNELS), True),
        (lambda: torch.randn(2, CHANNELS, 3, 4).to(memory_format=torch.channels_last), False),
        (lambda: torch.randn(2, 1, 3).expand(2, CHANNELS, 3), True),
    ],
)
def test_another_rank_or_layout_gives_the_same(make, fuses):
    from transformers.models.dac.modeling_dac import Snake1d

    module, x = Snake1d(CHANNELS), make()
    nn.init.uniform_(module.alpha, 0.5, 2)
    fused = fa.fuse(module)
    assert is_fused(fused, x) == fuses
    assert fused(x).stride() == module(x).stride()
    assert_same(fused, module, x)


@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (0, CHANNELS)])
def test_an_input_that_broadcasts_or_is_empty_gives_the_same(shape):
    assert_same(fa.fuse(Snake()), Snake(), torch.randn(shape))


def test_other_input_gets_the_originals_result_or_error():
    fused, whole = fa.fuse(Snake()), torch.arange(CHANNELS)
    assert torch.equal(fused(whole), Snake()(whole))
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(torch.randn(2, CHANNELS + 1))


@pytest.mark.parametrize(
    "source",
    [
        "b * F.relu(x, inplace=True) ** 2 + a",
        "F.silu(x, inplace=True)",
        "x.view(-1).relu_().view_as(x)",
    ],
)
def test_an_input_that_the_original_overwrites_is_overwritten(x, source):
    module = Written(source)
    assert is_fused(fa.fuse(module), x)
    assert_same(fa.fuse(module), module, x)


def test_it_keeps_one_tensor_for_backward():
    x = torch.randn(64, CHANNELS, requires_grad=True)
    kept = kept_tensors(fa.fuse(Snake()), x)
    assert sum(each.numel() >= x.numel() for each in kept) == 1


def test_autocast(x):
    module = nn.Sequential(nn.Linear(CHANNELS, CHANNELS), Snake())
    fused = nn.Sequential(module[0], fa.fuse(module[1]))
    with torch.autocast("cpu", torch.bfloat16):
        assert is_fused(fused, x)
        assert fused(x).dtype is torch.float32
        assert_same(fused, module, x, **COARSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_from_the_first_call(x, reentrant):
    module = Written(f"x * torch.sigmoid((a.exp() + 1) * x * 1.0{'* 1' * reentrant})")
    gradients = []
    for each in (fa.fuse(module), module):
        leaf = x.clone().requires_grad_()
        module.zero_grad()
        checkpoint(each, leaf, use_reentrant=reentrant).sum().backward()
        gradients.append((leaf.grad, module.a.grad))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [3, 32768])
def test_inference(mode, rows):
    with mode():
        fused, x = fa.fuse(Snake()), torch.randn(rows, CHANNELS)
        with kernel_calls() as calls:
            torch.testing.assert_close(fused(x), Snake()(x))
    assert len(calls) == (rows > 3)


def test_second_derivatives(x):
    module, x = Snake().double(), x.double().requires_grad_()
    found = []
    for each in (fa.fuse(module), module):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), (x, module.alpha)))
    torch.testing.assert_close(*found)


def test_torch_func(x):
    fused, alpha = fa.fuse(Snake()), {"alpha": torch.rand(CHANNELS) + 1}
    call = torch.func.functional_call
    torch.testing.assert_close(call(fused, alpha, x), call(Snake(), alpha, x))
    torch.testing.assert_close(
        torch.func.jacfwd(fused)(x[0, 0]), torch.func.jacrev(Snake())(x[0, 0])
    )


def test_it_compiles_in_one_graph_and_follows_a_flag_there(x):
    module = Snake()
    compiled = torch.compile(fa.fuse(module), backend="aot_eager", fullgraph=True)
    assert_same(compiled, module, x)
    module.logscale = True
    assert_same(compiled, module, x)


@pytest.mark.parametrize("strict", [False, True])
def test_export_has_standard_operators(x, strict):
    dynamic = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(fa.fuse(Snake()), (x,), dynamic_shapes=dynamic, strict=strict)
    assert "fourier_act" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), Snake()(x))


def test_fx_sees_the_originals_code():
    assert fx.symbolic_trace(fa.fuse(Snake())).code == fx.symbolic_trace(Snake()).code


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(x):
    model = nn.Sequential(fa.fuse(Snake()))
    for made in (torch.jit.trace(model, x), torch.jit.script(model)):
        torch.testing.assert_close(made(x), Snake()(x))


def test_a_copy_is_fused_and_has_its_own_parameters(x):
    fused = fa.fuse(Snake())
    twin = copy.deepcopy(fused)
    twin.logscale = copy.copy(fused).logscale = True
    assert is_fused(twin, x)
    assert twin.alpha is not fused.alpha
    assert_same(fused, Snake(), x)


LOAD = """
import sys, warnings, torch
from support.written import is_fused
import fourier_act.fuser.running
fourier_act.fuser.running.FEW_IN_TRAINING = 0
for module, x, y in torch.load(sys.argv[1], weights_only=False):
    with warnings.catch_warnings(record=True) as caught:
        torch.testing.assert_close(module(x), y)
    print(is_fused(module, x), ["compiler" in str(each.message) for each in caught])
"""


@pytest.mark.slow
def test_a_pickle_opens_in_a_new_process_with_no_compiler(x, tmp_path):
    modules = Snake(), Written("a * torch.exp(-x * x)")
    torch.save([(fa.fuse(each), x, each(x).detach()) for each in modules], tmp_path / "saved.pt")
    changes = {"CXX": "no-such-compiler", "FOURIER_ACT_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", LOAD, tmp_path / "saved.pt"],
        env=os.environ | changes | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["True []", "False [True]"], done.stderr


class Adapted(nn.Linear):
    """A projection that a block has to call."""


@pytest.mark.parametrize("kind", [fa.FeedForward, fa.GatedFFN])
@pytest.mark.parametrize("factory", [None, Adapted])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_takes_it_into_its_own_pass(x, kind, factory, recompute):
    def block(activation):
        torch.manual_seed(0)
        options = {"proj_factory": factory, "recompute": recompute, "dropout": 0.25}
        return kind(CHANNELS, 9, activation, **options).eval()

    def kept_wide(module):
        kept = kept_tensors(module, x.requires_grad_())
        return sum(each.numel() == 3 * 4 * 9 for each in kept)

    fused, plain = block(fa.fuse(Snake(9))), block(Snake(9))
    assert_same(fused, plain, x)
    assert kept_wide(fused) == kept_wide(block(fa.PReLU(9)))
    assert_same(torch.compile(fused, backend="eager", fullgraph=True), plain, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fused, plain, x, **COARSE)
    outputs = [(torch.manual_seed(1), each.train()(x))[1] for each in (fused, plain)]
    torch.testing.assert_close(*outputs)
    torch.compiler.reset()


@pytest.mark.parametrize("packed", [False, True])
def test_as_a_gate_it_is_one_kernel(backend, packed):
    module = Snake().to(backend.device)
    both = torch.randn(3, 2 * CHANNELS, device=backend.device, requires_grad=True)
    gate, up = both.chunk(2, -1)
    y = fa.functional.gated(*([both] if packed else [gate, up]), activation=fa.fuse(module))
    assert type(y.grad_fn).__name__ == "ActivateBackward"
    outputs = y, module(gate) * up
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each.sum(), (both, module.alpha))) for each in outputs]
    )


def test_a_clamped_gate_takes_it(x):
    clamp, both = fa.Clamp(gate_max=0.5, up_limit=1.0), torch.cat([x, 2 * x.flip(0)], -1)
    options = {"clamp": clamp, "interleaved": True}
    found = fa.functional.gated(both, activation=fa.fuse(Snake()), **options)
    assert type(found.grad_fn).__name__ == "ActivateBackward"
    expected = Snake()(both[..., ::2].clamp(max=0.5)) * both[..., 1::2].clamp(-1, 1)
    torch.testing.assert_close(found, expected)


def test_its_parameters_count_as_an_activations():
    block = fa.FeedForward(3, CHANNELS, fa.fuse(Snake()))
    assert fa.activation_parameters(block) == [block.act.alpha]
