"""The Triton skeletons against the reference backend: each layout, option and result.

Without a GPU, test_triton_compiled.py runs this file again on the kernels' PTX.
"""

import itertools
import math

import numpy
import pytest
import torch
from ptx import device
from support.backends import TRITON_ON_PTX, Target, loaded
from support.kernels import assert_matches_reference, results

from fourier_act import backends
from fourier_act.catalogue.definition import FUNCTORS, Learnable, activation
from fourier_act.catalogue.primitives import cos, sin, sqrt, where
from fourier_act.contract.formulas import needs_seed, philox, signature
from fourier_act.contract.op import COMPUTE_DTYPE, MAXOUT, ROWS_CENTERED, ROWS_SCALED, Op, Wanted

pytest.importorskip("triton")

from fourier_act_triton import plan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FOURIER = Op("fourier", (2, 0), (1.3,))
LOOPED = Op("fourier", (5, 1), (1.0,))
SCALED = Op("rational", (5, 4, 0), rows=ROWS_SCALED)
CENTERED = Op("abs_relu", rows=ROWS_CENTERED, centering=0.7)
NOISY = Op("eelu_noisy", constants=(0.3,))

pytestmark = pytest.mark.slow


def forget_plans():
    plan.plan_launch.cache_clear()
    plan.plan_maxout.cache_clear()
    plan.plan_total.cache_clear()


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    """The tiles of a GPU, where the interpreter would take larger ones."""
    monkeypatch.setattr(plan, "TILE_GROWTH", 1)
    forget_plans()
    with loaded(Target("triton")):
        yield
    forget_plans()


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE, dtype)


def table_for(op, x, per_channel=False):
    width = signature(op).width
    rows = (x.shape[op.axis],) if per_channel else ()
    table = 0.3 + 0.5 * torch.rand(*rows, width, dtype=torch.float64)
    return table.to(DEVICE, COMPUTE_DTYPE[x.dtype]) if width else None


def compare(op, x, table=None, up=None, grad=None, wanted=None):
    seed = torch.randint(2**63 - 1, (), device=DEVICE) if needs_seed(op) else None
    if grad is None:
        grad = random(*(x.shape[::2] if op.functor == MAXOUT else x.shape), dtype=x.dtype)
    wanted = wanted or Wanted(True, table is not None, up is not None, op.functor != MAXOUT)
    operands = op, x, table, up, seed, grad, wanted
    found = results(backends.load("triton", DEVICE, op.functor), *operands)
    assert_matches_reference(found, operands, 1e-13 if x.dtype == torch.float64 else 4e-6)
    return found


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("per_channel", [False, True])
def test_every_result_at_once(dtype, per_channel):
    x, up = random(35, 2 * 40, dtype=dtype).chunk(2, -1)
    op = FOURIER._replace(dropout=0.3)
    for _ in range(2):  # A compiled kernel's second launch goes round Triton's dispatch.
        compare(op, x, table_for(op, x, per_channel), up, wanted=Wanted(*[True] * 6))


@pytest.mark.parametrize(
    "wanted",
    [
        Wanted(dx=True),
        Wanted(dtable=True),
        Wanted(dup=True),
        Wanted(value=True),
        Wanted(dx=True, dx_sums=True),
        Wanted(dup=True, dup_sums=True),
    ],
    ids=lambda wanted: "+".join(itertools.compress(Wanted._fields, wanted)),
)
@pytest.mark.parametrize("op", [FOURIER, SCALED], ids=["elementwise", "rows"])
def test_each_result_alone(op, wanted):
    x = random(20, 24)
    compare(op, x, table_for(op, x), random(20, 24), wanted=wanted)


@pytest.mark.parametrize("size", [1, 7, 512, 1025, 2600])
@pytest.mark.parametrize("op", [FOURIER, LOOPED], ids=["registers", "memory"])
def test_shared_parameters_and_tails(op, size):
    x = random(size + 1)[1:]
    compare(op, x, table_for(op, x))


@pytest.mark.parametrize(
    "shape", [(1, 3, 1), (150, 70, 1), (300, 2, 1), (40, 5, 3), (3, 9, 49), (2, 2, 1100), (9, 1, 5)]
)
@pytest.mark.parametrize("op", [FOURIER, LOOPED], ids=["registers", "memory"])
def test_parameters_per_channel(op, shape):
    x, op = random(*shape), op._replace(axis=1)
    compare(op, x, table_for(op, x, per_channel=True))


@pytest.mark.parametrize("op", [FOURIER, LOOPED, SCALED], ids=["registers", "memory", "rows"])
def test_programs_that_take_several_steps(op, monkeypatch):
    monkeypatch.setattr(plan, "ENOUGH_PROGRAMS", 3)
    x = random(33, 256)
    compare(op, x, table_for(op, x))


def test_chunks_beyond_one_tile_of_the_total(monkeypatch):
    monkeypatch.setattr(plan, "TOTAL_TILE", 16)
    x = random(330, 16)
    compare(FOURIER, x, table_for(FOURIER, x), wanted=Wanted(True, True, dx_sums=True))


@pytest.mark.parametrize("shape", [(5, 1), (60, 72), (3, 200)])
@pytest.mark.parametrize("op", [Op("silu"), LOOPED], ids=["no table", "memory"])
def test_column_sums(op, shape):
    x = random(*shape)
    table = table_for(op, x)
    compare(op, x, table, random(*shape), wanted=Wanted(True, table is not None, *[True] * 4))


@pytest.mark.parametrize("length", [17, 40, 1100])
@pytest.mark.parametrize("op", [NOISY, CENTERED], ids=["elementwise", "rows"])
def test_each_operand_has_its_own_stride_and_draws_follow_the_logical_index(op, length):
    x, up = random(3, length + 5)[:, 2:-3], random(3, 2 * length)[:, length:]
    grad = random(length).expand(3, length)
    compare(op._replace(dropout=0.4), x, table_for(op, x), up, grad)


@pytest.mark.parametrize("dropout", [1e-9, 1.0])
def test_the_ends_of_dropout(dropout):
    x = random(50)
    x[::5] = math.nan
    compare(Op("identity", dropout=dropout), x)


@pytest.mark.parametrize("shape", [(3, 1), (70, 2), (5, 100), (2, 8201)])
@pytest.mark.parametrize("op", [CENTERED, SCALED], ids=["centered", "scaled"])
def test_rows_of_any_length(op, shape):
    x = random(*shape, dtype=torch.float64 if shape[1] == 2 else torch.float32)
    compare(op, x, table_for(op, x), random(*shape, dtype=x.dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [CENTERED._replace(centering=1.0), SCALED], ids=["mean", "scaled"])
def test_rows_with_ties_and_constant_rows(op, dtype):
    rows = [[0, 10, 5, 0, 10, 10], [0.1] * 6, [0, 1e-30, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6]]
    x = torch.tensor(rows, dtype=dtype, device=DEVICE)
    compare(op, x[:1] if op.centering and dtype == torch.float64 else x, table_for(op, x))


@pytest.mark.parametrize("op", [CENTERED, SCALED], ids=["centered", "scaled"])
def test_nan_spoils_its_row_and_no_other(op):
    x = random(3, 9)
    x[1, 4] = math.nan
    output = backends.load("triton", DEVICE, op.functor).forward(
        op, x, table_for(op, x), None, None
    )
    assert output.isnan().sum(1).tolist() == [0, 9, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 1, 5), (20, 2, 72), (4, 7, 33)])
def test_maxout_with_ties_and_nan(shape, dtype):
    x = random(*shape, dtype=dtype).round()
    x[0, 0, 0] = x[1, -1, 1] = math.nan
    x[2, :, 2] = -math.inf
    compare(Op(MAXOUT), x)


@pytest.mark.parametrize("sizes", [(1, 0), (3, 1), (4, 1), (21, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_harmonics(sizes, dtype):
    op, x = Op("fourier", sizes, (0.7,)), random(100, dtype=dtype)
    compare(op, x, table_for(op, x))


@pytest.mark.parametrize("form", range(4))
@pytest.mark.parametrize("degrees", [(1, 1), (5, 4), (3, 9)])
def test_rationals_at_their_kinks(degrees, form):
    op, x = Op("rational", (*degrees, form)), random(100).clamp(-0.6, 0.6)
    table = table_for(op, x)
    table[1::2] *= -1
    table[degrees[0] + 1] = x[0] = 0
    compare(op, x, table)


BUILT_IN = [name for name, functor in FUNCTORS.items() if functor.definition.built_in]


@pytest.mark.parametrize("name", BUILT_IN)
def test_definitions_keep_float64_numbers_exact(name):
    op = Op(name, constants=(0.1 + 1e-12,) * len(FUNCTORS[name].definition.constants))
    x = 3 * random(200, dtype=torch.float64)
    compare(op, x, table_for(op, x))


@activation(rate=Learnable(1.0), edge=0.1)
def wavy(x, rate, edge):
    return where(x > 0.1, 0.3, 0.7) * sin(rate * x) / rate + cos(x) * sqrt(edge + x * x) + 1 / x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_users_definition_that_is_not_finite_in_idle_lanes(dtype):
    op, x = Op(wavy.functor.name, constants=(0.2,)), 1 + random(7, 5, dtype=dtype).abs()
    x[0, 0] = 0.1 + 1e-10 if dtype == torch.float64 else 0.2
    found = compare(op, x, table_for(op, x, per_channel=True))
    assert found["dtable"].isfinite().all()


def test_the_normal_tail_in_float64():
    x = torch.linspace(-37, 0, 200, dtype=torch.float64, device=DEVICE)
    found = backends.load("triton", DEVICE, "gelu").forward(Op("gelu"), x, None, None, None)
    torch.testing.assert_close(found, x * torch.special.log_ndtr(x).exp(), rtol=1e-12, atol=0)


def test_bfloat16_rounds_to_nearest_even():
    every = torch.arange(-(2**15), 2**15, 7, device=DEVICE).short().view(torch.bfloat16)
    up = torch.full_like(every, 1.5)
    fused = backends.load("triton", DEVICE, "identity")
    found = fused.forward(Op("identity"), every, None, up, None)
    torch.testing.assert_close(found, every * up, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not TRITON_ON_PTX, reason="only the PTX interpreter runs a part of a grid")
def test_offsets_and_counters_beyond_32_bits(monkeypatch, tmp_path):
    """Only the last program runs, so the rest of the sparse file never takes up space."""
    skipped, tail, seed = 2**35 + 2**20, 256, torch.tensor(2**62 + 5)
    size = skipped + tail
    memory = numpy.memmap(tmp_path / "tensors", numpy.int16, "w+", shape=(2, size))
    (tmp_path / "tensors").unlink()
    x, output = torch.from_numpy(memory).view(torch.bfloat16)
    x[skipped:] = random(tail)
    op, layout = Op("identity", dropout=0.5), (1, 1, size, size, size, size)
    fused = backends.load("triton", DEVICE, op.functor)
    with device.DEVICE.set(last_blocks=1):
        fused.forward_kernel(op, layout, x, None, None, seed, output)

    arange, x = torch.arange, x[skipped:]
    monkeypatch.setattr(torch, "arange", lambda n, device: arange(n) + skipped // 8)
    kept = philox.bits(seed, philox.DROPOUT_STREAM, x) >= 2**15
    assert torch.equal(output[skipped:], 2 * x * kept)


@pytest.mark.parametrize("op", [SCALED, CENTERED], ids=["scaled", "centered"])
def test_a_few_long_rows_in_parts(op):
    x = random(3, 9 * 4096 + 40).round()  # with ties in every part
    x[1] = 1.5
    compare(op._replace(dropout=0.2), x, table_for(op, x), random(*x.shape))


@pytest.mark.parametrize("sizes", [(5, 4, 0), (7, 7, 2)], ids=["registers", "memory"])
@pytest.mark.parametrize("shape", [(21, 24), (3, 5, 16)], ids=str)
def test_rationals_per_channel_redo_their_own_elements(sizes, shape):
    op, x = Op("rational", sizes, axis=1), random(*shape)
    far = x.view(-1)[::7]
    far.copy_(1e6 * (1 + far.abs()))  # With one sign, their large terms do not cancel.
    operands = op, x, table_for(op, x, per_channel=True), None, None, 1 + random(*shape).abs()
    found, exact = (
        backends.load(name, DEVICE, op.functor).backward(*operands, Wanted(True, True, False, True))
        for name in ("triton", "reference")
    )
    for name in ("dx", "value"):
        torch.testing.assert_close(getattr(found, name), getattr(exact, name), rtol=1e-4, atol=1e-5)
    scale = exact.dtable.abs().amax(1, keepdim=True)
    torch.testing.assert_close(found.dtable / scale, exact.dtable / scale, rtol=0, atol=1e-5)


def test_a_kept_kernel_is_not_used_for_another_alignment_or_dtype():
    memory = random(1032)
    for x in memory[:1024], memory[1:1025], memory[:1024].half(), memory[4:1028]:
        compare(Op("silu"), x, wanted=Wanted(dx=True))
