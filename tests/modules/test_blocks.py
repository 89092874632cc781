"""FeedForward and GatedFFN: values, gradients, memory and arguments."""

import copy
import itertools
import pickle

import pytest
import torch
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    activation_name,
    assert_follows_layers,
    count_kept_wide,
    expected_kept,
    kept_tensors,
    layer_by_layer,
    make,
    projection_names,
    results,
    tokens,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fourier_act as fa

each_block = pytest.mark.parametrize("kind", BLOCKS)


class Operators(TorchDispatchMode):
    """Records each operator that runs, and its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls.append((str(operator.overloadpacket), arguments))
        return operator(*arguments, **(keywords or {}))

    def products(self):
        return self.named("aten.mm") + self.named("aten.addmm")

    def named(self, name):
        return [arguments for operator, arguments in self.calls if operator == name]


def reseeded(block):
    """The block as a function of x and its parameters, with one mask for all calls."""
    names = [name for name, _ in block.named_parameters()]

    def function(x, *parameters):
        torch.manual_seed(3)
        return torch.func.functional_call(block, dict(zip(names, parameters, strict=True)), x)

    return function


def test_feed_forward_is_its_formula(backend):
    block, x = make(fa.FeedForward, "gelu", backend.device), tokens(backend.device)

    def formula(x):
        return block.fc2(F.gelu(block.fc1(x)))

    torch.testing.assert_close(results(block, x, block), results(formula, x, block))


@pytest.mark.parametrize(
    ("name", "gate"), [("swiglu", F.silu), ("GeGLU", F.gelu), ("reglu", F.relu)]
)
def test_gated_ffn_is_its_formula(backend, name, gate):
    block = fa.make_gated_ffn(name, HIDDEN, WIDE, device=backend.device, dtype=torch.float64)
    x = tokens(backend.device)

    def formula(x):
        return block.down_proj(gate(block.gate_proj(x)) * block.up_proj(x))

    torch.testing.assert_close(results(block, x, block), results(formula, x, block))


@each_block
@pytest.mark.parametrize("activation", ["fourier", "raf", "mpelu", "abs_relu", "maxout"])
def test_each_kind_of_activation_with_dropout(backend, kind, activation):
    block = make(kind, activation, backend.device, dropout=0.25)
    assert_follows_layers(block, tokens(backend.device))


@each_block
def test_every_activation_is_fused(kind):
    for name in sorted(set(fa.ELEMENTWISE_ACTIVATIONS) - {"maxout"}):
        block, x = make(kind, name, dropout=0.25), tokens()
        assert count_kept_wide(block, x) == expected_kept(block), name
        getattr(block, activation_name(block)).eval()  # noise would share the mask's seed
        assert_follows_layers(block, x)


@each_block
def test_channels_on_another_axis_and_row_scaling(backend, kind):
    activations = [
        fa.FourierActivation(channels=5, axis=1),
        fa.get_activation("raf", raf_input_scaling=True),
    ]
    for activation in activations:
        block = make(kind, activation.to(backend.device, torch.float64), backend.device)
        assert_follows_layers(block, tokens(backend.device))


@each_block
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (2, 1, 4)])
def test_shapes(backend, kind, shape):
    block = make(kind, "prelu", backend.device, dropout=0.5)
    assert_follows_layers(block, tokens(backend.device, shape))


@each_block
def test_strided_input_and_upstream_gradient(kind):
    block = make(kind, dropout=0.5)
    x = torch.randn(2 * HIDDEN, 4, 3, dtype=torch.float64, requires_grad=True)
    for finish in (torch.sum, lambda output: output.permute(2, 0, 1).contiguous()):

        def run(function, finish=finish):
            return results(lambda x: finish(function(x[::2].permute(2, 1, 0))), x, block)

        torch.testing.assert_close(run(block), run(lambda x: layer_by_layer(block, x)))


@each_block
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_output_may_be_changed_in_place(kind, dropout):
    block, x = make(kind, dropout=dropout), tokens()
    expected = results(lambda x: block(x) + x, x, block)
    torch.testing.assert_close(results(lambda x: block(x).add_(x), x, block), expected)


@each_block
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_keeps_one_wide_tensor_or_two_when_gated(backend, kind, dropout):
    block, x = make(kind, "fourier", backend.device, dropout=dropout), tokens(backend.device)
    assert count_kept_wide(block, x) == expected_kept(block)
    assert sum(tensor.numel() == x.numel() for tensor in kept_tensors(block, x)) == 1


@each_block
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_gives_the_same_and_keeps_nothing(kind, mode):
    block, x = make(kind, "eelu", dropout=0.3), tokens()
    expected = results(block, x, block)[0]
    with mode():
        torch.manual_seed(1)
        assert torch.equal(block(x), expected)
        assert not kept_tensors(block, x)


@each_block
def test_any_subset_may_be_frozen(kind):
    block, x = make(kind, "prelu", dropout=0.25), tokens()
    tensors = [x, *block.parameters()]
    expected = results(lambda x: layer_by_layer(block, x), x, block)[1:]
    for trained in itertools.product([False, True], repeat=len(tensors)):
        if any(trained):
            for tensor, flag in zip(tensors, trained, strict=True):
                tensor.requires_grad_(flag)
            wanted = list(itertools.compress(expected, trained))
            torch.testing.assert_close(results(block, x, block)[1:], wanted)


@each_block
def test_frozen_weights_cost_nothing(kind):
    block, x = make(kind, "fourier").requires_grad_(False), tokens()
    assert not any(tensor.numel() == x.numel() for tensor in kept_tensors(block, x))
    output = block(x)
    with Operators() as operators:
        output.backward(torch.ones_like(output))
    assert len(operators.products()) == len(projection_names(block))
    ((*_, wanted),) = [call[:6] for call in operators.named("fourier_act.backward")]
    assert wanted == [True, False, kind is fa.GatedFFN, False, False, False]


@each_block
def test_backward_is_the_products_and_one_pass(kind):
    block, x = make(kind, "fourier"), tokens()
    output = block(x)
    with Operators() as operators:
        output.backward(torch.ones_like(output))
    assert len(operators.products()) == 2 * len(projection_names(block))
    assert len(operators.named("fourier_act.backward")) == 1
    assert [call[0].shape[-1] for call in operators.named("aten.sum")] == [HIDDEN]


@each_block
def test_weight_gradients_are_adopted_without_a_copy(kind):
    block = make(kind)
    weight = getattr(block, projection_names(block)[-1]).weight
    addresses = []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    block(tokens()).sum().backward()
    assert addresses == [weight.grad.data_ptr()]


@each_block
def test_retain_graph(backend, kind):
    block, x = make(kind, "fourier", backend.device, dropout=0.25), tokens(backend.device)
    output = block(x)
    upstream = torch.randn_like(output)
    untouched = upstream.clone()
    inputs = [x, *block.parameters()]
    first = torch.autograd.grad(output, inputs, upstream, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, upstream), first, rtol=0, atol=0)
    assert torch.equal(upstream, untouched)


@each_block
@pytest.mark.parametrize("activation", ["fourier", "eelu", "abs_relu"])
def test_gradcheck_and_gradgradcheck(kind, activation):
    block = kind(2, 3, activation, bias=True, dropout=0.25, dtype=torch.float64)
    inputs = [torch.randn(4, 2, dtype=torch.float64, requires_grad=True), *block.parameters()]
    assert torch.autograd.gradcheck(reseeded(block), inputs)
    assert torch.autograd.gradgradcheck(reseeded(block), inputs, fast_mode=True)


@each_block
@pytest.mark.parametrize("only_biases", [False, True])
def test_third_derivatives_reach_the_biases(kind, only_biases):
    block, x = make(kind, "fourier", dropout=0.25), tokens().requires_grad_(not only_biases)
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(name.endswith("bias") or not only_biases)
    inputs = [tensor for tensor in (x, *block.parameters()) if tensor.requires_grad]

    def third(function):
        torch.manual_seed(1)
        found = [function(x)]
        for _ in range(3):
            loss = sum(tensor.square().mean() for tensor in found)
            found = torch.autograd.grad(loss, inputs, create_graph=True)
        return found

    torch.testing.assert_close(third(block), third(lambda x: layer_by_layer(block, x)))


@each_block
def test_batched_gradients(kind):
    block = make(kind, "fourier", dropout=0.25)
    inputs = (tokens(shape=(2,)), *block.parameters())
    looped, batched = (
        torch.autograd.functional.jacobian(reseeded(block), inputs, vectorize=vectorize)
        for vectorize in (False, True)
    )
    torch.testing.assert_close(batched, looped)


@each_block
def test_torch_func(kind):
    block, x = make(kind, "fourier", dropout=0.25), tokens()
    function, parameters = reseeded(block), tuple(block.parameters())

    def loss(parameters, x):
        return function(x, *parameters).square().sum()

    expected = torch.autograd.grad(loss(parameters, x), (*parameters, x))
    torch.testing.assert_close(torch.func.grad(loss)(parameters, x), expected[:-1])
    _, slope = torch.func.jvp(lambda x: loss(parameters, x), (x,), (torch.ones_like(x),))
    torch.testing.assert_close(slope, expected[-1].sum())

    block.eval()
    per_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    first = torch.autograd.grad(loss(parameters, x[0]), parameters)
    torch.testing.assert_close([grad[0] for grad in per_sample], list(first))


@each_block
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_as_accurate_as_the_layers(backend, kind, dtype, autocast):
    exact = make(kind, "fourier", backend.device, dropout=0.25).to(dtype).double()
    x = tokens(backend.device, (64,), dtype)
    expected = results(exact, x.double(), exact)
    block = copy.deepcopy(exact).to(torch.float32 if autocast else dtype)
    x = x.float() if autocast else x

    def run(function):
        cast = torch.autocast(backend.device.type, dtype, enabled=autocast)
        return results(cast(function), x, block)

    found, theirs = run(block), run(lambda x: layer_by_layer(block, x))
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in theirs]
    assert found[0].dtype == dtype
    for ours, peer, truth in zip(found, theirs, expected, strict=True):
        rounding = torch.finfo(dtype).eps * truth.norm()
        assert (ours - truth).norm() <= 2 * (peer - truth).norm() + rounding


@each_block
def test_autocast_keeps_no_more_and_leaves_float64_alone(kind):
    block = make(kind, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert count_kept_wide(block, tokens(dtype=torch.float32)) == expected_kept(block)
        assert_follows_layers(make(kind), tokens())


@each_block
def test_backward_under_an_autocast_that_forward_lacked(kind):
    block, x = make(kind, dtype=torch.float32), tokens(dtype=torch.float32)
    (expected,) = torch.autograd.grad(block(x).sum(), x)
    loss = block(x).sum()
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = torch.autograd.grad(loss, x)
    assert (found - expected).norm() < 0.02 * expected.norm()


def save_products():
    def policy(context, operator, *arguments, **keywords):
        saved = operator is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@each_block
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": save_products},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_replays_the_mask_and_the_noise(backend, kind, options):
    block, x = make(kind, "eelu", backend.device, dropout=0.5), tokens(backend.device)

    def run(function):
        torch.manual_seed(1)
        output = function(x)
        output.square().sum().backward()
        found = [output, x.grad, *[parameter.grad for parameter in block.parameters()]]
        x.grad = None
        block.zero_grad()
        return found

    torch.testing.assert_close(run(lambda x: checkpoint(block, x, **options)), run(block))


def test_one_curve_serves_several_blocks():
    curve = fa.FourierActivation(dtype=torch.float64)
    model = nn.Sequential(make(fa.FeedForward, curve), make(fa.GatedFFN, curve))
    assert fa.activation_parameters(model) == [curve.coefficients]
    x = tokens()
    expected = results(lambda x: layer_by_layer(model[1], layer_by_layer(model[0], x)), x, model)
    torch.testing.assert_close(results(model, x, model), expected)


def test_state_dict_is_that_of_timm():
    theirs = pytest.importorskip("timm.layers").Mlp(HIDDEN, WIDE)
    ours, x = fa.FeedForward(HIDDEN, WIDE, "gelu"), tokens(dtype=torch.float32)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.slow
def test_state_dict_is_that_of_llama():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=HIDDEN, intermediate_size=WIDE, num_attention_heads=1)
    theirs, ours, x = llama.LlamaMLP(config), fa.GatedFFN(HIDDEN, WIDE), tokens(dtype=torch.float32)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


@each_block
def test_copies(kind):
    block, x = make(kind, "raf"), tokens()
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert torch.equal(twin(x), block(x))


@each_block
@pytest.mark.parametrize("factory", [None, nn.Linear])
def test_device_and_dtype(kind, factory):
    block = make(kind, "prelu", "meta", dtype=torch.bfloat16, proj_factory=factory, dropout=0.1)
    for name, parameter in block.named_parameters():
        assert parameter.is_meta
        assert parameter.dtype == (torch.float32 if name.startswith("act") else torch.bfloat16)
    assert getattr(block, activation_name(block)).weight.shape == (WIDE,)
    x = tokens("meta", dtype=torch.bfloat16)
    assert [tensor.shape for tensor in results(block, x, block)[:2]] == [x.shape, x.shape]


@each_block
@pytest.mark.parametrize(
    ("argument", "value", "error", "message"),
    [
        ("hidden_size", 0, ValueError, "hidden_size must be at least 1"),
        ("intermediate_size", 8 / 3, TypeError, "intermediate_size must be an integer"),
        ("activation", "gleu", ValueError, "gelu"),
        ("activation", "swiglu", ValueError, "get_ffn"),
        ("activation", nn.GELU, TypeError, "activation must be a name or a module instance"),
        ("bias", 0.1, TypeError, "bias must be True or False"),
        ("dropout", 1.5, ValueError, "dropout must be from 0 to 1"),
        ("dropout", float("nan"), ValueError, "dropout must be from 0 to 1"),
        ("dropout", "0.1", TypeError, "dropout must be a number"),
        ("proj_factory", nn.Identity(), TypeError, "proj_factory must be a class or function"),
        ("proj_factory", lambda *sizes: None, TypeError, "proj_factory must return a module"),
        ("dtype", torch.int32, TypeError, "dtype must be float16"),
    ],
)
def test_bad_arguments(kind, argument, value, error, message):
    with pytest.raises(error, match=message):
        kind(**{"hidden_size": HIDDEN, "intermediate_size": WIDE, argument: value})


def test_bad_gated_name():
    with pytest.raises(ValueError, match="name must be one of swiglu, geglu, reglu, got 'silu'"):
        fa.make_gated_ffn("silu", HIDDEN, WIDE)


@each_block
@pytest.mark.parametrize("activation", ["silu", nn.SiLU()], ids=["ours", "foreign"])
def test_bad_input(kind, activation):
    block = kind(HIDDEN, WIDE, activation)
    with pytest.raises(TypeError, match="x must be float16"):
        block(torch.ones(2, HIDDEN, dtype=torch.int64))
    with pytest.raises(ValueError, match=f"x must have {HIDDEN} channels"):
        block(torch.ones(2, WIDE))
    with pytest.raises(ValueError, match="x must be on the block's device"):
        block(torch.ones(2, HIDDEN, device="meta"))
