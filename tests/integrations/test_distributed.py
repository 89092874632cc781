"""DDP and FSDP2 on two ranks, each with half of the batch, against one process with all of it."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.backends import kernel_calls
from support.graphs import run_page
from support.ranks import assert_same_gradients, assert_same_on_all_ranks, with_twin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import fourier_act as fa
from fourier_act.ops.distributed import full_value

WIDTH, WIDE = 6, 10


def test_on_two_ranks(tmp_path):
    ranks.run_checks(__file__, tmp_path)


def test_shard_activations_refuses_to_ignore_the_curve():
    model = Network()
    with pytest.raises(ValueError, match="ignored_params must not"):
        fa.shard_activations(model, ignored_params={model.curve.coefficients})


class Network(nn.Module):
    """Each kind of block, and layers that only call the activation."""

    def __init__(self, activation=None, reentrant=None):
        super().__init__()
        act = fa.FourierActivation(learn_omega=True) if activation is None else activation
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            [
                fa.FeedForward(WIDTH, WIDE, act),
                fa.GatedFFN(WIDTH, WIDE, act),
                nn.Sequential(nn.Linear(WIDTH, WIDE), act, nn.Linear(WIDE, WIDTH)),
                fa.FeedForward(WIDTH, WIDE, "mpelu"),
            ]
        )
        self.reentrant = reentrant

    @property
    def curve(self):
        return self.blocks[0].act

    def forward(self, x):
        x = self.stem(x)
        # FSDP sums a block's input gradients first. With the copies, one process rounds alike.
        for block in self.blocks:
            if self.reentrant is None:
                x = x + block(x.clone())
            else:
                x = x + checkpoint(block, x.clone(), use_reentrant=self.reentrant)
        return x


def my_half(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def loss(model, x):
    return model(x).float().square().mean()


def assert_trains_alike(model, twin, wrapped=None, steps=3):
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3) for each in (model, twin)]
    for _ in range(steps):
        x = torch.randn(4, 3, WIDTH)
        loss(model if wrapped is None else wrapped, my_half(x)).backward()
        loss(twin, x).backward()
        assert_same_gradients(model, twin)
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    for parameter in fa.activation_parameters(model):
        assert_same_on_all_ranks(full_value(parameter))
    assert model.curve is model.blocks[1].act_fn is model.blocks[2][1]


def sharded(model, prepare=fa.shard_activations, **options):
    from torch.distributed.fsdp import fully_shard

    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    prepare(model, **options)
    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return model


def check_ddp_with_and_without_checkpointing():
    for reentrant in (None, False, True):
        model, twin = with_twin(Network(reentrant=reentrant))
        wrapped = nn.parallel.DistributedDataParallel(model, static_graph=bool(reentrant))
        assert_trains_alike(model, twin, wrapped)


def check_ddp_refuses_reentrant_checkpointing_without_a_static_graph():
    wrapped = nn.parallel.DistributedDataParallel(Network(reentrant=True))
    with pytest.raises(RuntimeError, match="ready only once"):
        loss(wrapped, torch.randn(2, WIDTH)).backward()


def check_ddp_with_a_frozen_curve_and_two_forward_passes():
    model, twin = with_twin(Network(fa.FourierActivation.pretrained()))
    options = {} if torch.__version__ >= "2.14" else {"broadcast_buffers": False}
    wrapped, x = nn.parallel.DistributedDataParallel(model, **options), torch.randn(4, WIDTH)
    (loss(wrapped, my_half(x)) + loss(wrapped, my_half(2 * x))).backward()
    (loss(twin, x) + loss(twin, 2 * x)).backward()
    assert_same_gradients(model, twin)


def check_ddp_compiled():
    """With buckets so small that the compiler splits the graph between uses of the curve."""
    model, twin = with_twin(Network())
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3)
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 256):
        assert_trains_alike(model, twin, torch.compile(wrapped, backend="aot_eager"), steps=2)


def check_fsdp_with_and_without_checkpointing():
    for reentrant in (None, False, True):
        model, twin = with_twin(Network(reentrant=reentrant))
        assert_trains_alike(sharded(model), twin)


def check_fsdp_with_each_kind_of_shared_activation():
    for act in (
        fa.RationalActivation(),
        fa.PReLU(),  # one number, so one rank's shard is empty
        fa.FourierActivation(channels=WIDE),
        fa.FourierActivation.pretrained(),
        fa.Maxout(WIDE),
    ):
        model, twin = with_twin(Network(act))
        assert_trains_alike(sharded(model), twin, steps=2)


def check_hybrid_sharding():
    model, twin = with_twin(Network())
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    assert_trains_alike(sharded(model, mesh=mesh), twin, steps=2)


def check_fsdp_leaves_the_blocks_fused():
    model, twin = with_twin(Network())
    calls = []
    for each in (sharded(model), twin):
        with kernel_calls() as made:
            loss(each, torch.randn(2, WIDTH)).backward()
        calls.append([(call.op, call.up is None, call.value is None) for call in made])
    assert calls[0] == calls[1]
    assert len(calls[0]) == 2 * len(model.blocks)


def check_fsdp_accumulates_and_evaluates_between_steps():
    model, twin = with_twin(Network())
    sharded(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(2):
        for last, x in zip((False, True), torch.randn(2, 4, WIDTH), strict=True):
            model.set_requires_gradient_sync(last)
            loss(model, my_half(x)).backward()
            loss(twin, x).backward()
        with torch.no_grad():
            torch.testing.assert_close(model(x), twin(x))
        model.reshard()
        assert_same_gradients(model, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check_fsdp_with_other_passes_between_a_forward_and_its_backward():
    """Each of them frees the gathered curve, which the first backward has to gather again."""
    for reentrant in (None, False, True):
        model, twin = with_twin(Network(fa.FourierActivation(), reentrant))
        x, y = torch.randn(2, 4, WIDTH)
        for each, part in ((sharded(model), my_half), (twin, torch.clone)):
            first = loss(each, part(x))
            with torch.no_grad():
                each(y)
            first.backward()
            first, second = loss(each, part(x)), loss(each, part(y))
            first.backward()
            second.backward()
            if not reentrant:  # with which FSDP gets this wrong for any model
                (loss(each, part(x)) + loss(each, part(y))).backward()
        assert_same_gradients(model, twin)


def check_fsdp_with_a_loss_from_inside_the_model():
    model, twin = with_twin(Network())
    x, hidden = torch.randn(4, WIDTH), []
    for each, part in ((sharded(model), my_half(x)), (twin, x)):
        each.blocks[-1].register_forward_hook(lambda block, inputs, output: hidden.append(output))
        each(part)
        hidden.pop().square().mean().backward()
    assert_same_gradients(model, twin)


def check_fsdp_with_a_blocks_output_changed_in_place():
    class InPlace(Network):
        def forward(self, x):
            for block in self.blocks:
                x = block(x).add_(x)
            return x

    model, twin = with_twin(InPlace())
    for each in (model, twin):
        del each.stem, each.blocks[2:]
    x = torch.randn(4, 3, WIDTH)
    loss(sharded(model), my_half(x)).backward()
    loss(twin, x).backward()
    assert_same_gradients(model, twin)


def check_fsdp_of_each_linear():
    from torch.distributed.fsdp import fully_shard

    def prepare(model, mesh):
        for module in fa.shard_activations(model, mesh=mesh).modules():
            if isinstance(module, nn.Linear):
                fully_shard(module, mesh=mesh)

    model, twin = with_twin(Network())
    assert_trains_alike(sharded(model, prepare), twin, steps=2)


def check_a_patched_transformer():
    def patched():
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDE, dropout=0.0, batch_first=True)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        fa.patch(model, "fourier")
        model.blocks = list(model.layers)
        return model

    x = torch.randn(4, 3, WIDTH)
    for distribute in (nn.parallel.DistributedDataParallel, sharded):
        model, twin = with_twin(patched())
        wrapped = distribute(model)
        wrapped(my_half(x)).sin().mean().backward()
        twin(x).sin().mean().backward()
        assert len(fa.activation_parameters(model)) == 1
        assert_same_gradients(model, twin)


def check_float32_coefficients_in_a_bfloat16_model():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    for engine, reentrant in itertools.product(("ddp", "cast", "policy"), (None, False, True)):
        model, twin = with_twin(Network(reentrant=reentrant))
        twin.bfloat16()
        if engine == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model.bfloat16(), static_graph=True)
        elif engine == "cast":
            wrapped = sharded(model.bfloat16())
        else:
            wrapped = sharded(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
        x = torch.randn(4, 3, WIDTH, dtype=torch.bfloat16)
        loss(wrapped, my_half(x)).backward()
        for half in x.chunk(2):  # as the ranks do, so that both round alike
            (loss(twin, half) / 2).backward()
        found, expected = (
            [full_value(p.grad) for p in fa.activation_parameters(each)] for each in (model, twin)
        )
        assert {gradient.dtype for gradient in found} == {torch.float32}
        torch.testing.assert_close(found, expected)  # to float32's tolerance


def check_fsdp_with_compiled_blocks():
    model, twin = with_twin(Network())
    for block in model.blocks[:2]:
        block.compile(backend="aot_eager")
    assert_trains_alike(sharded(model), twin, steps=2)


def check_fsdp_from_the_meta_device():
    for make in (fa.FourierActivation, fa.RationalActivation, lambda: fa.PELU(channels=WIDE)):
        with torch.device("meta"):
            model = Network(make())
        sharded(model).to_empty(device="cpu")
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        found = {name: full_value(value) for name, value in model.curve.state_dict().items()}
        torch.testing.assert_close(found, dict(make().state_dict()))
        assert loss(model, torch.randn(2, WIDTH)).isfinite()


def trained_a_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    loss(model, torch.randn(2, WIDTH) + dist.get_rank()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def check_distributed_checkpoints():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    model = sharded(Network(fa.FourierActivation(omega=0.7)))
    optimizer = trained_a_step(model)
    saved = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id="checkpoint")

    resumed = sharded(Network(fa.FourierActivation(omega=0.5)))
    fresh = torch.optim.AdamW(resumed.parameters())
    read = dict(zip(saved, states.get_state_dict(resumed, fresh), strict=True))
    dcp.load(read, checkpoint_id="checkpoint")
    states.set_state_dict(
        resumed, fresh, model_state_dict=read["model"], optim_state_dict=read["optimizer"]
    )
    x = torch.randn(2, WIDTH)
    for each, stepper in ((model, optimizer), (resumed, fresh)):
        loss(each, x).backward()
        stepper.step()
    assert resumed.curve.omega == 0.7
    assert torch.equal(full_value(resumed.curve.coefficients), full_value(model.curve.coefficients))

    single = Network(fa.FourierActivation())
    options = states.StateDictOptions(full_state_dict=True)
    single.load_state_dict(states.get_model_state_dict(model, options=options))
    with torch.no_grad():
        torch.testing.assert_close(single(x), model(x))


def check_a_sharded_curve_is_saved_and_frozen_whole():
    model, x = sharded(Network()), torch.randn(7)
    trained_a_step(model)
    expected = fa.functional.fourier(
        x, full_value(model.curve.coefficients), full_value(model.curve.omega)
    )
    model.curve.save("curve.json")
    frozen = model.curve.freeze()
    assert type(frozen) is fa.FourierActivation
    assert not list(frozen.parameters())
    for curve in (frozen, fa.FourierActivation.load("curve.json")):
        torch.testing.assert_close(curve(x), expected)
    assert model.blocks[3].act.freeze().alpha.shape == (WIDE,)
    trained_a_step(model)


def check_fsdp_mistakes_are_loud():
    x = torch.randn(2, WIDTH)
    with pytest.raises(RuntimeError, match="before fully_shard"):
        fa.shard_activations(sharded(Network(fa.GELU()), prepare=lambda model, mesh: None))
    with pytest.raises((AssertionError, RuntimeError, TypeError, ValueError)):  # PyTorch's own
        loss(sharded(Network(), prepare=lambda model, mesh: None), x).backward()
    with pytest.raises(RuntimeError, match=r"fully_shard\(model\)"):
        fa.shard_activations(Network(), mesh=init_device_mesh("cpu", (2,)))(x)
    with pytest.raises(TypeError, match=r"freeze\(\)"):
        sharded(Network()).curve(x)
    with pytest.raises(TypeError, match="model must be"):
        fa.shard_activations([Network()])


def check_a_curve_that_comes_after_ddp_or_fsdp_is_refused():
    from torch.distributed.fsdp import fully_shard

    def mlp():
        return nn.Sequential(nn.Linear(WIDTH, WIDE), nn.GELU(), nn.Linear(WIDE, WIDTH))

    x, mesh = torch.randn(2, WIDTH), init_device_mesh("cpu", (2,))
    for wrapped in (nn.parallel.DistributedDataParallel(mlp()), fully_shard(mlp(), mesh=mesh)):
        with pytest.raises(RuntimeError, match="patch the model first"):
            fa.patch(wrapped, "fourier")
        expected = wrapped(x)
        fa.patch(wrapped)
        torch.testing.assert_close(wrapped(x), expected)
    wrapped = nn.parallel.DistributedDataParallel(inner := mlp())
    fa.patch(inner, "fourier")
    for call in (torch.compile(wrapped, backend="eager"), wrapped):
        with pytest.raises(RuntimeError, match="patch the model first"):
            call(x)


def check_a_sharded_curve_is_recorded_as_itself():
    from fourier_act.integrations.saving.recipes import recipe_of

    model = Network(curve := fa.FourierActivation(base="gelu"))
    expected = recipe_of(curve)
    sharded(model)
    assert recipe_of(curve) == expected


def check_the_examples():
    run_page("distributed.md", only="FSDP2")
