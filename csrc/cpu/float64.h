// Vector overloads of the float64 primitives, for which math/primitives.h calls the C library.
// The polynomials are Chebyshev fits, and each result is good to a few ulps.
#pragma once
#include "cpu/lanes.h"
#include "math/primitives.h"

#ifdef FA_FLOAT64
namespace fa {
namespace {

// As kRounder, for float64.
constexpr double kRounder64 = 0x1.8p52;
// ln 2 in two parts. The first is short enough for its multiples to be exact.
constexpr double kLn2High = 0x1.62e42ffp-1, kLn2Low = -0x1.718432a1b0e26p-35;

FA_INLINE Block power_of_two(const Block& whole) {
  return from_bits<Block>(to_bits(whole + (kRounder64 + 1023)) << 52);
}

FA_INLINE Exponential<Block> natural_exponential(const Block& x) {
  const Block bounded = x.at_least(-746.0).at_most(710.0);
  const Block whole = (bounded * (1 / kLn2) + kRounder64) - kRounder64;
  const Block r = (bounded - whole * kLn2High) - whole * kLn2Low;
  const Block tail = polynomial(
      r, 0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.001388888888888375,
      0.00019841269874815834, 2.480158732554432e-05, 2.7557255406285044e-06, 2.7557273647451087e-07,
      2.5105214474751413e-08, 2.0914685161418067e-09);
  const Block fraction = r * r * tail + r;
  // Two factors reach both the subnormal results and the largest.
  const Block half = (whole * 0.5 + kRounder64) - kRounder64;
  const Block value = (fraction + 1.0) * power_of_two(half) * power_of_two(whole - half);
  return {value, where<Block>(whole == 0.0, fraction, value - 1.0)};
}

FA_INLINE Block exp(const Block& x, double rate = 1, bool = false) {
  return natural_exponential(x * rate).value;
}

FA_INLINE Block expm1(const Block& x, double rate = 1, bool = false) {
  return natural_exponential(x * rate).less_one;
}

// ln x + addend, for a positive normal x.
FA_INLINE Block finite_logarithm(const Block& x, const Block& addend) {
  // x = 2^exponent (1 + f), with 1 + f within a factor of the root of 2 of 1.
  constexpr uint64_t kRootOfHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000;
  const auto biased = (to_bits(x) + (kOne - kRootOfHalf)) >> 52;
  const Block exponent = from_bits<Block>(biased + 0x4338000000000000u) - (kRounder64 + 1023);
  const Block f = from_bits<Block>(to_bits(x) - (biased << 52) + kOne) - 1.0;
  const Block s = f / (f + 2.0), z = s * s;
  const Block tail = z * polynomial(z, 0.666666666666667, 0.3999999999989945, 0.28571428626001427,
                                    0.22222211130560726, 0.18182889433757515, 0.15331711346672997,
                                    0.14616576421644387);
  return exponent * kLn2 + (f + (s * (tail - f) + addend));
}

FA_INLINE Block log(const Block& x) {
  const auto subnormal = x < 0x1p-1022;
  return logarithm(where<Block>(subnormal, x * 0x1p54, x),
                   where<Block>(subnormal, -54 * kLn2, 0.0));
}

FA_INLINE Block log1p(const Block& x) {
  const Block sum = x + 1.0;
  return logarithm(sum, (x - (sum - 1.0)) / sum);
}

// Beyond this angle, three parts of pi / 2 are too few.
constexpr double kLargestReducedAngle = 1e6;

FA_INLINE CosSin<Block> cos_sin(const Block& angle) {
  const Block rounded = angle * (2 / kPi) + kRounder64, quarters = rounded - kRounder64;
  const Block r = ((angle - quarters * 0x1.921fb544p+0) - quarters * 0x1.0b4611a6p-34) -
                  quarters * 0x1.3198a2e037073p-69;
  const Block z = r * r;
  const Block sin =
      r + r * z *
              polynomial(z, -0.16666666666666666, 0.008333333333330946, -0.000198412698367542,
                         2.7557316100283695e-06, -2.5051131372218632e-08, 1.5918095236696272e-10);
  const Block cos =
      polynomial(z, 1.0, -0.5, 0.04166666666666664, -0.0013888888888880764, 2.4801587293685802e-05,
                 -2.755731556368349e-07, 2.0875886316733245e-09, -1.1367973821512816e-11);
  const auto quadrant = to_bits(rounded);
  const auto odd = from_bits<Block>((quadrant << 63) >> 1) > 0.0;
  const auto negated_in = [](const auto& turned, const Block& x) FA_INLINE_LAMBDA {
    return from_bits<Block>(to_bits(x) ^ ((turned >> 1) << 63));
  };
  const CosSin<Block> near{negated_in(quadrant + 1, where(odd, sin, cos)),
                           negated_in(quadrant, where(odd, cos, sin))};
  const auto far = abs(angle) > kLargestReducedAngle;
  if (__builtin_expect(!Block::any(far), true)) return near;
  return {where(far, angle.each([](double v) { return ::cos(v); }), near.cos),
          where(far, angle.each([](double v) { return ::sin(v); }), near.sin)};
}

FA_INLINE Block atan(const Block& x) {
  // The angle is measured from the nearest of 0, pi / 4 and pi / 2.
  const Block size = abs(x);
  const auto steep = size > 2.414213562373095, flat = size < 0.41421356237309503;
  const Block t = where<Block>(steep, -1.0, where<Block>(flat, size, size - 1.0)) /
                  where<Block>(steep, size, where<Block>(flat, 1.0, size + 1.0));
  const Block z = t * t;
  const Block tail = polynomial(z, -0.3333333333333333, 0.19999999999995513, -0.1428571428466518,
                                0.11111111015146714, -0.0909090457366906, 0.07692183087342026,
                                -0.06664509989818045, 0.058581362519061465, -0.05085383488842831,
                                0.03922974453661223, -0.019174543572021332);
  const Block angle =
      where<Block>(steep, kPi / 2, where<Block>(flat, 0.0, kPi / 4)) + (t * z * tail + t);
  return where<Block>(x < 0.0, -angle, angle);
}

FA_INLINE Block normal_cdf(const Block& x) {
  const Block t = reciprocal(abs(x) * 0.2 + 1.0);
  const Block tail =
      exp(x * x, -0.5) * t *
      polynomial(t * 2.0 - 1.0, 0.1538386099500126, 0.13307650057801135, 0.09906112319399475,
                 0.06270663133426015, 0.033004073234103114, 0.013823727741273523,
                 0.004159013359470728, 0.0005986753541338783, -0.00015957387471844266,
                 -0.00010897981491601783, -1.1875173619505517e-05, 9.952581029695964e-06,
                 3.336337749686702e-06, -7.96263389619421e-07, -5.54047288248418e-07,
                 6.75384774994809e-08, 8.685037092837882e-08, -8.778610333968511e-09,
                 -1.3295489913991229e-08, 2.125051860935928e-09, 1.5096043940963028e-09,
                 -4.395120855957616e-10);
  return where<Block>(x > 0.0, 1.0 - tail, tail);
}

}  // namespace
}  // namespace fa
#endif
