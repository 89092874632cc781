"""DTensor input and tensor parallelism on two ranks, against one process."""

import itertools
from functools import cache

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.backends import kernel_calls
from support.cases import DEFAULTS, KINDS, pick
from support.graphs import run_page
from support.ranks import assert_same_gradients, assert_same_on_all_ranks, on_each_rank, with_twin
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import fourier_act as fa
from fourier_act.contract.op import MAXOUT, Op
from fourier_act.ops.distributed import full_value
from fourier_act.ops.router import activate

WIDTH, WIDE = 6, 12
# The last axis splits unevenly, and the first leaves one rank with nothing.
SHAPE = (1, 4, 7)
PLACEMENTS = [Replicate(), Partial(), Shard(0), Shard(1), Shard(2)]
STEADY = [case for case in KINDS if not case.training]


@pytest.mark.slow
@pytest.mark.unsampled
def test_on_two_ranks(tmp_path):
    ranks.run_checks(__file__, tmp_path)


@cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def placed(tensor, placement):
    if placement.is_partial():
        local = tensor.detach() * (3, -2)[dist.get_rank()]
        return DTensor.from_local(local, line(), [placement]).requires_grad_()
    return distribute_tensor(tensor.detach(), line(), [placement]).requires_grad_()


def assert_as_in_one_process(function, twin, tensors, placements):
    inputs = [placed(tensor, p) for tensor, p in zip(tensors, placements, strict=True)]
    leaves = [full_value(tensor).detach().requires_grad_() for tensor in inputs]
    output, expected = function(*inputs), twin(*leaves)
    grad = torch.randn_like(expected)
    output.full_tensor().backward(grad)
    expected.backward(grad)
    torch.testing.assert_close(
        [output.full_tensor(), *[tensor.grad.full_tensor() for tensor in inputs]],
        [expected, *[leaf.grad for leaf in leaves]],
    )
    if isinstance(function, nn.Module):
        assert_same_gradients(function, twin)
    return output


def check_every_activation_runs_fused_on_its_shard():
    for case in DEFAULTS:
        module, twin = with_twin(case.build(channels=SHAPE[-1]))
        distribute_module(module, line())
        with kernel_calls() as calls:
            assert_as_in_one_process(module, twin, [torch.randn(SHAPE)], [Shard(1)])
        assert [call.x.shape[1] for call in calls] == [2, 4, 2, 4], case


def check_each_placement_of_input_and_parameters():
    cases = STEADY + pick("fourier:K=2,learned_omega")
    for case, placement, channels, kept_as in itertools.product(
        cases, PLACEMENTS, (None, SHAPE[-1]), (None, Replicate(), Shard(0))
    ):
        if (channels and not case.has_channels) or (kept_as is not None and not case.learnable):
            continue
        module, twin = with_twin(case.build(dtype=torch.float64, channels=channels))
        for name, parameter in list(module.named_parameters()) if kept_as is not None else []:
            setattr(module, name, nn.Parameter(placed(parameter, kept_as)))
        x = torch.randn(SHAPE, dtype=torch.float64)
        output = assert_as_in_one_process(module, twin, [x], [placement])
        assert output.placements == (Replicate() if placement.is_partial() else placement,)


def check_channels_last_and_a_channel_axis_in_the_middle():
    x = torch.randn(2, 5, 3, 4).contiguous(memory_format=torch.channels_last)
    module, twin = with_twin(pick("mpelu")[0].build(channels=5, axis=1))
    local = x.chunk(2, 1)[dist.get_rank()].contiguous(memory_format=torch.channels_last)
    output = module(DTensor.from_local(local, line(), [Shard(1)], shape=x.shape, stride=x.stride()))
    assert output.stride() == x.stride()
    assert output.to_local().stride() == local.stride()
    torch.testing.assert_close(output.full_tensor(), twin(x))


def check_gates_whose_halves_are_placed_differently():
    for placements, name in itertools.product(
        itertools.product([Replicate(), Partial(), Shard(1), Shard(2)], repeat=2),
        ("prelu", "abs_relu"),
    ):

        def gate(x, up, name=name):
            return fa.functional.gated(x, up, name)

        assert_as_in_one_process(gate, gate, torch.randn(2, *SHAPE), placements)


def check_maxout_selects_across_shards():
    def select(x):
        return activate(Op(MAXOUT), x)

    for placement in PLACEMENTS:
        assert_as_in_one_process(select, select, [torch.randn(SHAPE)], [placement])


def check_no_collective_is_needed_on_column_shards():
    from torch.distributed.tensor.debug import CommDebugMode

    curve, x = (
        distribute_module(fa.FourierActivation(), line()),
        placed(torch.randn(4, 8), Shard(1)),
    )
    with CommDebugMode() as communication:
        curve(x).to_local().sum().backward()
    assert communication.get_total_counts() == 0
    assert curve.coefficients.grad.placements == (Partial(),)


def check_second_derivatives():
    curve, x = fa.FourierActivation(dtype=torch.float64), torch.randn(4, 6, dtype=torch.float64)
    if torch.__version__ < "2.14":  # in 2.11, to_local() can be differentiated only once
        leaf = placed(x, Shard(1))
        with pytest.raises(RuntimeError, match="drops higher derivatives"):
            torch.autograd.grad(full_value(curve(leaf)).sum(), leaf, create_graph=True)
        return
    found = []
    for leaf in (placed(x, Shard(1)), x.requires_grad_()):
        (slope,) = torch.autograd.grad(full_value(curve(leaf)).sum(), leaf, create_graph=True)
        second = torch.autograd.grad(full_value(slope).square().sum(), [leaf, curve.coefficients])
        found.append([full_value(tensor) for tensor in second])
    torch.testing.assert_close(*found)


def check_pending_collectives_run_fused():
    module, twin = with_twin(fa.FourierActivation())
    x, grad = torch.randn(2, 5)

    def pending(tensor):
        found = collectives.all_reduce(tensor / 2, "sum", dist.group.WORLD)
        assert isinstance(found, collectives.AsyncCollectiveTensor)
        return found

    with kernel_calls() as calls:
        output = module(pending(x))
        output.backward(pending(grad))
    assert len(calls) == 2
    twin(x).backward(grad)
    torch.testing.assert_close(output, twin(x))
    assert_same_gradients(module, twin)


def each_seeding():
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        yield


def check_masks_and_noise_differ_between_shards_and_agree_between_replicas():
    def drop(x):
        return activate(Op("identity", dropout=0.5), x)

    def noisy_function(x):
        return fa.functional.eelu(x, training=True)

    noisy = [drop, noisy_function, fa.EELU(), distribute_module(fa.EELU(channels=64), line())]
    for function in noisy:
        for _ in each_seeding():
            x = placed(torch.ones(4, 64), Replicate())
            output = function(x)
            assert_same_on_all_ranks(output.to_local())
            output.sum().backward()
            torch.testing.assert_close(x.grad.to_local(), output.to_local())
            assert not torch.equal(function(x).to_local(), output.to_local())
            shards = on_each_rank(function(placed(torch.ones(4, 64), Shard(1))).to_local())
            assert not torch.equal(*shards)


def check_a_draw_for_the_whole_call_is_one_on_all_shards():
    x = placed(torch.ones(4, 8), Shard(1))
    raf = distribute_module(fa.RationalActivation(version="D"), line())
    plain = fa.RationalActivation(version="D")
    for module in (raf, plain, fa.EELU(), distribute_module(fa.EELU(), line())):
        for _ in each_seeding():
            with kernel_calls() as calls:
                module(x), module(x)
            assert_same_on_all_ranks(calls[0].table)
            assert not torch.equal(calls[0].table, calls[1].table)


class Network(nn.Module):
    def __init__(self, act, foreign=True, reentrant=None):
        super().__init__()
        self.plain, self.gated = fa.FeedForward(WIDTH, WIDE, act), fa.GatedFFN(WIDTH, WIDE, act)
        self.foreign = nn.Sequential(nn.Linear(WIDTH, WIDE), act, nn.Linear(WIDE, WIDTH))
        self.reentrant = reentrant
        if not foreign:
            del self.foreign

    def forward(self, x):
        for block in self.children():
            if self.reentrant is None:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def parallelized(model, mesh=None, **columns):
    for layer_name, layer in list(model.named_modules()):
        last_name = layer_name.rpartition(".")[2]
        if last_name in ("fc1", "gate_proj", "up_proj", "0"):
            parallelize_module(layer, mesh or line(), ColwiseParallel(**columns))
        elif last_name in ("fc2", "down_proj", "2"):
            parallelize_module(layer, mesh or line(), RowwiseParallel())
    return model


def assert_trains_alike(model, twin, steps=2, **settings):
    optimizers = [
        torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3, **settings) for each in (model, twin)
    ]
    for step in range(steps):
        x = torch.randn(2 + step, 3, WIDTH, requires_grad=True)
        outputs = [each(x) for each in (model, twin)]
        torch.testing.assert_close(outputs[0] + 0, outputs[1])
        for output in outputs:
            output.square().mean().backward()
        assert_same_gradients(model, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for found, expected in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(full_value(found), expected)
        assert_same_on_all_ranks(full_value(found))


def activations():
    yield fa.FourierActivation()
    yield fa.FourierActivation(channels=WIDE, learn_omega=True)
    yield fa.FourierActivation(channels=WIDE, learn_omega=True, trainable=False)
    yield fa.FourierActivation(channels=WIDE).freeze()
    yield fa.FourierActivation(channels=WIDE, base=nn.SiLU())
    yield fa.FourierActivation(base=nn.ELU(inplace=True))
    yield fa.FourierActivation(base=fa.MPELU(WIDE))
    yield fa.RationalActivation(input_scaling=True)
    yield pick("mpelu")[0].build(channels=WIDE)
    yield fa.AbsReLU()


def check_the_default_plan_and_one_call():
    for act in (*activations(), fa.Maxout(WIDE)):
        model, twin = with_twin(Network(act))
        fa.parallelize_activations(fa.parallelize_activations(parallelized(model)))
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        assert_trains_alike(model, twin, foreach=True)


def check_the_blocks_need_only_the_default_plan():
    for act in (*activations(), nn.GELU()):
        model, twin = with_twin(Network(act, foreign=False))
        assert_trains_alike(parallelized(model), twin, steps=1)


def check_a_noisy_rational_stays_one_curve_however_the_ranks_are_seeded():
    raf = fa.RationalActivation(version="D")
    model, x = parallelized(Network(raf, foreign=False)), torch.randn(2, WIDTH)
    torch.manual_seed(dist.get_rank())
    model(x).square().mean().backward()
    gate = placed(torch.ones(4, 8), Shard(1))
    fa.functional.gated(gate, gate, raf).full_tensor().sum().backward()
    for parameter in raf.parameters():
        assert_same_on_all_ranks(parameter.grad)


def check_one_series_on_several_bases():
    from torch.distributed.fsdp import fully_shard

    def network():
        model = Network(curve := fa.FourierActivation(base="gelu", learn_omega=True))
        model.gated.act_fn, model.foreign[1] = curve.on("silu"), curve.on("prelu")
        return with_twin(model)

    model, twin = network()
    assert_trains_alike(fa.parallelize_activations(parallelized(model)), twin)
    model, twin = network()
    for module in (*fa.shard_activations(model, mesh=line()).children(), model):
        fully_shard(module, mesh=line())
    assert_trains_alike(model, twin)
    x = torch.randn(WIDE)
    torch.testing.assert_close(model.foreign[1].freeze()(x), twin.foreign[1](x))


def check_layers_that_return_dtensors_need_nothing_else():
    model, twin = with_twin(Network(fa.FourierActivation()))
    assert_trains_alike(parallelized(model, use_local_output=False), twin)


def check_a_curve_that_also_serves_ordinary_layers():
    model, twin = with_twin(Network(fa.FourierActivation()))
    parallelized(model.foreign)
    assert_trains_alike(fa.parallelize_activations(model), twin)


def check_layers_beside_a_fixed_activation_are_left_alone():
    model, twin = with_twin(Network(fa.Mish()))
    fa.parallelize_activations(parallelized(model))
    assert not isinstance(model.foreign[0](torch.randn(2, WIDTH)), DTensor)
    assert_trains_alike(model, twin, steps=1)


def check_a_patched_transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDE, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    fa.patch(model, "fourier")
    model, twin = with_twin(model)
    plan = {"layers.*.linear1": ColwiseParallel(), "layers.*.linear2": RowwiseParallel()}
    fa.parallelize_activations(parallelize_module(model, line(), plan))
    assert_trains_alike(model, twin)


class Foreign(nn.Module):
    """MLPs that `patch` fuses whole, in part and not at all."""

    def __init__(self, form):
        super().__init__()
        self.fc1, self.up_proj = nn.Linear(WIDTH, WIDE), nn.Linear(WIDTH, WIDE)
        self.act, self.fc2, self.form = nn.GELU(), nn.Linear(WIDE, WIDTH), form
        if form != "gated":
            del self.up_proj

    def forward(self, x):
        hidden = self.act(self.fc1(x) * 2 if self.form == "scaled" else self.fc1(x))
        if self.form == "gated":
            hidden = (hidden * self.up_proj(x)).float()
        return self.fc2(hidden.sin() if self.form == "unfused" else hidden) + x


def check_every_mlp_that_patch_has_seen_needs_only_the_default_plan():
    for form, name in itertools.product(
        ("whole", "scaled", "gated", "unfused"), ("fourier", "abs_relu")
    ):
        fa.patch(model := Foreign(form), name)
        model, twin = with_twin(model)
        parallelized(model)
        with torch.no_grad():
            torch.testing.assert_close(model(x := torch.randn(3, WIDTH)) + 0, twin(x))
        if name == "fourier" and form in ("whole", "unfused"):
            torch.compiler.reset()
            model.compile(fullgraph=True, backend="aot_eager")
        assert_trains_alike(model, twin, steps=1)


def check_a_patched_mlp_with_both_halves_in_one_projection():
    from timm.layers import SwiGLUPacked

    fa.patch(model := SwiGLUPacked(WIDTH, WIDE), "fourier")
    model, twin = with_twin(model)
    with torch.no_grad():  # so that each rank gets its share of both halves
        for parameter in model.fc1.parameters():
            parameter.copy_(
                parameter.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2).clone()
            )
    x = torch.randn(3, WIDTH)
    for each in (parallelized(model), twin):
        each(x).square().sum().backward()
    assert_same_gradients(model.act, twin.act)


def check_checkpointing_and_fused_adam():
    for reentrant in (False, True):
        model, twin = with_twin(Network(fa.FourierActivation(), reentrant=reentrant))
        assert_trains_alike(fa.parallelize_activations(parallelized(model)), twin, fused=True)


def check_beside_fsdp():
    from torch.distributed.fsdp import fully_shard

    for shape in ((1, 2), (2, 1)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        model, twin = with_twin(Network(fa.FourierActivation()))
        fa.parallelize_activations(parallelized(model, mesh["tp"]))
        fa.shard_activations(model, mesh=mesh["dp"])
        for module in (*model.children(), model):
            fully_shard(module, mesh=mesh["dp"])
        assert_trains_alike(model, twin)


def check_a_bfloat16_model_keeps_float32_gradients():
    model, twin = with_twin(fa.FeedForward(WIDTH, WIDE, "fourier").bfloat16())
    fa.parallelize_activations(parallelized(model))
    x = torch.randn(5, WIDTH, dtype=torch.bfloat16)
    for each in (model, twin):
        each(x).sum().backward()
    torch.testing.assert_close(full_value(model.act.coefficients.grad), twin.act.coefficients.grad)


def check_the_blocks_dropout():
    x = torch.randn(64, WIDTH)
    for local in (True, False):
        plain = parallelized(fa.FeedForward(WIDTH, WIDE, dropout=0.5), use_local_output=local)
        gated = parallelized(fa.GatedFFN(WIDTH, WIDE, dropout=0.5), use_local_output=local)
        for _ in each_seeding():
            with kernel_calls() as calls:
                plain(x)
            (call,) = calls
            assert not torch.equal(*on_each_rank(call.output_or_grad == 0))
            output = gated(x)
            assert 0.3 < (output == 0).float().mean() < 0.7
            assert_same_on_all_ranks(output)


def check_dropout_of_a_sequence_parallel_output():
    block = fa.GatedFFN(WIDTH, WIDE, dropout=0.5)
    plan = {"[gu]*_proj": ColwiseParallel(), "down_proj": RowwiseParallel(output_layouts=Shard(0))}
    output = parallelize_module(block, line(), plan)(torch.randn(64, WIDTH))
    assert not torch.equal(*on_each_rank(output == 0))


def check_checkpointing_replays_the_masks():
    for kind, reentrant in itertools.product((fa.FeedForward, fa.GatedFFN), (False, True)):
        block = fa.parallelize_activations(parallelized(kind(WIDTH, WIDE, "eelu", dropout=0.5)))
        x, found = torch.ones(8, WIDTH, requires_grad=True), []
        for call in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):  # noqa: B023
            torch.manual_seed(dist.get_rank())
            call(x).sum().backward()
            found.append(x.grad)
            x.grad = None
        torch.testing.assert_close(*found)


def check_compiled_in_one_graph():
    model, twin = with_twin(Network(fa.FourierActivation()))
    fa.parallelize_activations(parallelized(model)).compile(fullgraph=True, backend="aot_eager")
    assert_trains_alike(model, twin)

    block = parallelized(fa.GatedFFN(WIDTH, WIDE, "mpelu", dropout=0.5))
    compiled, x = torch.compile(block, fullgraph=True, backend="aot_eager"), torch.randn(8, WIDTH)
    torch.manual_seed(dist.get_rank())
    assert_same_on_all_ranks(compiled(x))


def check_a_distributed_curve_is_saved_frozen_and_reset():
    for channels in (None, WIDE):
        model, twin = with_twin(
            fa.FeedForward(WIDTH, WIDE, fa.FourierActivation(channels=channels))
        )
        curve, x = fa.parallelize_activations(parallelized(model)).act, torch.randn(WIDE)
        with torch.no_grad():
            curve.coefficients.mul_(2)
        curve.save(f"curve{channels}.json")
        for copied in (curve.freeze(), fa.FourierActivation.load(f"curve{channels}.json")):
            torch.testing.assert_close(copied(x), 2 * twin.act(x))
        curve.reset_parameters()
        assert torch.equal(full_value(curve.coefficients), twin.act.coefficients)


def check_mistakes_are_loud():
    x = torch.randn(2, WIDTH)
    for act, problem in ((fa.FourierActivation(), "gradient"), (fa.AbsReLU(), "row statistics")):
        with pytest.raises(RuntimeError, match=f"{problem}.*parallelize_activations"):
            parallelized(Network(act))(x)
    with pytest.raises(RuntimeError, match="parallelize_activations"):
        fa.FourierActivation()(2 * placed(x, Shard(1)).to_local().double())
    with pytest.raises(RuntimeError, match="parallelize_activations"):
        torch.compile(parallelized(Network(fa.FourierActivation())).foreign, backend="aot_eager")(x)
    with pytest.raises(TypeError, match="parallelize_activations"):
        distribute_module(fa.PReLU(), line())(x)
    with pytest.raises(RuntimeError, match="after parallelize_module"):
        fa.parallelize_activations(Network(fa.PReLU()))
    with pytest.raises(TypeError, match="up must be a DTensor"):
        fa.functional.gated(placed(x, Shard(0)), x)
    with pytest.raises(ValueError, match="5 channels"):
        fa.PReLU(channels=5)(placed(x, Shard(0)))
    grid = init_device_mesh("cpu", (1, 2))
    with pytest.raises(ValueError, match="device mesh"):
        distribute_module(fa.PReLU(), grid)(placed(x, Shard(0)))


def check_a_part_of_a_local_shard_is_refused_too():
    local = placed(torch.randn(2, WIDE), Shard(1)).requires_grad_().to_local()
    for part in (local.chunk(2, -1)[0], local[:, :2], local.split([2, 4], -1)[1]):
        with pytest.raises(RuntimeError, match="one rank's shard"):
            fa.FourierActivation()(part)


def check_local_shards_are_accepted_where_they_are_right():
    x = placed(torch.randn(2, WIDE), Shard(1))
    coefficients = placed(torch.randn(5), Replicate()).to_local(grad_placements=[Partial()])
    for function in (
        fa.GELU(),
        fa.FourierActivation.pretrained(),
        fa.PReLU(channels=WIDE // 2),
        lambda local: fa.functional.fourier(local, coefficients),
    ):
        assert function(x.to_local()).shape == (2, WIDE // 2)


def check_the_examples():
    run_page("distributed.md", only="Tensor parallelism")
