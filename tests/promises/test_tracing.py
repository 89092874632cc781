"""torch.compile keeps the fused kernels. torch.func and export get the plain formula."""

import pytest
import torch
from support import inputs
from support.backends import kernel_calls
from support.cases import CASES, DEFAULTS, KINDS, pick
from support.exact import EARLY_OVERFLOW, NOISE_SEED, assert_within, check, expect, run, tamed
from torch import nn

import fourier_act as fa

SHAPE = (2, 3, 4, 5)


class SideBySide(nn.ModuleList):
    """Many activations in one graph, since each graph costs a compilation."""

    def __init__(self, cases, device="cpu"):
        super().__init__([case.build(device, channels=3, axis=1) for case in cases])

    def forward(self, x):
        return torch.stack([module(x) for module in self])


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield lambda model, **options: torch.compile(model, fullgraph=True, **options)
    torch.compiler.reset()


def assert_compiles_alike(model, compiled, x):
    grad = inputs.upstream((len(model), *x.shape), x.dtype, x.device)
    expected = run(model, x, grad)
    torch.testing.assert_close(list(run(compiled, x, grad).values()), list(expected.values()))
    if fa.backend_for(x.device) != "reference":
        with kernel_calls() as calls:
            run(compiled, x, grad)
        assert len(calls) == 2 * len(model)


def test_compiled_in_one_graph(backend, compiler):
    # Each case once, or the compiler would merge the equal calls.
    cases = dict.fromkeys(KINDS + (DEFAULTS if backend.name == "cpu" else []))
    model = SideBySide(cases, backend.device)
    model.append(fa.Maxout(SHAPE[-1], device=backend.device))
    x = inputs.normal(SHAPE, device=backend.device)
    assert_compiles_alike(model, compiler(model, backend="aot_eager"), x)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_compiled_by_inductor_for_any_size_in_channels_last(backend, compiler):
    model = SideBySide(pick("fourier", "mpelu", "raf:scaled"))
    compiled = compiler(model, dynamic=True)
    for shape, stance in [(SHAPE, "default"), ((7, 3, 6, 9), "fail_on_recompile")]:
        x = inputs.normal(shape).contiguous(memory_format=torch.channels_last)
        with torch.compiler.set_stance(stance):
            assert_compiles_alike(model, compiled, x)


def test_a_compiled_model_follows_the_choice_of_backend(compiler):
    compiled, x = compiler(fa.Mish(), backend="aot_eager"), torch.randn(4)
    compiled(x)
    with fa.use_backend("cuda"), pytest.raises(fa.BackendUnavailable):
        compiled(x)


@pytest.mark.slow
def test_export_has_only_standard_operators_and_the_right_values():
    model, x = SideBySide(DEFAULTS + pick("raf:scaled", "fourier:K=3")), inputs.normal(SHAPE)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert not [node for node in program.graph.nodes if "fourier_act" in str(node.target)]
    x = inputs.normal((6, *SHAPE[1:]), seed=5)
    values = program.module()(x)
    for case, module, value in zip(DEFAULTS, model, values, strict=False):
        assert_within({"value": value}, {"value": expect(case, module, x, x)["value"]}, x)
    torch.testing.assert_close(values, model(x))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_torch_func_keeps_the_float32_bounds(case):
    """This is the plain formula in float32, which MPS and exported programs run too."""
    x = inputs.wide_range(torch.float32, inputs.LARGEST / max(1, case.arguments.get("omega", 1)))
    x = x.view(8, -1) if case.has_rows else x
    module, grad = case.build(channels=len(x)), inputs.upstream(x.shape)
    x = tamed(case, module, x) if case.name == "raf" else x

    def call(x, parameters):
        return torch.func.functional_call(module, parameters, x)

    torch.manual_seed(NOISE_SEED)
    value, pull_back = torch.func.vjp(call, x, dict(module.named_parameters()))
    dx, gradients = pull_back(grad)
    found = {"value": value, "x": dx, **gradients}
    assert_within(found, expect(case, module, x, grad), x, EARLY_OVERFLOW)


@pytest.mark.parametrize("case", [case for case in KINDS if not case.training], ids=str)
def test_per_sample_gradients_and_jacobians(case):
    module, x = case.build(dtype=torch.float64, channels=5), inputs.normal((3, 5), torch.float64)

    def total(parameters, sample):
        return torch.func.functional_call(module, parameters, sample).sum()

    per_sample = torch.vmap(torch.func.grad(total, (0, 1)), (None, 0))
    gradients, dx = per_sample(dict(module.named_parameters()), x)
    values = torch.vmap(module)(x)
    for i, sample in enumerate(x):
        found = {"value": values[i], "x": dx[i], **{k: v[i] for k, v in gradients.items()}}
        torch.testing.assert_close(found, check(case, module, sample, torch.ones_like(sample)))
    jacobian = torch.autograd.functional.jacobian(module, x)
    torch.testing.assert_close(torch.func.jacfwd(module)(x), jacobian)
