// One vector through a functor, the gate and dropout. The elementwise and row skeletons share it.
#pragma once
#include "cuda/plan.h"
#include "cuda/random.h"
#include "cuda/vectors.h"
#include "functors/functor.h"

namespace fa::gpu {
namespace {

// A thread's lanes, by their indices in the contiguous results.
struct Lanes {
  int64_t index, gap;
  int count;
};

// This is also the `arguments` that the functor reads.
template <class Functor, class T, int N, bool PerLane>
class Evaluator {
 public:
  using Scalar = typename T::Scalar;
  using Bits = typename T::Bits;
  using Raw = Vector<T, N>;
  using V = typename Raw::V;

  const Sizes sizes;

  // The parameters are row `channel` of the table. With PerLane they are `channels` rows from
  // there.
  FA_INLINE Evaluator(const Plan& plan, int64_t channel, int channels)
      : sizes(plan.sizes),
        plan_(plan),
        row_(static_cast<const Scalar*>(plan.table) + channel * plan.width),
        seed_(plan.seed ? load_now(plan.seed) : 0) {
#pragma unroll
    for (int j = 0; j != kHeld; ++j) {
      const Scalar* column = row_ + (j < plan.width ? j : 0);
      if constexpr (PerLane) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          held_[j].lanes[i] = load_now(column + (i < channels ? i * plan.width : 0));
        }
      } else {
        held_[j] = V::repeat(load_now(column));
      }
    }
  }

  FA_INLINE V parameter(int j) const { return kHeld ? held_[j] : V::repeat(__ldg(row_ + j)); }
  FA_INLINE V constant(int j) const { return V::repeat(numbers().constants[j]); }
  FA_INLINE V noise() const { return noise_; }

  FA_INLINE void store(void* to, const Lanes& lanes, const V& values) const {
    Raw::store(static_cast<Bits*>(to) + lanes.index, values, lanes.count, lanes.gap);
  }

  FA_INLINE void forward(const Lanes& lanes, const V& x, const Raw& up) {
    draw_noise(lanes);
    V value = Functor::value(point_of<Functor>(x, *this), *this);
    if (plan_.dropout) value = drop(value, draw_kept(lanes));
    if (plan_.up) value = value * up.unpack();
    store(plan_.value, lanes, value);
  }

  // Hands dx to `use_dx`. With `all_results` it then writes dup and the value, where they are
  // wanted, and hands dup to `use_dup`.
  template <class Sums, class UseDx, class UseDup>
  FA_INLINE void backward(const Lanes& lanes, const V& x, const Raw& up, const Raw& grad,
                          Sums& sums, bool all_results, UseDx use_dx, UseDup use_dup) {
    draw_noise(lanes);
    V gated = grad.unpack();
    uint32_t kept = 0;
    if (plan_.dropout) kept = draw_kept(lanes), gated = drop(gated, kept);
    if (plan_.up) gated = gated * up.unpack();
    const auto at = point_of<Functor>(x, *this);
    use_dx(Functor::backward(at, gated, *this, sums));
    if (!all_results) return;

    V value = Functor::value(at, *this);
    if (plan_.dropout) value = drop(value, kept);
    if (plan_.up) {
      const V dup = grad.unpack() * value;
      if (plan_.dup) store(plan_.dup, lanes, dup);
      use_dup(dup);
      value = value * up.unpack();
    }
    if (plan_.value) store(plan_.value, lanes, value);
  }

 private:
  static constexpr int kHeld = Functor::fixed_loops ? Functor::max_width : 0;

  FA_INLINE const Numbers<Scalar>& numbers() const {
    if constexpr (kIsDouble<V>) {
      return plan_.in_float64;
    } else {
      return plan_.in_float32;
    }
  }

  FA_INLINE void draw_noise(const Lanes& lanes) {
    if constexpr (Functor::noisy) {
      const Draws draws = draw<N>(seed_, kNoiseStream, plan_.first + lanes.index, lanes.gap);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        noise_.lanes[i] = Scalar(draws[i]) * Scalar(0x1p-16) + Scalar(0x1p-17);
      }
    }
  }

  // A bit for each lane that dropout keeps.
  FA_INLINE uint32_t draw_kept(const Lanes& lanes) const {
    const Draws draws = draw<N>(seed_, kDropoutStream, plan_.first + lanes.index, lanes.gap);
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) kept |= uint32_t(draws[i] >= plan_.drop_threshold) << i;
    return kept;
  }

  // It multiplies, so that a dropped NaN stays one.
  FA_INLINE V drop(V values, uint32_t kept) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values.lanes[i] *= kept >> i & 1 ? numbers().keep_scale : 0;
    return values;
  }

  const Plan& plan_;
  const Scalar* const row_;
  const uint64_t seed_;
  V held_[kHeld ? kHeld : 1], noise_;
};

// Whether a backward pass needs the functor's value.
FA_INLINE bool needs_value(const Plan& plan) {
  return uintptr_t(plan.value) | uintptr_t(plan.dup) | uintptr_t(plan.dup_sums);
}

}  // namespace
}  // namespace fa::gpu
