// Overloads of math/primitives.h that use the GPU's special-function units.
#pragma once
#include "cuda/intrinsics.h"
#include "math/primitives.h"

namespace fa {
namespace {

template <>
FA_INLINE float LaneTraits<float>::at_least(float x, float floor) {
  return gpu::at_least(x, floor);
}

template <>
FA_INLINE float LaneTraits<float>::at_most(float x, float ceiling) {
  return gpu::at_most(x, ceiling);
}

template <int... I>
FA_INLINE Pack<float, I...> reciprocal(const Pack<float, I...>& x) {
  using V = Pack<float, I...>;
  return {typename V::Each{}, gpu::approximate_reciprocal(x.lanes[I])...};
}

template <int... I>
FA_INLINE Exponential<Pack<float, I...>> exponential(const Pack<float, I...>& x, double rate,
                                                     bool) {
  using V = Pack<float, I...>;
  const V r = x * rate;
  const V value = {typename V::Each{}, gpu::approximate_exp2(r.lanes[I])...};
  return {value, where<V>(abs(r) < 0.5, r * exp2_ratio(r), value - 1.0)};
}

// Near 1 its error is absolute, and that is all that the built-in formulas need.
template <int... I>
FA_INLINE Pack<float, I...> log(const Pack<float, I...>& x) {
  using V = Pack<float, I...>;
  return V{typename V::Each{}, gpu::approximate_log2(x.lanes[I])...} * kLn2;
}

template <int... I>
FA_INLINE Pack<float, I...> log1p(const Pack<float, I...>& x) {
  using V = Pack<float, I...>;
  return where<V>(abs(x) < 1.0 / 3, x * x * log1p_tail(x) + x, log(x + 1.0));
}

}  // namespace
}  // namespace fa
