"""The kernel contract on CPU: every walk, option and result, against the reference backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fourier_act import backends
from fourier_act.backends import cpu
from fourier_act.contract.formulas import needs_seed, signature
from fourier_act.contract.op import COMPUTE_DTYPE, ROWS_CENTERED, ROWS_SCALED, Op, Wanted

OPS = [
    Op("fourier", (2, 0), (0.7,)),
    Op("fourier", (5, 1), (0.0,)),
    Op("rational", (5, 4, 0)),
    Op("rational", (3, 2, 2), rows=ROWS_SCALED),
    Op("rational", (8, 9, 0)),
    Op("abs_relu", rows=ROWS_CENTERED, centering=0.5),
    Op("prelu"),
    Op("silu"),
    Op("eelu_noisy", (), (0.5,)),
]
# They straddle the vector, block, tile, noise and task sizes.
SHAPES = st.one_of(
    st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(1, 70)),
    st.sampled_from(
        [(1, 1, 40001), (1100, 3, 1), (600, 67, 1), (9, 2100, 1), (70, 3, 515), (2, 2, 17000)]
    ),
)


def operand(shape, dtype, kind):
    outer, channels, inner = shape
    if kind == "sliced":
        return torch.randn(outer, 2 * channels + 1, inner).to(dtype)[:, 1 : channels + 1]
    if kind == "expanded":
        return torch.randn(()).to(dtype).expand(shape)
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@settings(max_examples=120)
@given(shape=SHAPES, op=st.sampled_from(OPS), data=st.data())
def test_every_result_matches_the_reference(instruction_set, shape, op, data):
    torch.manual_seed(0)
    dtype = data.draw(st.sampled_from(list(COMPUTE_DTYPE)))
    flag, kinds = st.booleans(), ["dense", "sliced"]
    x = operand(shape, dtype, data.draw(st.sampled_from(kinds)))
    up = operand(shape, dtype, data.draw(st.sampled_from(kinds))) if data.draw(flag) else None
    grad = operand(shape, dtype, data.draw(st.sampled_from([*kinds, "expanded"])))
    if shape[2] == 1:
        x, up, grad = (None if t is None else t.squeeze(2) for t in (x, up, grad))
    op = op._replace(axis=1, dropout=data.draw(st.sampled_from([0.0, 0.3])))
    seed = torch.tensor(0x1234_5678_9ABC_DEF1) if needs_seed(op) else None
    table, width = None, signature(op).width
    if width:
        channels = shape[1:2] if op.functor != "rational" and data.draw(flag) else ()
        table = 0.2 + 0.5 * torch.rand(*channels, width, dtype=COMPUTE_DTYPE[dtype])
    dx, dup = data.draw(flag), up is not None and data.draw(flag)
    # Where the kernel cannot sum the columns, PyTorch sums the rounded gradient.
    in_kernel = not op.rows and (x.dim() == 2 or table is None or table.dim() == 1)
    sums = data.draw(flag) and (in_kernel or dtype.itemsize > 2)
    dtable = table is not None and data.draw(flag)
    wanted = Wanted(dx, dtable, dup, data.draw(flag), dx and sums, dup and sums)

    def run(name):
        backend = backends.load(name, "cpu")
        output = backend.forward(op, x, table, up, seed)
        return output, *backend.backward(op, x, table, up, seed, grad, wanted)

    with cpu.use_instruction_set(instruction_set):
        results = run("cpu")
    for name, got, expected in zip(
        ("output", *Wanted._fields), results, run("reference"), strict=True
    ):
        assert (got is None) == (expected is None), name
        if got is None:
            continue
        error = 1e-11 if dtype == torch.float64 else 3e-5
        # A sum that cancels is as inexact as its terms, of which there are this many.
        terms = x.numel() // got.numel() if name in ("dtable", "dx_sums", "dup_sums") else 1
        size = 1 + expected.abs().max().item() + terms**0.5
        ulp = torch.finfo(got.dtype).eps
        torch.testing.assert_close(got, expected, rtol=ulp, atol=error * size, msg=name)
