"""The choice of matrix product. oneDNN's runs on any x86 processor, so the tests select it."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.blocks import (
    BLOCKS,
    HIDDEN,
    WIDE,
    assert_follows_layers,
    make,
    results,
    tokens,
    with_lora,
)
from torch import nn

import fourier_act as fa
from fourier_act.contract import private
from fourier_act.ops.blocks import onednn as product

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()),
    reason="this PyTorch does not have both MKL and oneDNN",
)
each_block = pytest.mark.parametrize("kind", BLOCKS)


@pytest.fixture
def onednn(monkeypatch):
    """The calls of oneDNN's product, on a processor where it counts as the faster."""
    calls = mock.Mock(wraps=private.onednn_linear)
    monkeypatch.setattr(private, "onednn_linear", calls)
    monkeypatch.setattr(product, "IS_FASTER", True)
    return calls


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(product, "LEAST_ROWS", 1)
    monkeypatch.setattr(product, "LEAST_MULTIPLICATIONS", 1)


def float32(kind, **arguments):
    return make(kind, "fourier", dtype=torch.float32, **arguments), tokens(dtype=torch.float32)


@each_block
@pytest.mark.parametrize("layout", ["dense", "transposed", "sliced"])
def test_every_product_gives_what_the_layers_do(onednn, at_any_size, kind, layout):
    block, x = float32(kind, dropout=0.25)
    layers = [layer for layer in block.children() if isinstance(layer, nn.Linear)]
    for layer in layers:
        weight, bias = layer.weight.data, layer.bias.data
        if layout == "transposed":
            layer.weight.data = weight.t().contiguous().t()
        elif layout == "sliced":
            layer.weight.data = torch.stack([weight, -weight], -1)[..., 0]
            layer.bias.data = torch.stack([bias, -bias], -1)[..., 0]
    assert_follows_layers(block, x.transpose(0, 1) if layout == "sliced" else x)
    assert onednn.call_count == 3 * len(layers)
    with torch.inference_mode():
        torch.testing.assert_close(block.eval()(x), block(x))
    assert onednn.call_count == 5 * len(layers)


@pytest.mark.parametrize(
    ("rows", "width", "expected"), [(1, 4096, 0), (31, 4096, 0), (32, 4096, 2), (400, 64, 0)]
)
def test_only_for_enough_rows_and_work(onednn, rows, width, expected):
    with torch.no_grad():
        fa.FeedForward(256, width)(torch.randn(rows, 256))
    assert onednn.call_count == expected


@pytest.mark.parametrize("setting", ["disabled", "precision", "autocast", "float64", "vmap"])
def test_pytorchs_settings_are_honoured(onednn, at_any_size, monkeypatch, request, setting):
    block, x = float32(fa.GatedFFN)
    if setting == "disabled":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    elif setting == "precision":
        matmul = torch.backends.mkldnn.matmul
        request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
        matmul.fp32_precision = "bf16"
    elif setting == "float64":
        block, x = block.double(), x.double()
    function = torch.vmap(block) if setting == "vmap" else block
    with torch.autocast("cpu", enabled=setting == "autocast"):
        results(function, x, block)
        with torch.no_grad():
            function(x)
    assert not onednn.called


@each_block
@pytest.mark.parametrize("lora", [False, True])
def test_it_gets_few_shapes_whatever_the_lengths(onednn, at_any_size, kind, lora):
    block, _ = float32(kind, dropout=0.25)
    block = with_lora(block) if lora else block
    for rows in range(1, 2000, 53):
        assert_follows_layers(
            block, tokens(shape=(rows,), dtype=torch.float32), atol=1e-3, rtol=1e-4
        )
    sizes = {size for call in onednn.call_args_list for size in call.args[0].shape}
    assert sizes == {HIDDEN, WIDE, *range(64, 512, 64), 512, 1024, 1536}


def test_added_rows_bring_no_nan(onednn, at_any_size):
    root = fa.activation()(lambda x: fa.primitives.sqrt(x * x))  # whose slope at 0 is NaN
    block = make(fa.FeedForward, root.module(), bias=False, dtype=torch.float32)
    with fa.use_backend("reference"):
        assert_follows_layers(block, tokens(dtype=torch.float32))
    assert onednn.called


def test_second_derivatives(onednn, at_any_size):
    block, x = float32(fa.GatedFFN)

    def second():
        (slope,) = torch.autograd.grad(block(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, block.up_proj.weight])

    found = second()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(found, second())


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_it_holds_under_compile(backend, onednn, at_any_size, dynamic):
    torch.compiler.reset()
    block, x = float32(fa.FeedForward)
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_follows_layers(block, x, compiled)
    assert onednn.call_count == 6
    torch.library.opcheck(
        torch.ops.fourier_act.linear, (x[0].detach(), torch.randn(6, 3).t(), None, True)
    )


def test_the_operator_refuses_shapes_that_do_not_fit(onednn, at_any_size):
    for weight, bias in [(torch.ones(3, 5), None), (torch.ones(3, 4), torch.ones(2))]:
        with pytest.raises(RuntimeError):
            torch.ops.fourier_act.linear(torch.ones(2, 4), weight, bias, True)
    assert not onednn.called


@pytest.mark.parametrize(
    ("is_amd", "widest", "expected"),
    [(True, "AVX512", True), (True, "AVX2", False), (False, "AVX512", False)],
)
def test_only_on_amd_with_avx512(monkeypatch, is_amd, widest, expected):
    assert "sse4a" in torch.cpu.get_capabilities()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: widest)
    assert product._is_faster() == expected
