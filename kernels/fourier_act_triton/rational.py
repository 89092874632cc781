"""The rational function P / Q. Sizes: (degree of P, degree of Q, 0 to 3 for form A, B, C or N).

The table holds P's coefficients, then Q's, each from the lowest power up.

Horner's rule keeps an estimate of its own rounding error. A tile in which some element's terms
cancel too much, or come near overflow, is evaluated again in float64, and only those elements take
the new result. csrc/functors/rational.h explains the limits.
"""

from functools import cache

import triton.language as tl

from fourier_act_triton.call import DeviceFunctor
from fourier_act_triton.primitives import reciprocal
from fourier_act_triton.runtime import INTERPRETED, device_function, loop_bound
from fourier_act_triton.sums import add, resumed

FORM_A, FORM_B, FORM_C, FORM_N = map(tl.constexpr, range(4))
NEAR = tl.constexpr(2.0**16)
# NEAR^7 is the last power to fit float32. Higher degrees are evaluated in float64.
MAX_FLOAT32_DEGREE = tl.constexpr(7)
LARGEST = tl.constexpr(2.0**48)
VALUE_ROUNDINGS, SLOPE_ROUNDINGS = tl.constexpr(12.0), tl.constexpr(8.0)
# The interpreter has no registers to save, and its time goes by the turns of `_again`.
MAX_TURNS = tl.constexpr(2 if INTERPRETED else 16)


@device_function
def _lifted(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.sizes[0] > MAX_FLOAT32_DEGREE or PLAN.sizes[1] > MAX_FLOAT32_DEGREE:
        x = x.to(tl.float64)
    return x


@device_function
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@device_function
def _scaled(x: tl.tensor, exponent: tl.tensor, FAR: tl.constexpr) -> tl.tensor:
    """x 2^exponent. Two factors reach from either end of float64 to the other."""
    if FAR:
        bounded = tl.minimum(tl.maximum(exponent, -2044), 2044)
        x = x * _power_of_two(bounded >> 1) * _power_of_two(bounded - (bounded >> 1))
    return x


@device_function
def _horner(u: tl.tensor, step: tl.tensor, coefficients: tl.tuple, FAR: tl.constexpr) -> tl.tuple:
    """A polynomial at u 2^step: (value, slope in u, spread, exponent).

    The first two are divided by 2^exponent. The value is off by up to abs(u) * spread roundings.
    """
    total = coefficients[len(coefficients) - 1].to(u.dtype)
    slope, spread, exponent = total, tl.abs(total), step * 0
    for k in tl.static_range(len(coefficients) - 2, -1, -1):
        if FAR:  # only from the first nonzero coefficient on, or the rest would underflow
            exponent += tl.where((total != 0.0) | (slope != 0.0), step, 0)
        total = total * u + _scaled(coefficients[k].to(u.dtype), -exponent, FAR)
        if k > 0:
            slope = slope * u + total
            spread = spread * tl.abs(u) + tl.abs(total)
    return total, slope, spread, exponent


@device_function
def _signed(x: tl.tensor, u: tl.tensor, d: tl.tensor, k: tl.constexpr) -> tl.tensor:
    """x times the sign of d u^k, which is +1 at zero."""
    return tl.where((d * u if k % 2 == 1 else d) < 0.0, -x, x)


@device_function
def _evaluate(u: tl.tensor, table: tl.tuple, PLAN: tl.constexpr, FAR: tl.constexpr) -> tl.tuple:
    """(u, step, P, the sum in Q, that sum's sign, Q, 1 / Q). `_horner` gives P and the sum.

    With FAR, a large x is split as u 2^step, so that no power of it overflows.
    """
    M: tl.constexpr = PLAN.sizes[0]
    FORM: tl.constexpr = PLAN.sizes[2]
    step = tl.full((), 0, tl.int32)
    if FAR:
        biased = (u.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF
        step = tl.where(tl.abs(u) < NEAR, 0, biased - 1023)
        u = _scaled(u, -step, FAR)
    d = table[M + 1 :]
    if FORM != FORM_C:
        d = (tl.full((), 0.0, u.dtype),)
        for k in tl.static_range(1, PLAN.sizes[1] + 1):
            d += (_signed(table[M + k], u, table[M + k], k) if FORM == FORM_A else table[M + k],)
    inside = _horner(u, step, d, FAR)
    sign = tl.full((), 1.0, u.dtype)
    if FORM != FORM_A and FORM != FORM_N:
        sign = tl.where(inside[0] < 0.0, -sign, sign)
    offset = tl.full((), 0.1 if FORM == FORM_C else 1.0, u.dtype)
    q = inside[0] * sign + _scaled(offset, -inside[3], FAR)
    inverse = reciprocal(q)  # before P, which would be held across float64's calls to divide
    return u, step, _horner(u, step, table[: M + 1], FAR), inside, sign, q, inverse


@device_function
def _value(at: tl.tuple, FAR: tl.constexpr) -> tl.tensor:
    _, _, p, inside, _, _, inverse = at
    return _scaled(p[0] * inverse, p[3] - inside[3], FAR)


@device_function
def _slope_times_q(at: tl.tuple) -> tl.tensor:
    _, _, p, inside, sign, _, inverse = at
    return p[1] - p[0] * inverse * sign * inside[1]


@device_function
def _dx(at: tl.tuple, grad: tl.tensor, FAR: tl.constexpr) -> tl.tensor:
    _, step, p, inside, _, _, inverse = at
    return _scaled(grad * inverse * _slope_times_q(at), p[3] - inside[3] - step, FAR)


@device_function
def _add(
    sums: tl.tuple, j: tl.tensor, term: tl.tensor, now: tl.tensor, PLAN: tl.constexpr
) -> tl.tuple:
    if now is not None:
        term = tl.reshape(tl.where(now, term, -0.0), (PLAN.rows, PLAN.channels, PLAN.inner))
    return add(sums, j, term, PLAN)


@device_function
def _add_terms(
    at: tl.tuple,
    grad: tl.tensor,
    table: tl.tuple,
    sums: tl.tuple,
    PLAN: tl.constexpr,
    FAR: tl.constexpr,
    now: tl.tensor,
) -> tl.tuple:
    """`now` is None, or says which elements of the tile these are, as in `_again`."""
    M: tl.constexpr = PLAN.sizes[0]
    N: tl.constexpr = PLAN.sizes[1]
    FORM: tl.constexpr = PLAN.sizes[2]
    u, step, p, inside, sign, _, inverse = at
    if len(sums) > 0:
        term, by_q = grad * inverse, -(p[0] * inverse * sign)
        exponent = -inside[3]
        for k in tl.static_range((M if M > N else N) + 1):
            if k <= M:
                sums = _add(sums, k, _scaled(term, exponent, FAR).to(grad.dtype), now, PLAN)
            if k <= N and (k > 0 or FORM == FORM_C):
                signed = _signed(by_q, u, table[M + k], k) if FORM == FORM_A else by_q
                signed = _scaled(term * signed, exponent + p[3] - inside[3], FAR)
                sums = _add(sums, PLAN.width - N - 1 + k, signed.to(grad.dtype), now, PLAN)
            term, exponent = term * u, exponent + step
    return sums


@device_function
def _trusted(at: tl.tuple, PLAN: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """Where the value, or the slope, needs no second evaluation."""
    FORM: tl.constexpr = PLAN.sizes[2]
    # Above degrees (5, 4) no bound is promised, so only a gross error is worth the time.
    ALLOWED: tl.constexpr = 1.0 if PLAN.sizes[0] <= 5 and PLAN.sizes[1] <= 4 else 16.0
    u, _, p, inside, _, q, inverse = at
    trusted = tl.abs(u) < NEAR
    if u.dtype.is_fp32():
        size = tl.abs(_slope_times_q(at) if SLOPE else p[0]) + tl.abs(q)
        spread = p[2]
        if SLOPE or FORM != FORM_A:
            q_spread = tl.abs(inside[1]) if FORM == FORM_A else inside[2]
            spread += tl.abs(p[0] * inverse) * q_spread
        if SLOPE:
            trusted &= size < LARGEST
            if FORM != FORM_A:
                q_error = tl.abs(u) * inside[2]
                q_roundings = q_error * tl.abs(inverse)
                spread *= q_roundings * 0.125 + 0.5
                trusted &= q_roundings < 16 * ALLOWED
                if FORM != FORM_N:
                    trusted &= q_error * 2.0**-22 <= tl.abs(inside[0])
            trusted &= spread < size * (SLOPE_ROUNDINGS * ALLOWED)
        else:
            trusted = (size < LARGEST) & (spread * tl.abs(u) < size * (VALUE_ROUNDINGS * ALLOWED))
    return trusted


@device_function
def _picked(tile: tl.tensor, now: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Each thread's element of this turn."""
    SIZE: tl.constexpr = PLAN.rows * PLAN.channels * PLAN.inner
    whole = tl.broadcast_to(tile, (PLAN.rows, PLAN.channels, PLAN.inner))
    by_thread = tl.reshape(whole, (SIZE // now.shape[1], now.shape[1]))
    return tl.sum(tl.where(now, by_thread, 0.0), 1, keep_dims=True)


@device_function
def _again(
    x: tl.tensor,
    grad: tl.tensor,
    first: tl.tuple,
    table: tl.tuple,
    sums: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """The value, or with `grad` dx, and the sums. `first` is (result, doubtful, 1).

    Each thread takes its elements in turn, since all at once would double the kernel's registers.
    For the same reason the compiler must not know the 1, and so unroll the loop or hoist from it.
    """
    SIZE: tl.constexpr = PLAN.rows * PLAN.channels * PLAN.inner
    TURNS: tl.constexpr = min(max(SIZE // (32 * PLAN.warps), 1), MAX_TURNS)
    SHAPE: tl.constexpr = SIZE // TURNS, TURNS
    FAR: tl.constexpr = _lifted(x, PLAN).dtype.is_fp64()
    place = tl.arange(0, TURNS)[None, :]
    doubts = tl.sum(tl.reshape(first[1], SHAPE).to(tl.int32) << place, 1, keep_dims=True)
    # For the value one tile does for both: x where it is doubtful, until its turn.
    result = tl.reshape(tl.where(first[1], x, first[0]) if grad is None else first[0], SHAPE)
    for turn in range(loop_bound(first[2] * TURNS)):
        now, zero = place == turn, tl.where(turn < TURNS, 0.0, 1.0)
        columns = [_picked(each, now, PLAN) if PLAN.per_channel else each + zero for each in table]
        u = _picked(tl.reshape(result, x.shape) if grad is None else x, now, PLAN)
        at = _evaluate(u.to(tl.float64), columns, PLAN, FAR)
        if grad is None:
            found = _value(at, FAR)
        else:
            g = _picked(grad, now, PLAN)
            found, sums = _dx(at, g, FAR), _add_terms(at, g, columns, sums, PLAN, FAR, now)
            if len(sums) > 0 and PLAN.sums_in_memory:
                sums = resumed(sums)
        result = tl.where(now & ((doubts >> turn & 1) != 0), found.to(x.dtype), result)
    return tl.reshape(result, x.shape), sums


@device_function
def value(x: tl.tensor, arguments: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    at = _evaluate(_lifted(x, PLAN), arguments[0], PLAN, False)
    result, doubtful = _value(at, False).to(x.dtype), ~_trusted(at, PLAN, False)
    found = tl.max(doubtful.to(tl.int32))
    if found > 0:
        result = _again(x, None, (result, doubtful, found), arguments[0], (), PLAN)[0]
    return result


@device_function
def backward(
    x: tl.tensor, grad: tl.tensor, arguments: tl.tuple, sums: tl.tuple, PLAN: tl.constexpr
) -> tl.tuple:
    at = _evaluate(_lifted(x, PLAN), arguments[0], PLAN, False)
    dx, doubtful = _dx(at, grad, False).to(x.dtype), ~_trusted(at, PLAN, True)
    found = tl.max(doubtful.to(tl.int32))
    if found > 0:
        dx, sums = _again(x, grad, (dx, doubtful, found), arguments[0], sums, PLAN)
    else:
        sums = _add_terms(at, grad, arguments[0], sums, PLAN, False, None)
    return dx, sums


@cache
def functor(sizes: tuple[int, ...], width: int) -> DeviceFunctor:
    return DeviceFunctor(value, backward, width, sizes)
