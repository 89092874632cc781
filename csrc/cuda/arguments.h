// The `arguments` that a functor reads. All of a thread's lanes have the same parameters.
#pragma once
#include "cuda/plan.h"
#include "math/pack.h"

namespace fa::gpu {
namespace {

template <class Scalar>
FA_INLINE const Numbers<Scalar>& numbers_of(const Plan& plan) {
  if constexpr (std::is_same_v<Scalar, double>) {
    return plan.in_float64;
  } else {
    return plan.in_float32;
  }
}

template <class Functor, class V>
class Arguments {
 public:
  using Scalar = typename V::Scalar;

  Sizes sizes;
  std::conditional_t<Functor::noisy, V, char> draws;

  // The parameters are row `channel` of the table.
  FA_INLINE Arguments(const Plan& plan, int64_t channel)
      : sizes(plan.sizes), row_(static_cast<const Scalar*>(plan.table) + channel * plan.width) {
#pragma unroll
    for (int j = 0; j != kHeld; ++j) held_[j] = __ldg(row_ + j);
#pragma unroll
    for (int j = 0; j < kMaxConstants; ++j) constants_[j] = numbers_of<Scalar>(plan).constants[j];
  }

  FA_INLINE V parameter(int j) const { return V::repeat(kHeld ? held_[j] : __ldg(row_ + j)); }
  FA_INLINE V constant(int j) const { return V::repeat(constants_[j]); }
  FA_INLINE V noise() const { return draws; }

 private:
  static constexpr int kHeld = Functor::fixed_loops ? Functor::max_width : 0;

  const Scalar* row_;
  Scalar held_[kHeld ? kHeld : 1], constants_[kMaxConstants];
};

}  // namespace
}  // namespace fa::gpu
