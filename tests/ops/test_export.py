"""torch.export and ONNX: standard operators only, for any batch size."""

import io

import pytest
import torch
from support.graphs import Everything, run_page
from torch import nn

import fourier_act as fa

ANY_SIZE = {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}}

pytestmark = pytest.mark.slow


def sample(*shape):
    return 2 * torch.randn(*shape, Everything.width)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Everything(dropout=0.1).eval()
    assert set(fa.ALL_ACTIVATIONS) <= set(model.parts)
    return model


@pytest.fixture(scope="module")
def program(model):
    return torch.export.export(model, (sample(2, 3),), dynamic_shapes=ANY_SIZE)


def assert_standard_and_right(program, model):
    assert not [node for node in program.graph.nodes if "fourier_act" in str(node.target)]
    exported = program.module()
    for x in (sample(7, 5), sample(1, 1), sample(Everything.width, 300)):
        torch.testing.assert_close(exported(x), model(x))


def test_export(model, program):
    assert_standard_and_right(program, model)


def test_strict_export(model):
    strict = torch.export.export(model, (sample(2, 3),), dynamic_shapes=ANY_SIZE, strict=True)
    assert_standard_and_right(strict, model)


def test_a_saved_program_keeps_a_shared_curve_trainable():
    curve, file = fa.FourierActivation(), io.BytesIO()
    model, x = nn.Sequential(curve, fa.FeedForward(4, 6, curve)), sample(3)
    torch.export.save(torch.export.export(model, (x,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for each in (model, loaded):
        each.zero_grad()
        each(x).sum().backward()
    gradients = [p.grad for p in loaded.parameters() if p.shape == (5,) and p.grad is not None]
    torch.testing.assert_close(gradients, [curve.coefficients.grad])


@pytest.mark.parametrize("strict", [False, True])
def test_training_noise_is_exported_for_any_size(strict):
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(x)

    model = Noisy(fa.EELU(eps=1.0), fa.RationalActivation(version="D"))
    program = torch.export.export(model, (sample(2, 3),), dynamic_shapes=ANY_SIZE, strict=strict)
    for x in (sample(7, 5), sample(2, 2)):
        outputs = []
        for each in (program.module(), model):
            torch.manual_seed(1)
            outputs.append(each(x))
        torch.testing.assert_close(*outputs)


def test_channels_last_in_half_precision():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), fa.FourierActivation(channels=4, axis=1)).half()
    x = torch.randn(2, 3, 5, 6).half().contiguous(memory_format=torch.channels_last)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    x = torch.cat([x, x + 1])
    torch.testing.assert_close(program.module()(x), model(x))


def test_onnx_holds_standard_operators_and_runs_in_onnxruntime(model, program):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(program, verbose=False).model_proto
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    assert not proto.functions
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def assert_reproduces(source, x, left_out=()):
        names = [*model.parts, *range(model.functions)]
        (found,) = session.run(None, {"x": x.numpy()})
        found, expected = (
            {name: y for name, y in zip(names, each, strict=True) if name not in left_out}
            for each in (torch.from_numpy(found), source(x).detach())
        )
        torch.testing.assert_close(found, expected)

    assert_reproduces(model, sample(7, 5))
    assert_reproduces(model, sample(1, 1))
    # Far from zero, rounding omega * x or a matrix product shows. The promises' tests hold the
    # plain formula to its bounds there, and ONNX has to reproduce that.
    linear = (fa.FeedForward, fa.GatedFFN, fa.Maxout)
    products = [name for name, part in model.parts.items() if isinstance(part, linear)]
    assert_reproduces(program.module(), 20 * sample(3, 100), left_out=products)


def test_the_onnx_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    run_page("compiling.md", only="torch.export and ONNX")
