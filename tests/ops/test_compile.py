"""torch.compile and its relatives, beyond tests/promises/test_tracing.py and the blocks' tests."""

from contextlib import nullcontext

import pytest
import torch
from support.backends import HAS_GPU, kernel_calls
from support.cases import DEFAULTS, KINDS, pick
from support.graphs import Everything, results, run_page
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fourier_act as fa
from fourier_act.contract.op import Op

on_cpu_kernels = pytest.mark.parametrize("backend", ["cpu"], indirect=True)
FORWARD, BACKWARD = torch.ops.fourier_act.forward.default, torch.ops.fourier_act.backward.default


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Recorder:
    """A compiler backend that lists the operators of each forward and backward graph."""

    def __init__(self):
        self.graphs = []

    def compile(self, model, **options):
        from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
        from torch._dynamo.backends.common import aot_autograd

        def record(graph, inputs):
            self.graphs.append([node.target for node in graph.graph.nodes])
            return make_boxed_func(graph)

        backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
        return torch.compile(model, backend=backend, fullgraph=True, **options)


@pytest.mark.slow
@on_cpu_kernels
def test_one_graph_of_our_operators_serves_every_size(backend):
    model, recorder = Everything(dropout=0.25), Recorder()
    compiled = recorder.compile(model, dynamic=True)
    for shape in [(2, 3), (5, 7), (64, 2), (4, 4)]:
        x = torch.randn(*shape, model.width)
        torch.testing.assert_close(results(compiled, x, model), results(model, x, model))
    forward, backward = recorder.graphs
    assert forward.count(FORWARD) == model.calls
    assert backward.count(BACKWARD) + backward.count(FORWARD) == model.calls
    aten = torch.ops.aten
    assert not {aten.cos.default, aten.sigmoid.default, aten.where.self} & {*forward, *backward}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_convolutional_net_in_channels_last_stops_recompiling(dynamic):
    activations = [case.build(channels=4, axis=1) for case in pick("fourier", "eelu:training")]
    model = nn.Sequential(nn.Conv2d(3, 4, 1), *activations, fa.LeakyReLU(0.2), fa.ELU(0.5))
    recorder = Recorder()
    compiled = recorder.compile(model, dynamic=dynamic)
    for batch in (2, 5, 4, 15, 3):  # from 16 on, PyTorch's convolution compiles again
        x = torch.randn(batch, 3, 6, 7).contiguous(memory_format=torch.channels_last)
        found = results(compiled, x, model)
        torch.testing.assert_close(found, results(model, x, model))
        assert found[0].is_contiguous(memory_format=torch.channels_last)
    # By default PyTorch compiles once for the first size, and once more for all the others.
    assert len(recorder.graphs) == (2 if dynamic else 4)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changed_float_takes_effect(dynamic):
    model = nn.Sequential(fa.ELU(0.5), fa.FourierActivation(omega=0.7), fa.AbsReLU(0.5))
    compiled, x = Recorder().compile(model, dynamic=dynamic), torch.randn(3, 5)
    for value in (0.5, 0.25, 2.0):
        model[0].alpha = model[1].omega = model[2].alpha = value
        torch.testing.assert_close(results(compiled, x, model), results(model, x, model))


def test_layers_that_share_a_curve_share_one_compilation():
    curve, recorder = fa.FourierActivation(), Recorder()
    blocks = [fa.FeedForward(4, 8, curve, dropout=0.1) for _ in range(3)]
    first = recorder.compile(lambda block, x: block(x))
    for block in blocks:
        first(block, torch.randn(2, 4)).sum().backward()
        with torch.no_grad():
            curve.coefficients.add_(0.1)
    assert len(recorder.graphs) == 2


@pytest.mark.slow
@on_cpu_kernels
def test_inductor_with_the_same_random_stream(backend):
    model = nn.Sequential(
        fa.GatedFFN(4, 8, "eelu", dropout=0.25), fa.RationalActivation(version="D"), fa.Maxout(4)
    )
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options={"fallback_random": True})
    for batch, stance in [(3, "default"), (9, "fail_on_recompile")]:
        x = torch.randn(batch, 4)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, x, model), results(model, x, model))


@pytest.mark.parametrize(
    ("op", "shape", "table", "dtype"),
    [
        (Op("maxout"), (3, 2, 5), None, torch.float32),
        (Op("identity", dropout=0.5), (3, 5), None, torch.float16),
        (Op("fourier", (2, 1), (0.0,), axis=0, dropout=0.1), (3, 5), (3, 6), torch.bfloat16),
        (Op("prelu"), (), (1,), torch.float64),
        (Op("prelu"), (0, 5), (5, 1), torch.float32),
    ],
    ids=["maxout", "dropout", "bfloat16", "0-d", "empty"],
)
def test_opcheck(op, shape, table, dtype):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    if table is not None:
        table = torch.rand(table, dtype=torch.promote_types(dtype, torch.float32)).requires_grad_()
    seed = torch.tensor(7) if op.dropout else None
    torch.library.opcheck(FORWARD, (x, table, None, seed, "", *op))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("keep", [False, True])
def test_selective_checkpointing_can_keep_or_recompute_the_operator(keep, compiled):
    def policy(context, operator, *arguments, **keywords):
        if operator is not FORWARD:
            return CheckpointPolicy.PREFER_RECOMPUTE
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.MUST_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def function(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    model = nn.Sequential(fa.FeedForward(4, 8, "fourier", dropout=0.25), fa.EELU(), nn.Linear(4, 4))
    x = torch.randn(3, 4)
    expected = results(model, x, model)
    with kernel_calls() as calls:
        found = results(Recorder().compile(function) if compiled else function, x, model)
    torch.testing.assert_close(found, expected)
    recomputed = sum(call.dx is None for call in calls) - 2
    # The compiler may keep a later result, which makes the first call needless.
    if compiled:
        assert recomputed in ([0] if keep else [1, 2])
    else:  # Under a checkpoint, a block's backward rebuilds its value in a pass of its own.
        assert recomputed == (1 if keep else 3)


@pytest.mark.slow
@on_cpu_kernels
def test_compiled_autograd_after_an_eager_forward(backend):
    model = nn.Sequential(
        fa.FeedForward(4, 8, "fourier"), fa.GatedFFN(4, 8, dropout=0.5), fa.PELU()
    )
    x, recorder = torch.randn(3, 4), Recorder()
    gradients = []
    for context in (nullcontext(), torch._dynamo.compiled_autograd._enable(recorder.compile)):
        torch.manual_seed(1)
        model.zero_grad()
        total = model(x).square().sum()
        with context:
            total.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert recorder.graphs[0].count(BACKWARD) == 3


@pytest.fixture(scope="module")
def everything():
    return Everything().double().eval()


def test_forward_mode_and_jvp_agree_with_the_fused_backward(everything):
    x, dx = torch.randn(2, 3, everything.width, dtype=torch.float64)
    parameters = dict(everything.named_parameters())
    steps = {name: torch.randn_like(value) for name, value in parameters.items()}

    def call(x, parameters):
        return torch.func.functional_call(everything, parameters, x)

    value, tangent = torch.func.jvp(call, (x, parameters), (dx, steps))
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(parameters[name], steps[name]) for name in steps}
        dual = forward_ad.unpack_dual(call(forward_ad.make_dual(x, dx), duals))
    torch.testing.assert_close(tuple(dual), (everything(x), tangent))
    torch.testing.assert_close(value, dual.primal)

    outputs = everything(x.requires_grad_())
    for output, along in zip(outputs.unbind(), tangent, strict=True):
        weights = torch.randn_like(output)
        leaves = [x, *parameters.values()]
        found = torch.autograd.grad(output, leaves, weights, retain_graph=True, allow_unused=True)
        pairs = zip(found, [dx, *steps.values()], strict=True)
        total = sum((gradient * step).sum() for gradient, step in pairs if gradient is not None)
        torch.testing.assert_close((along * weights).sum(), total)


def test_per_sample_gradients_of_everything(everything):
    def loss(parameters, sample):
        return torch.func.functional_call(everything, parameters, sample).square().sum()

    x = torch.randn(2, 3, everything.width, dtype=torch.float64)
    parameters = dict(everything.named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    for index, sample in enumerate(x):
        expected = torch.autograd.grad(loss(parameters, sample), list(parameters.values()))
        torch.testing.assert_close([each[index] for each in found.values()], list(expected))


def test_an_ensemble_of_curves_under_vmap():
    blocks = [fa.GatedFFN(4, 8, fa.FourierActivation(init=init)) for init in ("gelu", "tanh")]
    state, x = torch.func.stack_module_state(blocks), torch.randn(3, 4)
    found = torch.vmap(lambda state: torch.func.functional_call(blocks[0], state, x))(state)
    torch.testing.assert_close(found, torch.stack([block(x) for block in blocks]))


@pytest.mark.parametrize("name", ["dropout", "eelu", "raf"])
def test_vmap_follows_its_randomness_setting(name):
    module = {
        "dropout": lambda: fa.FeedForward(8, 32, dropout=0.5),
        "eelu": fa.EELU,
        "raf": lambda: fa.RationalActivation(version="D"),
    }[name]()
    x = torch.ones(2, 8)
    assert torch.equal(*torch.vmap(module, randomness="same")(x))
    assert not torch.equal(*torch.vmap(module, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(module)(x)


def test_torch_func_inside_a_compiled_function():
    curve, x = fa.FourierActivation(), torch.randn(3, 4)
    slopes = torch.vmap(torch.func.grad(lambda row: curve(row).sum()))
    torch.testing.assert_close(Recorder().compile(slopes)(x), slopes(x))


@on_cpu_kernels
def test_fx_traces_everything_and_stays_fused(backend):
    model = Everything().eval()
    traced, x = torch.fx.symbolic_trace(model), torch.randn(2, 3, model.width)
    torch.testing.assert_close(results(traced, x, model), results(model, x, model))


def test_fx_leaves_training_noise_fresh():
    for module in (fa.EELU(), fa.RationalActivation(version="D")):
        traced, x = torch.fx.symbolic_trace(nn.Sequential(module)), torch.ones(4)
        with kernel_calls() as calls:
            traced(x), traced(x)
        assert not torch.equal(calls[0].table, calls[1].table)


def nest(pieces, layout):
    return torch.nested.as_nested_tensor(list(pieces), layout=layout)


each_layout = pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
quiet_prototype = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@on_cpu_kernels
@each_layout
@quiet_prototype
def test_nested_tensors_run_fused(backend, layout):
    modules = [case.build(channels=4) for case in DEFAULTS + pick("raf:scaled")]
    modules += [fa.PReLU(channels=4, axis=2), fa.FeedForward(4, 8, "pelu"), fa.GatedFFN(4, 8)]
    for module in [*modules, fa.Maxout(4)]:
        pieces = [torch.randn(length, 4, requires_grad=True) for length in (3, 1, 5)]
        outputs = module(nest(pieces, layout)).unbind()
        expected = [module(piece[None])[0] for piece in pieces]
        leaves = [*pieces, *module.parameters()]
        found, expected = (
            [*each, *torch.autograd.grad(sum(y.square().sum() for y in each), leaves)]
            for each in (outputs, expected)
        )
        torch.testing.assert_close(found, expected)


@each_layout
@quiet_prototype
def test_a_nested_gate(layout):
    gate = nest([torch.randn(3, 4), torch.randn(2, 4)], layout)
    output = fa.functional.gated(gate, 2 * gate, "mpelu") + gate
    expected = [fa.functional.mpelu(piece) * 2 * piece + piece for piece in gate.unbind()]
    torch.testing.assert_close(list(output.unbind()), expected)
    with pytest.raises(ValueError, match="up must"):
        fa.functional.gated(gate, torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match="channels"):
        fa.PReLU(channels=5, axis=1)(gate)
    with pytest.raises(ValueError, match="axis must"):
        fa.PReLU(channels=2, axis=0)(gate)


@on_cpu_kernels
def test_a_jagged_batch_compiles(backend):
    module, x = fa.MPELU(channels=4), nest([torch.randn(3, 4), torch.randn(2, 4)], torch.jagged)
    torch.testing.assert_close(Recorder().compile(module)(x).values(), module(x.values()))


@on_cpu_kernels
@quiet_prototype
def test_a_transformer_encoder_that_nests_its_padded_input(backend):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    encoder, nested = nn.TransformerEncoder(layer, 2).eval(), []
    curve = fa.FourierActivation(channels=8)
    curve.register_forward_pre_hook(lambda module, inputs: nested.append(inputs[0].is_nested))
    for layer in encoder.layers:
        layer.activation, layer.activation_relu_or_gelu = curve, 0
    x, padding = torch.randn(2, 3, 4), torch.tensor([[0, 0, 0], [0, 0, 1]], dtype=torch.bool)
    with torch.no_grad():
        found = encoder(x, src_key_padding_mask=padding)
    assert nested == [True, True]
    torch.testing.assert_close(found[~padding], encoder(x, src_key_padding_mask=padding)[~padding])


needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
on_gpu_kernels = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)


@needs_gpu
@on_gpu_kernels
def test_a_cuda_graph_replays_with_new_input_and_parameters(backend):
    steady = [case.build("cuda", channels=8) for case in KINDS if not case.training]
    model = nn.Sequential(*steady, fa.Maxout(8, device="cuda"), fa.GatedFFN(8, 8, device="cuda"))
    sample = torch.randn(64, 8, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(nn.Sequential(model), (sample,))
    for _ in range(2):
        x = torch.randn(64, 8, device="cuda")
        torch.testing.assert_close(results(graphed, x, model), results(model, x, model))
        with torch.no_grad():
            for parameter in fa.activation_parameters(model):
                parameter.mul_(0.9)


@needs_gpu
@on_gpu_kernels
def test_reduce_overhead_records_the_kernels_and_draws_fresh_masks(backend):
    from torch._dynamo.utils import counters

    counters.clear()
    block = fa.FeedForward(8, 64, "fourier", dropout=0.5, device="cuda")
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    x, outputs = torch.randn(64, 8, device="cuda"), []
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        outputs.append(results(compiled, x, block, seed=None)[0].clone())
    assert not torch.equal(outputs[-2], outputs[-1])
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.slow
@quiet_prototype
def test_the_examples_run():
    run_page("compiling.md", without="torch.export and ONNX")
