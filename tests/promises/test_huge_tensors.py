"""Indices and offsets that do not fit 32 bits."""

import re
from pathlib import Path

import pytest
import torch
from support import inputs
from support.backends import each_fused_backend
from support.cases import pick
from support.exact import assert_within, check, expect

import fourier_act as fa

BFLOAT16_BYTES = 2

pytestmark = pytest.mark.xdist_group("much_memory")  # so that no two run at once


def require_memory(device, tensors):
    """Skips unless there is room, with some to spare, for this many tensors of 2^31 elements."""
    if free_bytes(device) < 1.25 * tensors * 2**31 * BFLOAT16_BYTES:
        pytest.skip("not enough free memory")


def free_bytes(device):
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    machine, group = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not machine.exists():
        return 0
    free = 1024 * int(re.search(r"MemAvailable:\s*(\d+)", machine.read_text())[1])
    if group.exists() and (limit := group.read_text().strip()).isdigit():
        free = min(free, int(limit) - int(group.with_name("memory.current").read_text()))
    return free


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [t for t in each_fused_backend() if not t.simulated], indirect=True, ids=str
)
def test_more_than_2_to_the_31_elements(backend):
    require_memory(backend.device, tensors=2)
    (case,), period = pick("fourier"), 65521  # a prime, so a wrapped index lands on another value
    repeats = 2**31 // period + 100
    row = inputs.normal((period,), torch.bfloat16, backend.device)
    module = case.build(row.device)
    x = fa.functional.identity(row.expand(repeats, period)).requires_grad_()  # faster than repeat
    assert x.is_contiguous()
    sampled = [0, repeats // 2, 2**31 // period, repeats - 1]

    value = module(x)
    values = value.detach()[sampled]
    value.untyped_storage().resize_(0)  # leaves room for the gradient
    dx, coefficients = torch.autograd.grad(value, [x, module.coefficients], x.detach())
    bounds = expect(case, module, row, row, repeats)
    for value_row, dx_row in zip(values, dx[sampled], strict=True):
        assert_within({"value": value_row, "x": dx_row, "coefficients": coefficients}, bounds)


@pytest.mark.parametrize(("id_", "channels"), [("mpelu", None), ("mpelu", 40), ("abs_relu", None)])
def test_rows_more_than_2_to_the_31_elements_apart(backend, id_, channels):
    require_memory(backend.device, tensors=1)
    (case,), stride = pick(id_), 2**30 + 8
    storage = torch.empty(2 * stride + 80, dtype=torch.bfloat16, device=backend.device)
    x, grad = (storage.as_strided((3, 40), (stride, 1), offset) for offset in (0, 40))
    x.copy_(inputs.normal(x.shape))
    grad.copy_(inputs.upstream(x.shape))
    check(case, case.build(x.device, channels=channels), x, grad)
