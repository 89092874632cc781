// Steps of math/primitives.h for which x86 has instructions. Clamps would share the multipliers'
// ports, which limit every formula; these need none.
#pragma once
#include <limits>

#include "cpu/float64.h"
#include "cpu/lanes.h"
#include "math/primitives.h"

namespace fa {
namespace {

#if defined(__AVX2__) && !defined(FA_FLOAT64)

constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

template <int... I>
using Floats = Pack<F32, I...>;

FA_INLINE F32 nearest_whole(F32 x) {
#ifdef __AVX512F__
  return _mm512_maskz_roundscale_ps(kAllLanes, x, kToNearest);
#else
  return _mm256_round_ps(x, kToNearest);
#endif
}

#ifndef __AVX512F__
template <int... I>
FA_INLINE Split<Floats<I...>> split_parity(const Floats<I...>& x, const Floats<I...>& rate) {
  const Block t = x * rate;
  return {{Block::Each{}, F32(U32(_mm256_cvtps_epi32(t.lanes[I])) << 31)...},
          {Block::Each{}, (t.lanes[I] - nearest_whole(t.lanes[I]))...}};
}
#else
// Looks up the nearest of sixteen points on the circle, and turns it the rest of the way by three
// shears. That takes nine multiplications, where two polynomials take twelve.
template <int... I>
FA_INLINE CosSin<Floats<I...>> cos_sin_of_half_turns(const Floats<I...>& x,
                                                     const Floats<I...>& rate) {
  constexpr float a = 0.923879533f, b = 0.707106781f, c = 0.382683432f;
  constexpr F32 kCos = {1, a, b, c, 0, -c, -b, -a, -1, -a, -b, -c, 0, c, b, a};
  constexpr F32 kSin = {0, c, b, a, 1, a, b, c, 0, -c, -b, -a, -1, -a, -b, -c};
  constexpr int kToEighths = kToNearest | 3 << 4;
  const Block t = x * rate;
  const Block near{Block::Each{}, _mm512_maskz_roundscale_ps(kAllLanes, t.lanes[I], kToEighths)...};
  // The intrinsic keeps the compiler from multiplying a second time.
  const Block r{Block::Each{}, _mm512_maskz_sub_ps(kAllLanes, t.lanes[I], near.lanes[I])...};
  const __m512i index[] = {__m512i(near.lanes[I] + kRounder / 8)...};
  const Block cos{Block::Each{}, FA_X86_PURE(permutexvar_ps, index[I], kCos)...};
  const Block sin{Block::Each{}, FA_X86_PURE(permutexvar_ps, index[I], kSin)...};
  const Block sine = r * polynomial(r * r, 3.14158051, -5.15527337);
  const Block half_tangent = r * polynomial(r * r, 1.57079021, 1.29818102);
  const Block sheared = cos - sin * half_tangent, turned = sin + sheared * sine;
  return {sheared - turned * half_tangent, turned};
}

// The rest of an infinite exponent is 0, so scaling by it gives the right limit.
template <int... I>
FA_INLINE Exponential<Floats<I...>> exponential(const Floats<I...>& x, double rate, bool) {
  const Block exponent = x * rate;
  const Block whole{Block::Each{}, nearest_whole(exponent.lanes[I])...};
  const Block rest{Block::Each{},
                   _mm512_maskz_reduce_ps(kAllLanes, exponent.lanes[I], kToNearest)...};
  const Block fraction = rest * exp2_ratio(rest), power = fraction + 1.0;
  const Block value{Block::Each{},
                    _mm512_maskz_scalef_ps(kAllLanes, power.lanes[I], whole.lanes[I])...};
  return {value, where<Block>(whole == 0.0, fraction, value - 1.0)};
}
#endif

#endif

// With the limits that overflow gives, these need no branch on the sign.
#if defined(FA_FLOAT64) || defined(__AVX512F__)
FA_INLINE Block sigmoid(const Block& x) { return reciprocal(exp(x, -1) + 1.0); }

FA_INLINE Block sigmoid_slope(const Block& x) {
  const Block value = sigmoid(x);
  return exp(x, -1).at_most(std::numeric_limits<Scalar>::max()) * value * value;
}
#else
// e^-x = above / below, to 5e-7. A sigmoid divides anyway, and a ratio needs few terms.
struct Decay {
  Block above, below;
};

FA_INLINE Decay decay_as_ratio(const Block& x) {
  constexpr double kRate = -1 / kLn2;
  const auto [power, r] = split_power(held_within(held_within(x, kRate, -127), kRate, 128), kRate);
  const Block even = r * r + 25.0389893, odd = r * 8.67779848;
  return {(even + odd) * power, even - odd};
}

FA_INLINE Block sigmoid(const Block& x) {
  const auto [above, below] = decay_as_ratio(x);
  return below / (above + below);
}

FA_INLINE Block sigmoid_slope(const Block& x) {
  const auto [above, below] = decay_as_ratio(x);
  // Where `above` is infinite the quotient is NaN, which at_most passes over.
  return sigmoid(x) * Block(1.0).at_most(above / (above + below));
}
#endif

}  // namespace
}  // namespace fa
