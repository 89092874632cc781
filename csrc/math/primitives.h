// The primitives of fourier_act/catalogue/primitives.py and their slopes, on packs.
//
// float32 uses minimax polynomials with no branches; float64 uses the C library, except on CPU
// (cpu/float64.h). Functions that are used together, such as exp and expm1, repeat the same steps
// so that the compiler shares them.
#pragma once
#include "math/pack.h"

namespace fa {
namespace {

constexpr double kPi = 3.14159265358979323846;
constexpr double kLn2 = 0.69314718055994530942;
// Adding this rounds a float32 to a whole number, which the low bits of the sum then hold.
constexpr float kRounder = 0x1.8p23f;

template <class V>
FA_INLINE V polynomial(const V&, double constant) {
  return V(constant);
}

// The sum of coefficient j times x^j.
template <class V, class... Higher>
FA_INLINE V polynomial(const V& x, double constant, Higher... higher) {
  return polynomial(x, higher...) * x + constant;
}

template <class V>
FA_INLINE V square(const V& x) {
  return x * x;
}

template <class V>
FA_INLINE V reciprocal(const V& x) {
  return 1.0 / x;
}

// These two give `x` when it is NaN.
template <class V>
FA_INLINE V maximum(const V& x, const V& floor) {
  return x.at_least(floor);
}

template <class V>
FA_INLINE V minimum(const V& x, const V& ceiling) {
  return x.at_most(ceiling);
}

template <class V>
FA_INLINE V by_precision(const V& in_float32, const V& in_float64) {
  return kIsDouble<V> ? in_float64 : in_float32;
}

template <class V>
FA_INLINE V abs(const V& x) {
  return x.abs();
}

template <class V>
FA_INLINE V sqrt(const V& x) {
  return x.sqrt();
}

// For a `size` that is not negative.
template <class V>
FA_INLINE V with_sign_of(const V& x, const V& size) {
  return from_bits<V>(to_bits(size) ^ (to_bits(x) ^ to_bits(abs(x))));
}

// A number as the nearest whole number and the rest.
template <class V>
struct Split {
  V whole, rest;
};

// Of x * rate: the rest, which is at most a half in size, and -0.0 where the whole number is odd.
// This, `exponential` and `cos_sin_of_half_turns` have faster overloads in cpu/primitives.h.
template <class V>
FA_INLINE Split<V> split_parity(const V& x, const V& rate) {
  const V rounded = x * rate + kRounder;
  return {from_bits<V>(to_bits(rounded) << 31),
          (x * rate - (rounded - kRounder)).at_least(-0.5).at_most(0.5)};
}

template <class V>
struct Exponential {
  V value, less_one;
};

// (2^r - 1) / r, for abs r up to 1/2.
template <class V>
FA_INLINE V exp2_ratio(const V& r) {
  return polynomial(r, 0.693147123, 0.240223512, 0.0555050038, 0.00966624543, 0.00133335392);
}

// x, held where x * rate is at least `limit` if that is negative, and at most `limit` if not.
template <class V>
FA_INLINE V held_within(const V& x, double rate, double limit) {
  return limit / rate < 0 ? x.at_least(limit / rate) : x.at_most(limit / rate);
}

// Of x * rate: the rest, and 2^(whole + shift), which is 0 at 2^-127 and infinite at 2^128.
template <class V>
FA_INLINE Split<V> split_power(const V& x, double rate, int shift = 0) {
  const V bias = kRounder + (127 + shift), biased = x * rate + bias;
  return {from_bits<V>(to_bits(biased) << 23), x * rate - (biased - bias)};
}

// Of 2^(x * rate), in float32. With `low`, the exponent is known to be under 127.
template <class V>
FA_INLINE Exponential<V> exponential(const V& x, double rate, bool low) {
  if (low) {
    const auto [power, rest] = split_power(held_within(x, rate, -127), rate);
    const V above = exp2_ratio(rest) * (rest * power);
    return {above + power, above + (power - 1.0)};
  }
  // Doubling in place of the last power keeps the largest finite results finite.
  const V bounded = held_within(held_within(x, rate, -126), rate, 128.25);
  const auto [half, rest] = split_power(bounded, rate, -1);
  const V above = exp2_ratio(rest) * (rest * half);
  return {(above + half) * 2.0, (above + (half - 0.5)) * 2.0};
}

// e^(x * rate), for a constant rate.
template <class V>
FA_INLINE V exp(const V& x, double rate = 1, bool low = false) {
  if constexpr (kIsDouble<V>) {
    return (x * rate).each([](double v) { return ::exp(v); });
  } else {
    return exponential(x, rate / kLn2, low).value;
  }
}

template <class V>
FA_INLINE V expm1(const V& x, double rate = 1, bool low = false) {
  if constexpr (kIsDouble<V>) {
    return (x * rate).each([](double v) { return ::expm1(v); });
  } else {
    return exponential(x, rate / kLn2, low).less_one;
  }
}

// These two are for x * rate up to 80.
template <class V>
FA_INLINE V low_exp(const V& x, double rate = 1) {
  return exp(x, rate, true);
}

template <class V>
FA_INLINE V low_expm1(const V& x, double rate = 1) {
  return expm1(x, rate, true);
}

// e^x to within an ulp. ln 2 is in two parts, of which the first has exact multiples.
template <class V>
FA_INLINE V precise_exp(const V& x) {
  if constexpr (kIsDouble<V>) {
    return exp(x);
  } else {
    const V bounded = x.at_least(-104.0).at_most(89.0);
    const V whole = (bounded * (1 / kLn2) + kRounder) - kRounder;
    const V r = (bounded - whole * 0.693359375) + whole * 2.12194440e-4;
    const V tail =
        polynomial(r, 0.49999994, 0.166665211, 0.0416682623, 0.00836867187, 0.0013820966);
    // Two factors reach both the subnormal results and the largest.
    const V half = (whole * 0.5 + kRounder) - kRounder;
    return (r * r * tail + r + 1.0) * split_power(half, 1).whole *
           split_power(whole - half, 1).whole;
  }
}

// (ln(1 + f) - f) / f^2, for abs f up to 1/3.
template <class V>
FA_INLINE V log1p_tail(const V& f) {
  return polynomial(f, -0.499999613, 0.333367348, -0.250063211, 0.198181748, -0.164408252,
                    0.169905216, -0.152667403);
}

// ln(x + residue), where `residue` is what rounding took from x, a positive normal number.
template <class V>
FA_INLINE V finite_logarithm(const V& x, const V& residue) {
  // x = 2^exponent (1 + f), with abs f at most 1/3.
  constexpr uint32_t kTwoThirds = 0x3f2aaaab, kOne = 0x3f800000;
  const auto shifted = to_bits(x) + (kOne - kTwoThirds);
  const V exponent = from_bits<V>((shifted >> 23) + 0x4b400000u) - (kRounder + 127);
  const V f = from_bits<V>((shifted & 0x7fffffu) + kTwoThirds) - 1.0;
  return exponent * kLn2 + (f * f * log1p_tail(f) + (f + residue));
}

template <class V>
FA_INLINE V logarithm(const V& x, const V& residue) {
  const V positive = where<V>(x < INFINITY, finite_logarithm(x, residue), x);
  return where<V>(x > 0.0, positive, where<V>(x == 0.0, -INFINITY, NAN));
}

template <class V>
FA_INLINE V log(const V& x) {
  if constexpr (kIsDouble<V>) {
    return x.each([](double v) { return ::log(v); });
  } else {
    const auto subnormal = x < 0x1p-126;
    return logarithm(where<V>(subnormal, x * 0x1p24, x), where<V>(subnormal, -24 * kLn2, 0.0));
  }
}

template <class V>
FA_INLINE V log1p(const V& x) {
  if constexpr (kIsDouble<V>) {
    return x.each([](double v) { return ::log1p(v); });
  } else {
    // Above 1 the residue no longer matters, and would need dividing by the sum.
    const V sum = x + 1.0;
    return logarithm(sum, where<V>(x < 1.0, x - (sum - 1.0), 0.0));
  }
}

template <class V>
struct CosSin {
  V cos, sin;
};

// Of the angle pi * x * rate, in float32. The point is on the unit circle at any finite angle.
template <class V>
FA_INLINE CosSin<V> cos_sin_of_half_turns(const V& x, const V& rate) {
  const auto [sign, r] = split_parity(x, rate);
  const V r2 = r * r;
  const auto odd = to_bits(sign);
  const V cos = polynomial(r2, 1.0, -4.93479538, 4.05845118, -1.33209383, 0.220080689);
  const V sin = polynomial(r2, 3.1415925, -5.16770697, 2.55003142, -0.59804517, 0.0772201568);
  return {from_bits<V>(to_bits(cos) ^ odd), sin * from_bits<V>(to_bits(r) ^ odd)};
}

// In float32 this takes whole half turns off x itself, with pi in two parts: rounding x / pi would
// cost as much as an ulp of x. Beyond 1e7 the result is only known to be on the unit circle.
template <class V>
FA_INLINE CosSin<V> cos_sin(const V& x) {
  if constexpr (kIsDouble<V>) {
    return {x.each([](double v) { return ::cos(v); }), x.each([](double v) { return ::sin(v); })};
  } else {
    const V rounded = x * (1 / kPi) + kRounder, whole = rounded - kRounder;
    const V r = ((x - whole * 3.140625) - whole * 9.67653590e-4).at_least(-2.0).at_most(2.0);
    const V r2 = r * r;
    const V cos =
        polynomial(r2, 1.0, -0.5, 0.0416666567, -0.00138885842, 2.477005e-5, -2.62055607e-7);
    const V tail = polynomial(r2, -0.166666597, 0.00833306834, -0.000198096546, 2.60572824e-6);
    const auto odd = to_bits(rounded) << 31;
    return {from_bits<V>(to_bits(cos) ^ odd), from_bits<V>(to_bits(r * r2 * tail + r) ^ odd)};
  }
}

template <class V>
FA_INLINE V sin(const V& x) {
  return cos_sin(x).sin;
}

template <class V>
FA_INLINE V cos(const V& x) {
  return cos_sin(x).cos;
}

template <class V>
FA_INLINE V atan(const V& x) {
  if constexpr (kIsDouble<V>) {
    return x.each([](double v) { return ::atan(v); });
  } else {
    const V size = abs(x), t = minimum(size, reciprocal(size));
    const V angle = t * polynomial(t * t, 1.0, -0.333323926, 0.199742138, -0.140413299,
                                   0.0996847898, -0.060203217, 0.0247341301, -0.00482255407);
    return with_sign_of(x, where<V>(size > 1.0, kPi / 2 - angle, angle));
  }
}

template <class V>
FA_INLINE V sigmoid(const V& x) {
  const V decay = low_exp(abs(x), -1);
  const V upper = reciprocal(decay + 1.0);
  return where<V>(x < 0.0, decay * upper, upper);
}

template <class V>
FA_INLINE V sigmoid_slope(const V& x) {
  const V decay = low_exp(abs(x), -1);
  const V upper = reciprocal(decay + 1.0);
  return decay * upper * upper;
}

template <class V>
FA_INLINE V tanh(const V& x) {
  const V less_one = low_expm1(abs(x), -2);
  return with_sign_of(x, abs(less_one * reciprocal(less_one + 2.0)));
}

template <class V>
FA_INLINE V tanh_slope(const V& x) {
  const V less_one = low_expm1(abs(x), -2);
  return 4.0 * low_exp(abs(x), -2) * square(reciprocal(less_one + 2.0));
}

template <class V>
FA_INLINE V normal_pdf(const V& x) {
  return 0.3989422804014327 * low_exp(x * x, -0.5);
}

template <class V>
FA_INLINE V normal_cdf(const V& x) {
  if constexpr (kIsDouble<V>) {
    return x.each([](double v) { return 0.5 * ::erfc(v * -0.70710678118654752440); });
  } else {
    const V t = reciprocal(abs(x) * 0.3 + 1.0);
    const V tail = low_exp(x * x, -0.5) * t *
                   polynomial(t, 0.119667672, 0.117188446, 0.134232283, -0.00420798594, 0.208844975,
                              -0.0757255331);
    return where<V>(x > 0.0, 1.0 - tail, tail);
  }
}

}  // namespace
}  // namespace fa
