"""The CUDA library's PTX and host code, on the interpreter, against the reference backend."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from ptx import cuda_backend
from ptx.device import DEVICE
from support.backends import Target, required
from support.kernels import assert_close, assert_matches_reference, results

from fourier_act import backends
from fourier_act.contract.formulas import needs_seed, philox, signature
from fourier_act.contract.op import (
    COMPUTE_DTYPE,
    GATE_FIRST,
    INTERLEAVED,
    MAXOUT,
    ROWS_CENTERED,
    ROWS_SCALED,
    Op,
    Wanted,
)

pytestmark = pytest.mark.slow

REFERENCE = backends.load("reference", "cpu")
DTYPES = list(COMPUTE_DTYPE)
ERROR = {dtype: 1e-12 if dtype is torch.float64 else 2e-5 for dtype in DTYPES}
SEED = torch.tensor(0x7EDC_BA98_1234_5678)
FOURIER, FOURIER_64 = Op("fourier", (2, 0), (0.7,)), Op("fourier", (64, 1), (0.0,))
SCALED = Op("rational", (5, 4, 1), rows=ROWS_SCALED)
CENTERED = Op("abs_relu", rows=ROWS_CENTERED, centering=0.5)
OPS = [
    FOURIER,
    Op("fourier", (2, 1), (0.0,)),
    Op("fourier", (9, 1), (0.0,)),
    Op("rational", (5, 4, 0)),
    Op("rational", (8, 9, 0)),
    Op("rational", (3, 2, 2), rows=ROWS_SCALED),
    SCALED,
    CENTERED,
    Op("residual", (1, 0, 1), (0.5, 0.0)),
    Op("silu"),
    Op("mpelu"),
    Op("eelu_noisy", (), (0.5,)),
]
# They straddle the sizes of a vector, a warp, a tile, a team and a chunk.
SHAPES = st.one_of(
    st.tuples(st.integers(1, 40), st.integers(1, 12), st.integers(1, 40)),
    st.tuples(st.integers(1, 300), st.sampled_from([1, 7, 8, 64, 131, 136]), st.just(1)),
    st.sampled_from(
        [(1, 1, 20001), (4300, 3, 1), (3, 2100, 1), (37, 3, 264), (2, 2, 8200), (700, 2, 3)]
    ),
)


@pytest.fixture(scope="module")
def library():
    with required(Target("cuda")):
        return cuda_backend.library()


@pytest.fixture
def gpu(library):
    """The backend. This file runs on the interpreter beside a real GPU too, for its checks."""
    with cuda_backend.interpreting():
        yield backends.load("cuda", "cpu")


def operand(shape, dtype, kind="dense"):
    if kind == "halved":
        return torch.randn(shape[0], 2 * shape[1], *shape[2:]).to(dtype).chunk(2, 1)[1]
    if kind == "offset":
        return torch.randn(torch.Size(shape).numel() + 1).to(dtype)[1:].view(shape)
    if kind == "one row":
        return torch.randn(shape[1:]).to(dtype).expand(shape)
    return torch.randn(shape).to(dtype)


def table_for(op, dtype, *channels):
    width = signature(op).width
    return 0.2 + 0.5 * torch.rand(*channels, width, dtype=COMPUTE_DTYPE[dtype]) if width else None


def check(gpu, op, x, table, up, grad, wanted):
    operands = op, x, table, up, SEED if needs_seed(op) else None, grad, wanted
    assert_matches_reference(results(gpu, *operands), operands, ERROR[x.dtype])


def check_forward(gpu, op, x, table=None):
    outputs = [backend.forward(op, x, table, None, None) for backend in (gpu, REFERENCE)]
    assert_close("output", *outputs, ERROR[x.dtype])


@pytest.mark.parametrize("op", OPS, ids=lambda op: f"{op.functor}{op.sizes}-{op.rows}")
@settings(max_examples=60, phases=[Phase.generate])
@given(shape=SHAPES, dtype=st.sampled_from(DTYPES), data=st.data())
def test_every_result_matches_the_reference(gpu, op, shape, dtype, data):
    torch.manual_seed(0)
    flag, kind = st.booleans(), st.sampled_from(["dense", "halved", "offset", "one row"])
    shape = shape[:2] if shape[2] == 1 else shape
    x, grad = operand(shape, dtype, data.draw(kind)), operand(shape, dtype, data.draw(kind))
    up = operand(shape, dtype, data.draw(kind)) if data.draw(flag) else None
    op = op._replace(axis=1, dropout=data.draw(st.sampled_from([0.0, 0.3])))
    table = table_for(op, dtype, *shape[1:2] if not op.rows and data.draw(flag) else ())
    dx, dtable = data.draw(flag), table is not None and data.draw(flag)
    dup = up is not None and data.draw(flag)
    summed = not op.rows and (x.dim() == 2 or table is None or table.dim() == 1)
    optional = True, summed and dx, summed and dup
    wanted = Wanted(dx, dtable, dup, *(may and data.draw(flag) for may in optional))
    with DEVICE.set(reversed=data.draw(flag)):
        check(gpu, op, x, table, up, grad, wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [*OPS[:3], *OPS[-2:]], ids=lambda op: f"{op.functor}{op.sizes}")
@pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per-channel"])
def test_all_of_a_block_at_once(gpu, op, dtype, per_channel):
    rows, channels = (4200, 3) if per_channel and op.sizes[:1] == (9,) else (1100, 11)
    x, up = operand((rows, 2 * channels), dtype).chunk(2, -1)
    table = table_for(op, dtype, *[channels] * per_channel)
    check(gpu, op._replace(dropout=0.2), x, table, up, operand(x.shape, dtype), Wanted(*[True] * 6))
    assert DEVICE.record.workspace_bytes


@pytest.mark.parametrize("shape", [(2100, 2048), (1, 4_300_003)], ids=["down", "along"])
def test_threads_take_several_steps_of_a_large_input(gpu, shape):
    check_forward(gpu, Op("silu"), operand(shape, torch.bfloat16, "halved"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 13), (70, 2, 64), (3, 17, 2100)], ids=str)
def test_maxout_splits_ties_and_lets_nan_win(gpu, shape, dtype):
    x = torch.randint(3, shape).to(dtype)
    x[torch.rand(shape) < 0.02] = torch.nan
    x[torch.rand(shape) < 0.2] = -torch.inf
    check(gpu, Op(MAXOUT), x, None, None, operand(shape[::2], dtype), Wanted(dx=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", [SCALED, CENTERED], ids=["scaled", "centered"])
@pytest.mark.parametrize("length", [5, 300, 2500, 36_001])
def test_rows_with_ties_no_span_or_nan(gpu, op, length, dtype):
    x = torch.randint(1, 5, (7, length)).to(dtype)
    x[2], x[4, -1] = 1.5, torch.nan
    table = table_for(op, dtype)
    check_forward(gpu, op, x, table)
    x[4, -1] = 0
    check(gpu, op, x, table, None, operand(x.shape, dtype), Wanted(True, table is not None))


@pytest.fixture
def launches():
    """Each launch's (blocks, threads, dynamic shared bytes)."""
    found, launch = [], DEVICE.launch

    def noted(kernel, grid, block, arguments, shared_bytes, *limits):
        found.append((math.prod(grid), math.prod(block), shared_bytes))
        launch(kernel, grid, block, arguments, shared_bytes, *limits)

    with mock.patch.object(DEVICE, "launch", noted):
        yield found


@pytest.mark.parametrize("wanted", [Wanted(True, True, True, True), Wanted(dtable=True)], ids=str)
def test_a_few_long_rows_are_shared_among_many_blocks(gpu, launches, wanted):
    x, up, grad = torch.randn(3, 2, 100_000)
    check(gpu, SCALED._replace(dropout=0.1), x, table_for(SCALED, x.dtype), up, grad, wanted)
    *passes, _sums = launches
    assert len(passes) == 2 + (3 if wanted.dx else 2)
    assert min(blocks for blocks, _, _ in passes) >= 50


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
@pytest.mark.parametrize("harmonics", [1, 2, 64])
def test_any_series_per_channel_moves_whole_vectors(gpu, harmonics, dtype):
    op, x = Op("fourier", (harmonics, 0), (0.7,)), operand((70, 72), dtype)
    check(gpu, op, x, table_for(op, dtype, 72), None, x, Wanted(True, True))
    assert set(DEVICE.record.loads[0]) == {4, 16}  # The parameters go singly.
    assert DEVICE.record.loads[0][16] == 2 * x.nbytes // 16


@pytest.mark.parametrize("op", [FOURIER, OPS[3], Op("silu")], ids=lambda op: op.functor)
@settings(max_examples=40, phases=[Phase.generate])
@given(dtype=st.sampled_from(DTYPES), data=st.data())
def test_clamped_and_interleaved_gates(gpu, op, dtype, data):
    torch.manual_seed(0)
    flag, limit = st.booleans(), st.sampled_from([math.inf, 0.75, 1.5])
    rows, width = data.draw(st.sampled_from([(1, 1), (3, 13), (37, 40), (70, 264), (1, 4102)]))
    clamp = data.draw(st.just(()) | st.tuples(limit, limit, limit, limit, st.just(0.5)))
    op = op._replace(clamp=clamp, packed=data.draw(st.sampled_from([GATE_FIRST, INTERLEAVED])))
    x = operand((rows, 2 * width), dtype, data.draw(st.sampled_from(["dense", "offset"])))
    table = table_for(op, dtype, *[width] * data.draw(flag))
    wanted = Wanted(True, table is not None, dx_sums=data.draw(flag))
    check(gpu, op, x, table, None, operand((rows, width), dtype), wanted)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("op", [*OPS[:2], OPS[3], *OPS[-3:]], ids=lambda op: op.functor)
@pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per-channel"])
def test_the_loops_of_plain_calls(gpu, op, dtype, per_channel):
    """Each vector is whole or absent, and some threads run out before the rest of their warp."""
    x, grad = operand((37, 72), dtype, "halved"), operand((37, 72), dtype)
    table = table_for(op, dtype, *[72] * per_channel)
    for wanted in Wanted(True, table is not None), Wanted(dx=True):
        check(gpu, op, x, table, None, grad, wanted)


@pytest.mark.parametrize("op", [FOURIER, SCALED], ids=["elementwise", "rows"])
def test_sums_have_the_same_bits_in_any_order_of_threads(gpu, op):
    x, grad, table = torch.randn(60, 1100), torch.randn(60, 1100), table_for(op, torch.float32)
    arguments = op, x, table, None, None, grad, Wanted(dx=True, dtable=True, dx_sums=True)
    first = gpu.backward(*arguments)
    with DEVICE.set(reversed=True):
        second = gpu.backward(*arguments)
    assert torch.equal(first.dtable, second.dtable)
    assert torch.equal(first.dx_sums, second.dx_sums)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("op", [FOURIER, FOURIER_64], ids=["K=2", "K=64"])
@pytest.mark.parametrize(
    ("shape", "per_channel"),
    [
        ((25216, 768, 1), False),
        ((25216, 768, 1), True),
        ((4097, 512, 1), True),
        ((16, 16384, 1), True),
        ((2048, 512, 2), True),
        ((128, 512, 49), True),
        ((2, 64, 50176), True),
    ],
    ids=str,
)
def test_the_workspace_is_under_a_tenth_of_the_input(library, op, shape, per_channel, dtype):
    _, channels, inner = shape
    x, table = torch.zeros(1, dtype=dtype), table_for(op, dtype, *[channels] * per_channel)
    sums = x if inner == 1 else None
    sizes = [0]

    def allocate(_, size):
        sizes.append(size)
        return x

    # A device that refuses the launch shows the plan of a large call, and runs nothing.
    arguments = op, (*shape, 0, 0, 0), x, table, x, None, x, x, x, x, None, sums, sums
    with library.failing("refused"), pytest.raises(RuntimeError, match="refused"):
        library.module.run(0, allocate, *arguments)
    assert max(sizes) < 0.1 * torch.Size(shape).numel() * x.element_size()


def test_a_small_call_is_one_launch_with_no_workspace(gpu):
    x, wanted = torch.randn(1, 768), Wanted(dx=True, dtable=True)
    gpu.backward(FOURIER, x, table_for(FOURIER, x.dtype), None, None, x, wanted)
    assert (len(DEVICE.record.kernels), DEVICE.record.workspace_bytes) == (1, 0)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_packed_halves_are_read_once_and_128_bits_at_a_time(gpu, dtype):
    x, up = operand((50, 2 * 264), dtype).chunk(2, -1)
    gpu.backward(Op("silu"), x, None, up, None, x, Wanted(dx=True, dup=True, dx_sums=True))
    loads = DEVICE.record.loads[0]  # A second launch may add up the sums.
    assert loads == {16: 3 * x.nbytes // 16}


@pytest.mark.parametrize(
    ("op", "rows"),
    [(Op("silu", dropout=0.5), 1), (Op("silu", dropout=0.5), 2**21 + 3), (CENTERED, 2**18 + 1)],
    ids=["one row", "many rows", "row statistics"],
)
def test_offsets_past_32_bits(gpu, op, rows, tmp_path):
    """Only the last blocks run, so the rest of the sparse file never takes up space."""
    length, tail = 2**32 // rows + 8, 8
    memory = numpy.memmap(tmp_path / "tensors", numpy.int16, "w+", shape=(2, rows, length))
    (tmp_path / "tensors").unlink()
    x, output = torch.from_numpy(memory).view(torch.bfloat16)
    x[-1, -16384:] = 1
    output[-1, -tail:] = torch.nan
    layout = (rows, 1, length, length, length, length)
    with DEVICE.set(last_blocks=2):
        gpu.forward_kernel(op, layout, x, None, None, SEED, output)

    if op.rows:
        exact = REFERENCE.forward(op, x[-1], None, None, None)[-tail:]
    else:
        first = x.numel() - tail
        counters = torch.arange(first // 8, first // 8 + 2)
        with mock.patch("torch.arange", return_value=counters):
            draws = philox.bits(SEED, philox.DROPOUT_STREAM, torch.empty(16))[first % 8 :][:tail]
        exact = (2 * torch.sigmoid(torch.ones(())) * (draws >= 32768)).bfloat16()
    assert_close("output", output[-1, -tail:], exact, ERROR[x.dtype])


@pytest.mark.parametrize("width", [4, 40])
def test_a_table_of_another_width_than_the_functor_is_refused(gpu, width):
    with pytest.raises(RuntimeError, match="no kernel fits"):
        gpu.forward(FOURIER, torch.zeros(8), torch.zeros(width), None, None)


@pytest.fixture
def torch_cuda(library):
    """Stands in for what backends/cuda.py asks of torch.cuda."""
    calls = SimpleNamespace(_exchange_device=mock.Mock(return_value=3))
    calls._maybe_exchange_device = mock.Mock()
    with (
        library.as_installed(),
        mock.patch.multiple(torch.cuda, **vars(calls), get_device_capability=lambda _: (7, 0)),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", return_value=0xABC0, create=True),
    ):
        yield calls


def test_the_backend_launches_on_the_current_stream_and_restores_the_device(library, torch_cuda):
    backend, x = DEVICE.serving(backends.load("cuda", "cuda:1")), torch.randn(9000)
    arguments = FOURIER, x, table_for(FOURIER, x.dtype), None, None, x, Wanted(dtable=True)
    sums = [each.backward(*arguments).dtable for each in (backend, REFERENCE)]
    assert_close("dtable", *sums, ERROR[x.dtype])
    assert set(DEVICE.record.streams) == {0xABC0}
    with (
        library.failing("an illegal instruction"),
        pytest.raises(RuntimeError, match="fourier did not launch: an illegal instruction"),
    ):
        backend.backward(*arguments)
    assert torch_cuda._exchange_device.mock_calls == [mock.call(x.get_device())] * 2
    assert torch_cuda._maybe_exchange_device.mock_calls == [mock.call(3)] * 2


@pytest.mark.usefixtures("torch_cuda")
def test_the_backend_says_why_it_is_unavailable(library):
    def reason(device="cuda:0", functor="fourier"):
        with pytest.raises(backends.BackendUnavailable) as raised:
            backends.load("cuda", device, functor)
        return str(raised.value)

    for functor in "fourier", "rational", MAXOUT, "abs_relu", "eelu_noisy":
        assert backends.load("cuda", "cuda:0", functor).name == "cuda"
    assert "x is on cpu" in reason("cpu")
    assert "homemade is not one" in reason(functor="homemade")
    with mock.patch.object(torch.version, "hip", "7.0"):
        assert "ROCm" in reason()
    with library.failing("no kernel image"):
        assert "no kernel image" in reason()
        assert f"built for {library.module.architectures}, cannot run" in reason()
        assert "sm_70" in reason()
        assert "7.0 in TORCH_CUDA_ARCH_LIST" in reason()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sizes", [(5, 4, 0), (5, 4, 1), (7, 7, 2), (9, 9, 0)], ids=str)
def test_rationals_redo_the_elements_that_would_overflow(gpu, sizes, dtype):
    op, x = Op("rational", sizes), operand((64,), dtype)
    x[::3] *= 1e30 if sizes[0] == sizes[1] else 1e10
    operands = op, x, table_for(op, dtype), None, None
    wanted = Wanted(True, True, False, True, False, False)
    found, exact = (
        backend.backward(*operands, torch.ones_like(x), wanted) for backend in (gpu, REFERENCE)
    )
    error = max(ERROR[dtype], torch.finfo(dtype).eps)
    torch.testing.assert_close(tuple(found), tuple(exact), rtol=error, atol=error)
