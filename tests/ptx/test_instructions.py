"""Each instruction's result, against cases worked out from the PTX ISA or against PyTorch."""

import math
import re
import struct

import pytest
import torch

from ptx.device import DEVICE
from ptx.programs import run
from ptx.syntax import Unsupported

INF, NAN = math.inf, math.nan
TINY = 2.0**-140  # a subnormal float32
MIN32, MIN64 = -(2**31), -(2**63)


def f32(x):
    return 0x7FFFFFFF if x != x else struct.unpack("<I", struct.pack("<f", x))[0]


def f64(x):
    return struct.unpack("<Q", struct.pack("<d", x))[0]


def evaluate(statements, result):
    """The bits that the statements leave in that register."""
    if result[1] == "p":
        statements, result = f"{statements} selp.b32 %r7, 1, 0, {result};", "%r7"
    bits = {"h": 16, "r": 32, "d": 64}[result[1]]
    output = run(f"{statements} st.global.b{bits} [%to], {result};", threads=1)
    return output.view(torch.int64)[0, 0].item() % 2**64, bits


def literal(value, wide):
    if isinstance(value, int):
        return str(value)
    return f"0d{f64(value):016X}" if wide else f"0f{f32(value):08X}"


# The opcode, the kind of register that it writes, its operands, and the result.
CASES = [
    ("add.s32", "r", [2**31 - 1, 1], MIN32),
    ("add.s64", "d", [2**32 - 1, 1], 2**32),
    ("sub.u16", "h", [1, 2], 0xFFFF),
    ("mul.lo.s64", "d", [2**33 + 1, -3], -3 * 2**33 - 3),
    ("mul.hi.u32", "r", [-1, -1], 2**32 - 2),
    ("mul.hi.s32", "r", [-1, 5], -1),
    ("mul.hi.u64", "d", [2**63, 6], 3),
    ("mul.wide.s32", "d", [-2, 2**30], MIN32),
    ("mul.wide.u32", "d", [-2, 2], 2**33 - 4),
    ("mul.wide.u16", "r", [0xFFFF, 0xFFFF], 0xFFFE0001),
    ("mad.lo.s32", "r", [3, -4, 5], -7),
    ("mad.hi.u32", "r", [2**31, 4, 5], 7),
    ("mad.wide.s32", "d", [-1, 2, 2**40], 2**40 - 2),
    ("div.s32", "r", [-7, 2], -3),
    ("div.u32", "r", [-7, 2], 2**31 - 4),
    ("div.s64", "d", [MIN64, -1], MIN64),
    ("rem.u32", "r", [-1, 10], 5),
    ("min.s32", "r", [-1, 1], -1),
    ("min.u32", "r", [-1, 1], 1),
    ("max.s64", "d", [-1, 1], 1),
    ("abs.s32", "r", [-5], 5),
    ("neg.s64", "d", [5], -5),
    ("and.b64", "d", [2**40 + 6, 2**40 + 3], 2**40 + 2),
    ("or.b32", "r", [6, 3], 7),
    ("xor.b16", "h", [6, 3], 5),
    ("not.b32", "r", [1], -2),
    ("mov.b64", "d", [2**40], 2**40),
    ("selp.b32", "r", [7, 8, 1], 7),
    ("selp.f64", "d", [7.0, 8.0, 0], 8.0),
    ("and.pred", "p", [-1, 0], 0),
    ("or.pred", "p", [-1, 0], 1),
    ("xor.pred", "p", [-1, 1], 0),
    ("not.pred", "p", [1], 0),
    ("shl.b32", "r", [1, 32], 0),
    ("shl.b64", "d", [1, 32], 2**32),
    ("shr.u32", "r", [-1, 28], 15),
    ("shr.s32", "r", [-16, 2], -4),
    ("shr.s32", "r", [-16, 200], -1),
    ("shr.b64", "d", [-1, 64], 0),
    ("shf.l.wrap.b32", "r", [0xAABBCCDD, 0x11223344, 40], 0x223344AA),
    ("shf.l.clamp.b32", "r", [0xAABBCCDD, 0x11223344, 40], 0xAABBCCDD),
    ("shf.r.wrap.b32", "r", [0xAABBCCDD, 0x11223344, 40], 0x44AABBCC),
    ("shf.r.clamp.b32", "r", [0xAABBCCDD, 0x11223344, 40], 0x11223344),
    ("bfe.u32", "r", [0xABCD, 4, 8], 0xBC),
    ("bfe.s32", "r", [0xABCD, 4, 8], 0xBC - 256),
    ("bfe.s32", "r", [MIN32, 28, 8], -8),
    ("bfe.s32", "r", [MIN32, 40, 1], -1),
    ("bfe.s32", "r", [-1, 4, 256], 0),
    ("bfi.b32", "r", [0xFAB, 0x11111111, 8, 8], 0x1111AB11),
    ("bfi.b64", "d", [7, 5, 32, 32], 7 * 2**32 + 5),
    ("bfi.b32", "r", [7, 5, 32, 4], 5),
    ("clz.b64", "r", [1], 63),
    ("clz.b32", "r", [0], 32),
    ("popc.b32", "r", [0xF1], 5),
    ("prmt.b32", "r", [0x33221180, 0x77665544, 0x9871], 0x00FF7711),
    ("lop3.b32", "r", [0xF0, 0xCC, 0xAA, 0x1A], 0x1A),
    ("setp.lt.s32", "p", [-1, 0], 1),
    ("setp.lt.u32", "p", [-1, 0], 0),
    ("setp.hs.u64", "p", [2**32, 1], 1),
    ("setp.ne.b64", "p", [2**32, 0], 1),
    ("setp.ne.f32", "p", [NAN, 1.0], 0),
    ("setp.neu.f32", "p", [NAN, 1.0], 1),
    ("setp.geu.f64", "p", [0.5, 1.0], 0),
    ("setp.eq.f32", "p", [0.0, -0.0], 1),
    ("setp.gt.f32", "p", [TINY, 0.0], 1),
    ("setp.gt.ftz.f32", "p", [TINY, 0.0], 0),
    ("setp.num.bf16", "p", [0x7F81, 0], 0),
    ("setp.nan.f16", "p", [0x7C00, 0], 0),
    ("add.f32", "r", [1.0, 2.0**-24], 1.0),
    ("add.rp.f32", "r", [1.0, 2.0**-30], 1 + 2.0**-23),
    ("sub.rz.f64", "d", [1.0, 2.0**-80], 1 - 2.0**-53),
    ("add.sat.f32", "r", [INF, -INF], 0.0),
    ("mul.f32", "r", [TINY, 2.0], 2 * TINY),
    ("mul.ftz.f32", "r", [-TINY, 2.0**100], -0.0),
    ("mul.ftz.f32", "r", [2.0**-70, 2.0**-70], 0.0),
    ("mul.f32", "r", [INF, 0.0], NAN),
    ("fma.rn.f32", "r", [1 + 2.0**-23, 1 - 2.0**-23, -1.0], -(2.0**-46)),
    ("fma.rm.f32", "r", [2.0**-20, -(2.0**-20), 1.0], 1 - 2.0**-24),
    ("fma.rn.f64", "d", [1 + 2.0**-52, 1 - 2.0**-52, -1.0], -(2.0**-104)),
    ("div.rn.f32", "r", [1.0, 3.0], 1 / 3),
    ("rcp.rn.f64", "d", [3.0], 1 / 3),
    ("sqrt.rn.f64", "d", [2.0], math.sqrt(2)),
    ("abs.ftz.f32", "r", [-TINY], 0.0),
    ("neg.f64", "d", [0.0], -0.0),
    ("copysign.f64", "d", [-1.0, 3.0], -3.0),
    ("min.f32", "r", [0.0, -0.0], -0.0),
    ("max.f32", "r", [-0.0, 0.0], 0.0),
    ("max.f64", "d", [NAN, -1.0], -1.0),
    ("min.f32", "r", [1.0, NAN], 1.0),
    ("min.NaN.f32", "r", [1.0, NAN], NAN),
    ("max.NaN.f32", "r", [NAN, 1.0], NAN),
    ("min.NaN.xorsign.abs.f32", "r", [-5.0, 2.0], -2.0),
    ("max.xorsign.abs.f32", "r", [-5.0, -2.0], 5.0),
    ("max.NaN.bf16x2", "r", [0x7FC0_3F80, 0x0000_4000], 0x7FFF_4000),
    ("mul.f16x2", "r", [0x4000_3C00, 0x4000_C000], 0x4400_C000),
    ("add.rn.bf16", "h", [0x3F80, 0x3B80], 0x3F80),
    ("cvt.s64.s32", "d", [-1], -1),
    ("cvt.s64.u32", "d", [-1], 2**32 - 1),
    ("cvt.u32.u64", "r", [2**32 + 5], 5),
    ("cvt.s8.s32", "r", [0x180], -128),
    ("cvt.rn.f32.u32", "r", [-1], 2.0**32),
    ("cvt.rz.f32.s32", "r", [2**24 + 3], 2.0**24 + 2),
    ("cvt.rn.f64.s64", "d", [-3], -3.0),
    ("cvt.rni.s32.f32", "r", [2.5], 2),
    ("cvt.rzi.s32.f32", "r", [-2.7], -2),
    ("cvt.rmi.s64.f64", "d", [-2.1], -3),
    ("cvt.rzi.s32.f32", "r", [1e20], 2**31 - 1),
    ("cvt.rzi.s32.f32", "r", [-INF], MIN32),
    ("cvt.rzi.u32.f32", "r", [-3.0], 0),
    ("cvt.rzi.s32.f32", "r", [NAN], 0),
    ("cvt.rni.s32.f64", "r", [NAN], MIN32),
    ("cvt.rpi.f32.f32", "r", [-0.5], -0.0),
    ("cvt.sat.f32.f32", "r", [7.0], 1.0),
    ("cvt.f64.f32", "d", [TINY], TINY),
    ("cvt.rn.f32.f64", "r", [1e300], INF),
    ("cvt.rn.f16.f64", "h", [1 + 2.0**-11 + 2.0**-40], 0x3C01),
    ("cvt.rn.bf16x2.f32", "r", [1.0, -2.0], 0x3F80_C000),
    ("cvt.rn.f16x2.f32", "r", [NAN, 65520.0], 0x7FFF_7C00),
    ("ex2.approx.f32", "r", [-0.0], 1.0),
    ("ex2.approx.f32", "r", [-INF], 0.0),
    ("ex2.approx.ftz.f32", "r", [-130.0], 0.0),
    ("lg2.approx.ftz.f32", "r", [TINY], -INF),
    ("lg2.approx.f32", "r", [-1.0], NAN),
    ("rcp.approx.ftz.f32", "r", [-TINY], -INF),
    ("rcp.approx.f32", "r", [-INF], -0.0),
    ("sqrt.approx.f32", "r", [-0.0], -0.0),
    ("rsqrt.approx.f32", "r", [INF], 0.0),
    ("sin.approx.f32", "r", [-0.0], -0.0),
    ("cos.approx.f32", "r", [INF], NAN),
    ("tanh.approx.f32", "r", [TINY], TINY),
    ("tanh.approx.f32", "r", [-INF], -1.0),
    ("div.approx.f32", "r", [2.0**127, -(2.0**127)], -0.0),
    ("div.approx.f32", "r", [INF, 2.0**127], NAN),
    ("rcp.approx.ftz.f64", "d", [3.0 + 2.0**-30], 0x3FD55555_00000000),
    ("rsqrt.approx.ftz.f64", "d", [NAN], 0x7FFFFFFF_00000000),
]


@pytest.mark.parametrize(
    ("opcode", "kind", "operands", "expected"), CASES, ids=[case[0] for case in CASES]
)
def test_one_instruction(opcode, kind, operands, expected):
    sources = ", ".join(literal(each, opcode.endswith("f64")) for each in operands)
    found, bits = evaluate(f"{opcode} %{kind}0, {sources};", f"%{kind}0")
    if isinstance(expected, float):
        expected = f64(expected) if bits == 64 else f32(expected)
    assert hex(found) == hex(expected % 2**bits)


SEQUENCES = {
    "carry": ("add.cc.u32 %r1, -1, 2; addc.cc.u32 %r1, -1, 0; addc.u32 %r0, 5, %r1;", 6),
    "no carry out": ("add.cc.u32 %r1, 1, 2; addc.u32 %r1, -1, 9; addc.u32 %r0, 0, 0;", 0),
    "borrow": ("sub.cc.u32 %r1, 1, 2; subc.cc.u32 %r1, 0, -1; subc.u32 %r0, 5, %r1;", 4),
    "product": ("mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0;", 2**32 - 1),
    "pack": ("mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1};", 0x20001),
    "unpack": ("mov.b64 %d0, 0x700000003; mov.b64 {_, %r0}, %d0;", 7),
    "pair": (
        "setp.lt.f16x2 %p0|%p1, 0x4000, 0x3C003C00; selp.b32 %r0, 1, 2, %p0;@%p1 neg.s32 %r0, %r0;",
        2**32 - 2,
    ),
    "signed load": ("st.local.u8 [depot+1], 0x80; ld.local.s8 %r0, [depot+1];", 2**32 - 128),
    "vector": ("ld.global.nc.v4.u32 {%r3, %r2, %r1, %r0}, [%from+16];", 7),
    "negative offset": ("add.s64 %d0, %from, 12; ld.global.u32 %r0, [%d0+-4];", 2),
    "generic": ("cvta.local.u64 %d0, depot; st.u32 [%d0+4], 9; ld.local.u32 %r0, [depot+4];", 9),
    "scope": ("mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; }", 1),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_sequence(name):
    statements, expected = SEQUENCES[name]
    assert evaluate(statements, "%r0")[0] == expected


def map_words(statements, words):
    """Runs statements from %r0 and %r1 to %r2, with a thread for each row of `words`."""
    inputs = torch.zeros(len(words), 8, dtype=torch.int32)
    inputs[:, : words.shape[1]] = words.view(torch.int32)
    body = f"ld.global.v2.b32 {{%r0, %r1}}, [%from]; {statements} st.global.b32 [%to], %r2;"
    return run(body, inputs, blocks=len(words) // 64)[:, 0]


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_every_16_bit_number_converts_as_in_pytorch(name, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    exact = every.short().view(dtype).float()
    found = map_words(f"cvt.u16.u32 %h0, %r0; cvt.f32.{name} %r2, %h0;", every[:, None])
    torch.testing.assert_close(found.view(torch.float32), exact, rtol=0, atol=0, equal_nan=True)

    midpoints = ((exact.double() + exact.roll(1).double()) / 2).float()
    for x in midpoints, midpoints.nextafter(exact), midpoints.nextafter(exact.roll(1)):
        found = map_words(f"cvt.rn.{name}x2.f32 %r2, %r1, %r0;", x[:, None]).short().view(dtype)
        torch.testing.assert_close(found, x.to(dtype), rtol=0, atol=0, equal_nan=True)


# With a = 1 + 2^-12, rounding takes 2^-24 from a a. %r0 holds a, and %r1 that square, rounded.
SUMS_OF_PRODUCTS = {
    "mul.f32 %r2, %r0, %r0; sub.f32 %r3, %r2, %r1;": 1,
    "mul.f32 %r2, %r0, %r0; sub.f32 %r3, %r1, %r2;": -1,
    "mul.f32 %r2, %r0, %r0; neg.f32 %r4, %r2; mov.b32 %r5, %r4; add.f32 %r3, %r1, %r5;": -1,
    "mul.f32 %r2, %r0, %r0; mov.b32 %r0, 0; sub.f32 %r3, %r2, %r1;": 1,
    "mul.f32 %r2, %r0, %r0; mov.b32 %r2, %r1; sub.f32 %r3, %r2, %r1;": 0,
    "mul.rn.f32 %r2, %r0, %r0; sub.f32 %r3, %r2, %r1;": 0,
    "mul.f32 %r2, %r0, %r0; sub.rn.f32 %r3, %r2, %r1;": 0,
}


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("statements", SUMS_OF_PRODUCTS)
def test_a_product_is_fused_with_a_sum_unless_either_names_a_rounding(statements, fuses):
    given = f"mov.b32 %r0, {f32(1 + 2**-12)}; mov.b32 %r1, {f32(1 + 2**-11)};"
    with DEVICE.set(fuses=fuses):
        found, _ = evaluate(f"{given} {statements}", "%r3")
    assert found == f32(SUMS_OF_PRODUCTS[statements] * fuses * 2**-24)


def ulps(count):
    return lambda x, exact: count * 2.0 ** (exact.frexp().exponent - 24).double()


def ratio(bound):
    return lambda x, exact: bound * exact.abs()


def log_bound(x, exact):
    return 2**-22 * torch.where((x > 0.5) & (x < 2), 1, exact.abs())


def sine_bound(x, exact):
    return 2 ** torch.where(x <= 2 * math.pi, -20.5, -14.7).double()


APPROXIMATIONS = {
    "ex2.approx": (lambda x: x.exp2().float().double(), ulps(2)),
    "rcp.approx": (torch.reciprocal, ulps(1)),
    "div.approx": (lambda x: 3 / x, ulps(2)),
    "div.full": (lambda x: 3 / x, ulps(2)),
    "sqrt.approx": (torch.sqrt, ratio(2**-23)),
    "rsqrt.approx": (torch.rsqrt, ratio(2**-22.9)),
    "tanh.approx": (torch.tanh, ratio(2**-11)),
    "lg2.approx": (torch.log2, log_bound),
    "sin.approx": (torch.sin, sine_bound),
    "cos.approx": (torch.cos, sine_bound),
}


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_an_approximation_uses_its_whole_bound_on_both_sides(name):
    function, bound_of = APPROXIMATIONS[name]
    x, operands = torch.logspace(-3, 2, 1024), "0f40400000, %r0" if "div" in name else "%r0"
    exact = function(x.double())
    errors = []
    for seed in 0, 1:
        with DEVICE.set(error_seed=seed):
            found = map_words(f"{name}.f32 %r2, {operands};", x[:, None]).view(torch.float32)
        errors.append((found - exact) / bound_of(x, exact))
    assert 0.95 < errors[0].max() <= 1 + 1e-6
    assert -1 - 1e-6 <= errors[0].min() < -0.95
    assert (errors[0] * errors[1] <= 0).all()


# What each thread of a warp gets, when it offers its own number in %thread.
COLLECTIVES = {
    "shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1;": lambda t: t ^ 5,
    "shfl.sync.up.b32 %r0, %thread, 3, 0, -1;": lambda t: t - 3 if t >= 3 else t,
    "shfl.sync.down.b32 %r0, %thread, 3, 0x181f, -1;": lambda t: t + 3 if t % 8 < 5 else t,
    "shfl.sync.idx.b32 %r0, %thread, 2, 0x101f, -1;": lambda t: t // 16 * 16 + 2,
    "shfl.sync.down.b32 %r0|%p0, %thread, 1, 31, -1; selp.b32 %r0, 1, 0, %p0;": lambda t: t < 31,
    "redux.sync.add.s32 %r0, %thread, -1;": lambda t: 496,
    "sub.s32 %r1, %thread, 4; redux.sync.min.s32 %r0, %r1, -1;": lambda t: -4,
    "sub.s32 %r1, %thread, 4; redux.sync.max.u32 %r0, %r1, -1;": lambda t: -1,
    "setp.lt.u32 %p0, %thread, 3; vote.sync.ballot.b32 %r0, %p0, -1;": lambda t: 7,
    "setp.lt.u32 %p0, %thread, 20; and.b32 %r1, %thread, 16; shl.b32 %r1, 0xffff, %r1;"
    "vote.sync.all.pred %p1, %p0, %r1; selp.b32 %r0, 1, 0, %p1;": lambda t: t < 16,
    "setp.eq.u32 %p0, %thread, 9; vote.sync.any.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1;": (
        lambda t: 1
    ),
}


@pytest.mark.parametrize("statements", COLLECTIVES, ids=lambda s: re.search(r"\w+\.sync\S*", s)[0])
def test_a_collective(statements):
    found = run(f"{statements} st.global.b32 [%to], %r0;", threads=32)[:, 0]
    assert found.tolist() == [int(COLLECTIVES[statements](thread)) for thread in range(32)]


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("direction", ["ld", "st"])
def test_matrices(direction, transposed):
    """Thread t has row t in its input, or else the fragments that it stores."""
    inputs, vector = torch.arange(32 * 16, dtype=torch.int16), "{%r0, %r1, %r2, %r3}"
    matrix = f"matrix.sync.aligned.m8n8.x4{transposed}.shared.b16"
    put, get = (
        ("st.shared.v4.b32", f"ld{matrix}")
        if direction == "ld"
        else (f"st{matrix}", "ld.shared.v4.b32")
    )
    body = f"""ld.global.v4.b32 {vector}, [%from]; {put} [%slot], {vector}; bar.warp.sync -1;
        {get} {vector}, [%slot]; st.global.v4.b32 [%to], {vector};"""
    given, found = inputs.view(32, 16)[:, :8], run(body, inputs, threads=32).view(torch.int16)
    rows, fragments = (given, found) if direction == "ld" else (found, given)
    matrices = rows.reshape(4, 8, 8).mT if transposed else rows.reshape(4, 8, 8)
    assert torch.equal(fragments.reshape(32, 4, 2), matrices.reshape(4, 32, 2).transpose(0, 1))


def test_a_copy_fills_with_zeros_what_it_does_not_read():
    body = """cp.async.cg.shared.global [%slot], [%from+16], 16, 8; cp.async.wait_all;
        ld.shared.v2.b64 {%d0, %d1}, [%slot]; st.global.v2.b64 [%to], {%d0, %d1};"""
    assert run(body)[1].tolist() == [12, 13, 0, 0]


def test_lanes_that_loop_for_different_lengths_meet_again():
    body = """mov.u32 %r0, 0; mov.u32 %r1, %thread;
        again: setp.eq.u32 %p0, %r1, 0; @%p0 bra done;
        add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra.uni again;
        done: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; st.global.b32 [%to], %r0;"""
    assert run(body)[:, 0].tolist() == [sum(range((thread ^ 1) + 1)) for thread in range(64)]


def test_a_call_with_a_table_and_an_early_return():
    before = """.global .align 4 .b8 table[8] = {3, 0, 0, 0, 4};
        .func (.param .align 4 .b8 result[8]) look_up(.param .b32 which) {
            .reg .b32 %r0; .reg .pred %p0;
            ld.param.b32 %r0, [which]; st.param.b32 [result+4], %r0;
            setp.ne.u32 %p0, %r0, 1; @%p0 ret;
            ld.global.u32 %r0, [table+4]; st.param.b32 [result+4], %r0; ret;
        }"""
    body = """{ .param .b32 given; .param .align 4 .b8 got[8]; st.param.b32 [given], %thread;
        call.uni (got), look_up, (given); ld.param.b32 %r0, [got+4]; } st.global.b32 [%to], %r0;"""
    assert run(body, threads=3, before=before)[:, 0].tolist() == [0, 4, 2]


@pytest.mark.parametrize(
    "statement",
    [
        "sad.u32 %r0, 1, 2, 3;",
        "add.sat.s32 %r0, 1, 2;",
        "add.ftz.f64 %d0, %d1, %d1;",
        "cvt.rz.f16.f32 %h0, %r0;",
        "cvt.rn.relu.f16.f32 %h0, %r0;",
        "prmt.b32.f4e %r0, 1, 2, 3;",
        "ld.acquire.gpu.global.b32 %r0, [%from];",
        "min.f32 %r0, %r1, %r2, %r3;",
        "bar.sync 0, 32;",
        "ld.global.v4.b32 {%r0, %r1}, [%from];",
        "cp.async.ca.shared.global [%slot], [%from], 4, %p0;",
        "mov.u32 %r0, %smid;",
        "mov.f32 %r0, 1.5;",
        "bra nowhere;",
        "call.uni nothing, ();",
        ".maxclusterrank 2;",
    ],
)
def test_what_is_unknown_is_an_error_even_if_it_never_runs(statement):
    with pytest.raises(Unsupported):
        run(f"ret; {statement}")
