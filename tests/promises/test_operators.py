"""Direct calls of the two registered operators."""

import pytest
import torch
from functorch.compile import aot_function, nop
from hypothesis import given, settings
from hypothesis import strategies as st
from support import inputs
from support.backends import each_fused_backend
from support.cases import KINDS

import fourier_act as fa
from fourier_act.contract.formulas import needs_seed
from fourier_act.contract.op import Op, Wanted

SHAPE = (3, 4, 20)
FOURIER = Op("fourier", (2, 0), (1.0,))


def forward(backend, op, x, table=None, up=None, seed=None, **backward_only):
    return torch.ops.fourier_act.forward(x, table, up, seed, backend, *op)


def backward(backend, op, x, grad, wanted, table=None, up=None, seed=None):
    return torch.ops.fourier_act.backward(x, table, up, seed, grad, list(wanted), backend, *op)


def valid_call(device):
    x, table = inputs.normal(SHAPE, device=device), inputs.normal((20, 5), device=device)
    return {"op": FOURIER, "x": x, "table": table, "grad": x, "wanted": Wanted(dx=True)}


@pytest.mark.parametrize("case", KINDS[1:], ids=str)
@pytest.mark.parametrize("backend", ["reference", "cpu"], indirect=True)
def test_opcheck(backend, case):
    op, table = case.build(channels=20).bind()
    x, up = inputs.normal(SHAPE).transpose(0, 1), inputs.upstream(SHAPE).transpose(0, 1)
    seed = torch.tensor(5) if needs_seed(op) else None
    table = table if table is None else table.detach()
    wanted = [True, table is not None, True, True, True, True]
    arguments = (x, table, up, seed, x, wanted, backend.name, *op)
    torch.library.opcheck(torch.ops.fourier_act.backward, arguments)
    # opcheck gives eager backward a broadcast gradient and traced backward a dense one. A sum's
    # order follows the layout, and in float32 that shows in a total whose terms cancel.
    leaves = [t if t is None else t.double().requires_grad_() for t in (x, table, up)]
    torch.library.opcheck(torch.ops.fourier_act.forward, (*leaves, seed, backend.name, *op))


@pytest.mark.parametrize("case", KINDS[1:], ids=str)
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_traced_backward_has_the_bits_of_eager_backward_for_one_layout(backend, case):
    op, table = case.build(channels=20).bind()
    tensors = inputs.normal(SHAPE), table, inputs.upstream(SHAPE)
    x, table, up = (t if t is None else t.detach().requires_grad_() for t in tensors)
    seed = torch.tensor(5) if needs_seed(op) else None

    def function(x, table, up, seed):
        return forward(backend.name, op, x, table, up, seed)

    leaves = [each for each in (x, table, up) if each is not None]
    eager, traced = (
        torch.autograd.grad(each(x, table, up, seed), leaves, inputs.upstream(SHAPE))
        for each in (function, aot_function(function, nop))
    )
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


BAD_CALLS = [
    ("x", {"x": zeros(*SHAPE, dtype=torch.int32)}),
    ("x", {"x": zeros(3, 4, 21), "grad": zeros(3, 4, 21)}),
    ("table", {"table": None}),
    ("table", {"table": zeros(4)}),
    ("table", {"table": zeros(20, 6)}),
    ("table", {"table": zeros(1, 20, 5)}),
    ("table", {"table": zeros()}),
    ("table", {"table": zeros(5, dtype=torch.float16)}),
    ("table", {"table": zeros(5, dtype=torch.float64)}),
    ("table", {"op": Op("relu")}),
    ("table", {"op": Op("rational", (2, 2, 0), rows=2)}),
    ("up", {"up": zeros(3, 4, 1)}),
    ("up", {"up": zeros(*SHAPE, dtype=torch.float16)}),
    ("seed", {"op": FOURIER._replace(dropout=0.5)}),
    ("seed", {"op": FOURIER._replace(dropout=0.5), "seed": zeros(0, dtype=torch.int64)}),
    ("seed", {"op": FOURIER._replace(dropout=0.5), "seed": zeros(dtype=torch.int8)}),
    ("dropout", {"op": FOURIER._replace(dropout=1.5)}),
    ("dropout", {"op": FOURIER._replace(dropout=float("nan"))}),
    ("functor", {"op": Op("gelux")}),
    ("sizes", {"op": FOURIER._replace(sizes=())}),
    ("sizes", {"op": FOURIER._replace(sizes=(65, 0)), "table": zeros(131)}),
    ("sizes", {"op": FOURIER._replace(sizes=(3, -2))}),
    ("sizes", {"op": Op("rational", (17, 1, 0)), "table": zeros(19)}),
    ("sizes", {"op": Op("rational", (2, 2, 4)), "table": zeros(5)}),
    ("constants", {"op": FOURIER._replace(constants=())}),
    ("constants", {"op": FOURIER._replace(constants=(1.0,) * 9)}),
    ("axis", {"op": FOURIER._replace(axis=3)}),
    ("axis", {"op": FOURIER._replace(axis=-(2**40))}),
    ("rows", {"op": FOURIER._replace(rows=1)}),
    ("rows", {"op": FOURIER._replace(rows=-1)}),
    ("maxout", {"op": Op("maxout"), "table": None, "x": zeros(4)}),
    ("maxout", {"op": Op("maxout"), "table": None, "x": zeros(3, 0, 4)}),
]
BAD_BACKWARD_CALLS = [
    ("grad", {"grad": zeros(3, 4)}),
    ("grad", {"grad": zeros(*SHAPE, dtype=torch.bfloat16)}),
    ("grad", {"op": Op("maxout"), "table": None}),
    ("wanted", {"wanted": Wanted(dup=True)}),
    ("wanted", {"wanted": Wanted(dx_sums=True)}),
    ("wanted", {"wanted": [True] * 7}),
    ("wanted", {"wanted": Wanted(dtable=True), "op": Op("relu"), "table": None}),
]


@pytest.mark.parametrize(
    ("operator", "argument", "changes"),
    [(forward, *call) for call in BAD_CALLS]
    + [(backward, *call) for call in BAD_CALLS + BAD_BACKWARD_CALLS],
)
def test_a_bad_argument_is_named(backend, operator, argument, changes):
    moved = {k: v.to(backend.device) if torch.is_tensor(v) else v for k, v in changes.items()}
    with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b"):
        operator(backend.name, **{**valid_call(backend.device), **moved})


@pytest.mark.parametrize("operator", [forward, backward])
@pytest.mark.parametrize("name", ["gpu", "layout"])
def test_an_unknown_backend_is_named(operator, name):
    with pytest.raises(ValueError, match="reference, cpu, triton, cuda"):
        operator(name, **valid_call("cpu"))


@pytest.mark.parametrize("operator", [forward, backward])
@pytest.mark.parametrize("operand", ["x", "table"])
def test_mixed_devices_are_refused(operator, operand):
    call = valid_call("cpu")
    with pytest.raises(ValueError, match="device"):
        operator("cpu", **{**call, operand: call[operand].to("meta")})


# Each with the width of its table.
FUNCTORS = [
    (Op("tanh"), 0),
    (Op("maxout"), 0),
    (Op("abs_relu", rows=1, centering=0.5), 0),
    (Op("eelu_noisy", constants=(0.3,)), 3),
    (Op("fourier", (3, 1), (0.0,)), 8),
    (Op("rational", (2, 2, 0)), 5),
    (Op("rational", (1, 1, 2), rows=2), 4),
]


@st.composite
def calls(draw, device):
    """Arguments of the right kinds, in combinations that no module may ever make."""
    op, width = draw(st.sampled_from(FUNCTORS))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 17]), max_size=3))
    op = op._replace(axis=draw(st.integers(-2, 1)), dropout=draw(st.sampled_from([0, 0, 0.4, 1])))
    per_channel = draw(st.booleans()) and -len(shape) <= op.axis < len(shape)
    table_shape = (shape[op.axis], width) if per_channel else (width,)
    gated = draw(st.booleans())
    dx, dtable, dup, value, dx_sums, dup_sums = (draw(st.booleans()) for _ in Wanted._fields)
    dtable, dup = dtable and width > 0, dup and gated
    grad_shape = shape[:-2] + shape[-1:] if op.functor == "maxout" else shape
    return {
        "op": op,
        "x": inputs.normal(shape, torch.float64, device),
        "table": inputs.upstream(table_shape, torch.float64, device) / 2 if width else None,
        "up": inputs.normal(shape, torch.float64, device, seed=4) if gated else None,
        "seed": torch.tensor(draw(st.integers(-(2**63), 2**63 - 1)), device=device)
        if needs_seed(op)
        else None,
        "grad": inputs.upstream(grad_shape, torch.float64, device),
        "wanted": Wanted(dx, dtable, dup, value, dx and dx_sums, dup and dup_sums),
    }


def outcome(operator, name, call):
    with fa.use_backend(name):
        try:
            return operator(name, **call)
        except (TypeError, ValueError) as refusal:
            return str(refusal)


@pytest.mark.slow
@pytest.mark.parametrize("backend", each_fused_backend(), indirect=True, ids=str)
def test_any_call_is_refused_or_agrees_with_the_plain_formula(backend):
    @settings(max_examples=60 if backend.name == "triton" else 400)
    @given(calls(backend.device))
    def holds(call):
        for operator in (forward, backward):
            found, expected = (outcome(operator, n, call) for n in (backend.name, "reference"))
            if isinstance(expected, str):
                assert found == expected
            else:
                torch.testing.assert_close(found, expected)

    holds()
