"""RAF with a rational for each group of channels."""

import copy
import pickle

import pytest
import torch
from support import inputs
from support.backends import kernel_calls
from support.cases import DTYPES, ratio, variant
from support.exact import assert_within, expect, run

import fourier_act as fa
from fourier_act.integrations.saving.recipes import build, recipe_of

GROUPS = 3
CASES = [
    variant("raf", "default"),
    ratio("A", 5, 4),
    ratio("B", 5, 4),
    ratio("C", 4, 1),
    ratio("A", 16, 16),
]


def grouped(case, channels, axis=-1, device="cpu", dtype=torch.float32):
    """The module, and each group's rational as a module by itself. No two are the same."""
    parts = [case.build(device, dtype) for _ in range(GROUPS)]
    module = fa.RationalActivation(**case.arguments, groups=GROUPS, channels=channels, axis=axis)
    module.to(device, dtype)
    for name, parameter in module.named_parameters():
        for index, part in enumerate(parts):
            parameter.data[index] = getattr(part, name).data.mul_(1 - index / 8)
    return module, parts


def check_groups(case, x, axis):
    module, parts = grouped(case, x.shape[axis], axis, x.device, x.dtype)
    grad = inputs.upstream(x.shape, x.dtype, x.device)
    found = run(module, x, grad)
    for index, part in enumerate(parts):
        x_part, grad_part = (each.chunk(GROUPS, axis)[index] for each in (x, grad))
        own = {name: found[name].chunk(GROUPS, axis)[index] for name in ("value", "x")}
        own |= {name: found[name][index] for name in case.learnable}
        assert_within(own, expect(case, part, x_part, grad_part), x_part)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_out_to_65504(kernels, case, dtype):
    """Rows that are no multiple of four, and groups that end inside a vector."""
    x = inputs.wide_range(dtype)[::3][: 45 * 15].view(15, 45).T.contiguous()
    check_groups(case, x.to(kernels.device), -1)


@pytest.mark.parametrize("shape", [(5, 6, 3), (2, 3, 300)], ids=str)
def test_channels_before_the_last_axis(kernels, shape):
    check_groups(CASES[1], 4 * inputs.normal(shape, device=kernels.device), 1)


def test_far_out_everything_that_fits_is_finite(kernels):
    x = inputs.far_range(torch.float32)[:510].view(-1, 6).to(kernels.device)
    found = run(grouped(ratio("A", 5, 5), 6, device=x.device)[0], x, torch.ones_like(x))
    assert all(result.isfinite().all() for result in found.values())


def test_a_bias_gradient_does_not_count_a_far_element_again():
    """In a row that is walked by itself, with coefficients that all channels share."""
    block = fa.FeedForward(4, 8, "raf")
    x, found = 1e3 * inputs.normal((1, 4)), []
    for name in ("cpu", "reference"):
        with fa.use_backend(name):
            leaves = [block.fc1.bias, *block.act.parameters()]
            found.append(torch.autograd.grad(block(1e3 * x).sum(), leaves))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_the_same_bits_at_any_thread_count():
    module, x = grouped(CASES[0], 6000)[0], torch.randn(9, 6000)
    before, runs = torch.get_num_threads(), []
    for count in (1, 3, before):
        torch.set_num_threads(count)
        runs.append(run(module, x, x))
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)


def test_one_kernel_each_way_and_the_function_gives_the_modules_bits():
    module, x = grouped(CASES[1], 6, axis=1)[0], inputs.normal((2, 6, 5))
    with kernel_calls() as calls:
        found = run(module, x, x)
    assert len(calls) == 2
    assert torch.equal(fa.functional.raf(x, *module.parameters(), axis=1), found["value"])


def test_gradcheck():
    module = grouped(CASES[2], 6, dtype=torch.float64)[0]
    leaves = [inputs.normal((2, 6), torch.float64).requires_grad_(), *module.parameters()]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *leaves: fa.functional.raf(*leaves, "B"), leaves)


def test_version_d_draws_for_each_group():
    module = fa.RationalActivation(version="D", groups=2, channels=4)
    y = module(torch.ones(4))
    assert y[0] == y[1] != y[2] == y[3]
    assert module.eval()(torch.ones(4)).unique().numel() == 1


def test_it_is_selected_stored_traced_and_fused_in_a_block():
    block = fa.get_ffn("raf", 4, 6, raf_groups=GROUPS)
    module, x = block.act, torch.randn(5, 6)
    assert (module.numerator.shape, module.denominator.shape) == ((3, 6), (3, 4))
    module.numerator.data *= torch.rand(3, 1)
    rebuilt = build(recipe_of(module), None)
    rebuilt.load_state_dict(module.state_dict())
    for twin in (
        rebuilt,
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module).half().freeze(),
        torch.fx.symbolic_trace(torch.nn.Sequential(module)),
        torch.export.export(module, (x,)).module(),
        torch.compile(module, backend="aot_eager", fullgraph=True),
    ):
        torch.testing.assert_close(twin(x), module(x))
    torch.testing.assert_close(block(x[:, :4]), block.fc2(module(block.fc1(x[:, :4]))))
    assert fa.get_activation("raf", 6, raf_groups=1).numerator.shape == (6,)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fa.RationalActivation(groups=0), "groups must be at least 1"),
        (lambda: fa.RationalActivation(groups=2), "channels must be given"),
        (lambda: fa.get_activation("raf", raf_groups=2), "needs its channel count"),
        (lambda: fa.get_activation("raf", 9, raf_groups=2), "must divide the 9 channels"),
        (lambda: fa.get_activation("raf", 4, raf_groups=2, raf_input_scaling=True), "must be 1"),
        (lambda: fa.get_activation("raf", 4, raf_groups=2)(torch.ones(6)), "must have 4 channels"),
        (lambda: fa.functional.raf(torch.ones(4), torch.ones(2, 3), torch.ones(3)), "same groups"),
        (lambda: fa.functional.raf(torch.ones(3), *torch.ones(2, 2, 3)), "must divide"),
        (lambda: fa.functional.raf(torch.ones(4), *torch.ones(2, 2, 3), axis=1), "axis 1"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
