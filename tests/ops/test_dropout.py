"""The dropout mask. Seeds are fixed, and each bound is five standard deviations."""

import math

import pytest
import torch
from support.blocks import BLOCKS, kept_tensors
from torch import nn

import fourier_act as fa
from fourier_act.modules.mlp import apply_dropout as dropout

WIDTH = 64
each_block = pytest.mark.parametrize("kind", BLOCKS)


def mask_revealing(kind, rate, device=None):
    """A block that maps ones to its scaled mask."""
    block = kind(WIDTH, WIDTH, "identity", bias=False, dropout=rate, device=device)
    for parameter in block.parameters():
        nn.init.eye_(parameter)
    return block


def kept(block, rows=4096, device=None):
    return block(torch.ones(rows, WIDTH, device=device)) != 0


def assert_uncorrelated(first, second):
    correlation = torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1]
    assert correlation.abs() < 5 / math.sqrt(first.numel())


@each_block
@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_rate_and_scale(kind, rate):
    output = mask_revealing(kind, rate)(torch.ones(4096, WIDTH))
    torch.testing.assert_close(output.unique(), torch.tensor([0, 1 / (1 - rate)]))
    dropped = (output == 0).double()
    deviation = math.sqrt(rate * (1 - rate))
    assert (dropped.mean() - rate).abs() < 5 * deviation / math.sqrt(dropped.numel())


def test_rows_and_columns_vary_as_binomials_do():
    mask = kept(mask_revealing(fa.FeedForward, 0.5)).double()
    for axis in (0, 1):
        scores = (mask.mean(axis) - 0.5) * 2 * math.sqrt(mask.shape[axis])
        assert (scores.square().mean() - 1).abs() < 5 * math.sqrt(2 / scores.numel())


def test_positions_are_independent():
    mask = kept(mask_revealing(fa.FeedForward, 0.3)).flatten()
    for lag in [*range(1, 18), 32, WIDTH, 128, 256, 1024, 4096, 65536]:
        assert_uncorrelated(mask[:-lag], mask[lag:])


@each_block
def test_calls_blocks_and_seeds_are_independent(kind):
    first, second = mask_revealing(kind, 0.3), mask_revealing(kind, 0.3)
    masks = [kept(first), kept(first), kept(second)]
    for seed in (1, 2):
        torch.manual_seed(seed)
        masks.append(kept(first))
    for index, mask in enumerate(masks):
        for other in masks[:index]:
            assert_uncorrelated(mask, other)


def test_the_mask_is_independent_of_training_noise():
    block = mask_revealing(fa.FeedForward, 0.5)
    block.act = fa.get_activation("eelu")
    output = block(torch.ones(4096, WIDTH))
    slopes = output[output != 0] / 2
    assert slopes.std() > 0
    assert (slopes.mean() - 1).abs() < 5 * slopes.std() / math.sqrt(slopes.numel())


@each_block
def test_every_backend_draws_the_same_bits_from_the_seed(backend, kind):
    block = mask_revealing(kind, 0.3, backend.device)
    torch.manual_seed(5)
    mask = kept(block, 37, backend.device)
    torch.manual_seed(5)
    with fa.use_backend("reference"):
        assert torch.equal(kept(block, 37, backend.device), mask)


@each_block
def test_backward_rebuilds_the_mask(backend, kind):
    block = mask_revealing(kind, 0.5, backend.device)
    x = torch.ones(37, WIDTH, device=backend.device, requires_grad=True)
    output = block(x)
    block(x)  # moves the generator on
    output.sum().backward()
    assert torch.equal(x.grad, output * (2 if kind is fa.GatedFFN else 1))


@each_block
def test_the_rates_0_and_1(backend, kind):
    assert not kept(mask_revealing(kind, 1.0, backend.device), 3, backend.device).any()
    assert kept(mask_revealing(kind, 0.0, backend.device), 3, backend.device).all()


@each_block
def test_evaluation_draws_nothing(kind):
    block = mask_revealing(kind, 0.5).eval()
    state = torch.get_rng_state()
    assert kept(block, 3).all()
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_alone_keeps_only_its_seed(backend):
    x = torch.randn(3, WIDTH, device=backend.device, requires_grad=True)
    assert [tensor.shape for tensor in kept_tensors(dropout, x, 0.5)] == [()]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
@each_block
def test_each_cuda_graph_replay_draws_a_fresh_mask(backend, kind):
    block = mask_revealing(kind, 0.5, "cuda")
    x = torch.ones(1024, WIDTH, device="cuda", requires_grad=True)

    def step():
        output = block(x)
        return output.detach(), torch.autograd.grad(output.sum(), x)[0]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, grad = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(output != 0)
        assert torch.equal(grad != 0, masks[-1])
    assert_uncorrelated(*masks)
