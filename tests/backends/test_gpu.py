"""What only a GPU shows: races, streams, graphs, several devices and huge inputs on every path.

Without one, the first and the last test run in an interpreter.
"""

import math
import sys
from unittest import mock

import pytest
import torch
from support.backends import HAS_GPU
from support.blocks import results as block_results
from support.kernels import assert_close, assert_matches_reference, results
from support.paths import ROOT
from torch.utils.checkpoint import checkpoint

import fourier_act as fa
from fourier_act import backends
from fourier_act.backends import known

sys.path.append(str(ROOT))  # bench is not installed

from bench import calls

# These tests look for a wrong index or order. tests/promises holds the bounds on arithmetic.
ERROR = 1e-4
SMALL, LARGE, HUGE = 2**15, 2**23, 2**31 + 2**20  # elements; at LARGE, threads take several steps
ACTIVATIONS = ["fourier", "fourier-channels", "eelu_noisy-channels", "abs_relu", "raf", "maxout"]
CALLS = {name: calls.activations()[name] for name in ACTIVATIONS} | calls.variants()
for _name in ("fourier-64", "fourier-64-channels"):  # the same loops, and a lighter reference
    _call = CALLS.pop(_name)
    CALLS[_name.replace("64", "9")] = _call._replace(op=_call.op._replace(sizes=(9, 1)))

pytestmark = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
each_call = pytest.mark.parametrize("name", CALLS)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
much_memory = pytest.mark.xdist_group("much_memory")


@pytest.fixture(autouse=True)
def _memory_left_to_other_processes():
    yield
    torch.cuda.empty_cache()


def operands_of(name, elements, device, dtype=torch.bfloat16):
    """With an odd number of rows, so that the last tile is not full."""
    row = CALLS[name].shape[1:]
    return (
        CALLS[name]._replace(shape=(elements // math.prod(row) | 1, *row)).operands(dtype, device)
    )


def moved(operands, device):
    return [each.to(device) if torch.is_tensor(each) else each for each in operands]


def run(backend, operands):
    return results(backends.load(backend.name, operands[1].device, operands[0].functor), *operands)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@each_call
def test_each_path(backend, name, dtype):
    """The reference stays on the CPU, so that a sanitizer sees little but our kernels."""
    operands = operands_of(name, SMALL, backend.device, dtype)
    assert_matches_reference(run(backend, operands), moved(operands, "cpu"), ERROR)


@needs_gpu
@much_memory
@each_call
def test_a_full_gpu_gives_the_right_bits_every_time(backend, name):
    operands = operands_of(name, LARGE, backend.device)
    first = run(backend, operands)
    assert_matches_reference(first, operands, ERROR)
    for _ in range(5):
        assert_same_bits(run(backend, operands), first)


@needs_gpu
@much_memory
@pytest.mark.parametrize(
    "name",
    ["fourier-channels", "fourier-images", "silu-gated-block", "abs_relu", "raf-scaled", "maxout"],
)
def test_over_2_to_the_31_elements_give_what_their_period_does(backend, name):
    if torch.cuda.mem_get_info()[0] < 16 * HUGE:
        pytest.skip("not enough free memory")
    period = operands_of(name, SMALL, backend.device)
    repeats = HUGE // period.x.numel() + 1
    repeated = {
        field: tensor.repeat(repeats, *[1] * (tensor.dim() - 1))
        for field in ("x", "up", "grad")
        if (tensor := getattr(period, field)) is not None
    }
    found = run(backend, period._replace(**repeated))
    for result, expected in run(backend, period).items():
        if expected is None:
            continue
        if result in ("dtable", "dx_sums", "dup_sums"):
            assert_close(result, found[result] / repeats, expected, ERROR)
        else:
            for extreme in found[result].view(repeats, *expected.shape).aminmax(dim=0):
                assert_close(result, extreme, expected, ERROR)


@needs_gpu
@each_call
def test_a_side_stream(backend, name):
    """x is NaN until the stream wakes, so a launch on any other stream would read that."""
    operands = operands_of(name, SMALL, backend.device)
    expected, x, stream = run(backend, operands), operands.x.clone(), torch.cuda.Stream()
    operands.x.fill_(math.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(backend, operands)  # The allocator's first call may wait, and the next reuses its NaN.
        torch.cuda._sleep(100_000_000)
        operands.x.copy_(x)
        found = run(backend, operands)
    stream.synchronize()
    assert_same_bits(found, expected)


@needs_gpu
@each_call
def test_a_graph_replays_with_new_operands(backend, name):
    """A capture also fails on any wait for the device."""
    operands, graph = operands_of(name, SMALL, backend.device), torch.cuda.CUDAGraph()
    run(backend, operands)
    with torch.cuda.graph(graph):
        found = run(backend, operands)
    for _ in range(2):
        for old, new in zip(operands, operands_of(name, SMALL, backend.device), strict=True):
            if torch.is_tensor(old):
                old.copy_(new)
        graph.replay()
        assert_same_bits(found, run(backend, operands))


@needs_gpu
@pytest.mark.parametrize("index", [0, 1], ids=["this device", "another device"])
def test_autograds_own_thread_on_a_side_stream(backend, index):
    if index >= torch.cuda.device_count():
        pytest.skip("there is one GPU")
    device = torch.device("cuda", index)
    block = fa.FeedForward(64, 256, "fourier", dropout=0.1, device=device)
    x = torch.randn(300, 64, device=device, requires_grad=True)
    expected, stream = block_results(block, x, block), torch.cuda.Stream(device)
    assert torch.cuda.current_device() == 0
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(True):
        found = block_results(block, x, block)
    stream.synchronize()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_on_the_backend_that_was_asked_for(backend, reentrant):
    x = torch.randn(100, device=backend.device, requires_grad=True)
    with (
        mock.patch.object(known, "remember"),
        mock.patch.object(backends, "choose", wraps=backends.choose) as choose,
    ):
        checkpoint(fa.functional.mish, x, use_reentrant=reentrant).sum().backward()
    assert [call.args[0] for call in choose.mock_calls] == [backend.name] * 2
    assert not torch.autograd.is_multithreading_enabled()  # which is how a GPU comes to pass this
