"""Sums over many elements. test_accuracy.py checks each term."""

import math
from contextlib import contextmanager

import pytest
import torch
from support import inputs
from support.backends import each_fused_backend, each_set_of_kernels, kernel_calls
from support.cases import CASES, DEFAULTS, KINDS, pick
from support.exact import assert_within, check, expect, run

import fourier_act as fa

LEARNING = [case for case in CASES if case.learnable]
# The shape of a small input, its channel axis, and the axis along which it is repeated.
ARRANGEMENTS = {
    "shared": ((1, 64), None, 0),
    "channels last": ((1, 24), -1, 0),
    "channels first": ((2, 3, 1), 1, 2),
}


@pytest.mark.parametrize("case", LEARNING, ids=str)
def test_a_shared_parameters_gradient(kernels, case):
    """On ordinary input, where no huge term can hide an error in the others."""
    x = inputs.normal((3, 23), device=kernels.device)
    check(case, case.build(x.device), x, inputs.upstream(x.shape, device=x.device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("id_", "arrangement"),
    [
        *[(id_, arrangement) for id_ in ("fourier", "mpelu") for arrangement in ARRANGEMENTS],
        ("fourier:K=3", "channels last"),
        ("raf", "shared"),
        ("raf:scaled", "shared"),
    ],
)
def test_a_long_sum_does_not_drift(kernels, id_, arrangement, dtype):
    """The same terms again and again, so that the roundings of a long float32 sum would add up."""
    (case,), (shape, axis, along) = pick(id_), ARRANGEMENTS[arrangement]
    slow = kernels.interpreted or kernels.name == "reference"
    size = 2**15 if slow else 2**18 if kernels.simulated else 2**22
    repeats = size // math.prod(shape) + 1
    x = inputs.normal(shape, dtype, kernels.device)
    grad = inputs.upstream(shape, dtype, x.device).abs()
    module = case.build(x.device, dtype, None if axis is None else shape[axis], axis or -1)
    counts = [repeats if dim == along else 1 for dim in range(len(shape))]

    found = run(module, x.repeat(counts), grad.repeat(counts))
    for name in ("value", "x"):
        found[name] = found[name].narrow(along, -1, 1)
    assert_within(found, expect(case, module, x, grad, repeats))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("id_", "axis"),
    [("fourier", None), ("fourier", 1), ("mpelu", -1), ("raf:scaled", None), ("eelu:training", 0)],
)
@pytest.mark.parametrize(
    "kernels", [t for t in each_set_of_kernels() if t.name != "reference"], indirect=True, ids=str
)
def test_the_same_bits_on_every_run_and_at_any_thread_count(kernels, id_, axis, dtype):
    (case,) = pick(id_)
    shape, counts = ((3, 5, 67), (1, 1)) if kernels.simulated else ((29, 37, 131), (1, 1, 2, 3))
    x = torch.randn(shape, dtype=dtype, device=kernels.device)
    module = case.build(x.device, dtype, None if axis is None else shape[axis], axis or 0)
    grad, runs = torch.randn_like(x), []
    for count in counts:
        with threads(count):
            runs.append(run(module, x, grad))
    for again in runs[1:]:
        assert all(torch.equal(again[name], result) for name, result in runs[0].items())


@pytest.mark.parametrize("case", [case for case in KINDS if case.learnable], ids=str)
@pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)
def test_one_pass_each_way_gives_every_gradient(backend, case):
    x = inputs.normal((4, 8), device=backend.device)
    module = case.build(x.device, channels=8)
    with kernel_calls() as calls:
        run(module, x, torch.ones_like(x))
    _, backward = calls
    assert backward.dx is not None
    assert backward.dtable is not None


@pytest.mark.parametrize(
    "case",
    [case for case in DEFAULTS if case.learnable]
    + pick(*[f"raf:version={version}" for version in "BCDN"], "raf:scaled"),
    ids=str,
)
def test_every_parameter_learns_from_its_default_start(backend, case):
    x = torch.randn(64, 3, device=backend.device)
    keys = {f"raf_{key}": value for key, value in case.arguments.items()}
    module = fa.get_activation(case.name, 3, **keys).to(x.device)
    found = run(module, x, torch.randn_like(x))
    for name in case.learnable:
        assert found[name].abs().min() > 1e-6, name
