"""The kernel contract on CPU: every walk, option and result, against the reference backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import assert_close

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
    st.sampled_from([(131, 1045, 1), (1031, 131, 1), (11, 301, 7)]),
)


def operand(shape, dtype, kind):
    outer, channels, inner = shape
    if kind == "sliced":
        return torch.randn(outer, 2 * channels + 1, inner).to(dtype)[:, 1 : channels + 1]
    if kind == "expanded":
        return torch.randn(()).to(dtype).expand(shape)
    return torch.randn(shape).to(dtype)


@pytest.mark.slow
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


# (outer, channels, inner). They straddle the vector, block, panel, noise and task sizes.
PANELS = [(3, 5, 2), (2, 2, 19), (70, 9, 64), (2, 130, 300), (1, 3, 11003), (2, 1100, 3)]
ROW_OPS = [op for op in OPS if op.rows]


def along_channels(op, x, table, up, seed, grad):
    """Every result of the kernel itself, on (outer, channels, inner) operands."""
    backend = backends.load("cpu", "cpu")
    layout = (*x.shape, x.stride(0), up.stride(0), grad.stride(0))
    output, dx, dup, value = (torch.empty(x.shape, dtype=x.dtype) for _ in range(4))
    dtable = None if table is None else torch.empty_like(table)
    backend.forward_kernel(op, layout, x, table, up, seed, output)
    backend.backward_kernel(
        op, layout, x, table, up, seed, grad, dx, dtable, dup, value, None, None
    )
    return {"output": output, "dx": dx, "dtable": dtable, "dup": dup, "value": value}


def panel_operands(op, shape, dtype):
    x, up, grad = (operand(shape, dtype, kind) for kind in ("sliced", "dense", "sliced"))
    x[0, :, 0] = 2  # a constant row
    x[0, :2, 1] = 9  # tied extremes
    width = signature(op).width
    table = 0.2 + 0.5 * torch.rand(width, dtype=COMPUTE_DTYPE[dtype]) if width else None
    return x, table, up, torch.tensor(0x1234_5678_9ABC_DEF1) if op.dropout else None, grad


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@pytest.mark.parametrize("dtype", COMPUTE_DTYPE, ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("op", ROW_OPS, ids=lambda op: op.functor)
@pytest.mark.parametrize("shape", PANELS, ids=str)
def test_row_statistics_along_the_channels(instruction_set, dtype, dropout, op, shape):
    op = op._replace(dropout=dropout)
    x, table, up, seed, grad = operands = panel_operands(op, shape, dtype)
    with cpu.use_instruction_set(instruction_set):
        found = along_channels(op, *operands)

    # Dropout counts elements in the kernel's order, so its factors are drawn before transposing.
    reference, ones = backends.load("reference", "cpu"), torch.ones(shape, dtype=torch.float64)
    keep = reference.forward(Op("identity", dropout=dropout), ones, None, None, seed)
    x, up, grad = (tensor.double().mT for tensor in (x, keep * up, grad))
    wanted = Wanted(True, table is not None, True, True)
    wide_table = None if table is None else table.double()
    exact = reference.backward(op._replace(dropout=0.0), x, wide_table, up, None, grad, wanted)
    value = exact.value.mT
    expected = {"output": value, "value": value, "dx": exact.dx.mT, "dup": exact.dup.mT * keep}
    error = 1e-11 if dtype == torch.float64 else 3e-5
    for name, tensor in expected.items():
        assert_close(name, found[name], tensor.to(dtype), error)
    if table is not None:
        assert_close("dtable", found["dtable"], exact.dtable.to(table.dtype), error)


@pytest.mark.parametrize("op", ROW_OPS, ids=lambda op: op.functor)
def test_along_the_channels_a_nan_spoils_only_its_row(op):
    x, *others = panel_operands(op, (2, 5, 11), torch.float32)
    x[0, 3, 0] = x[1, 0, 10] = torch.nan
    found = along_channels(op, x, *others)["output"]
    assert torch.equal(found.isnan(), x.isnan().any(1, keepdim=True).expand_as(x))


def test_along_the_channels_a_huge_mean_is_finite():
    op = Op("abs_relu", rows=ROWS_CENTERED, centering=0.5)
    x, ones = torch.full((2, 300, 9), 2.0**122), torch.ones(2, 300, 9)
    assert torch.equal(along_channels(op, x, None, ones, None, ones)["output"], x / 2)


def test_along_the_channels_sums_do_not_depend_on_the_threads():
    op = Op("rational", (5, 4, 0), rows=ROWS_SCALED)
    operands, threads = panel_operands(op, (9, 130, 300), torch.float32), torch.get_num_threads()
    sums = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            sums.append(along_channels(op, *operands)["dtable"].tolist())
    finally:
        torch.set_num_threads(threads)
    assert sums[0] == sums[1] == sums[2]
