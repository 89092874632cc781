// One vector through a functor, the gate and dropout. The elementwise and row skeletons share it.
#pragma once
#include "cuda/arguments.h"
#include "cuda/clamp.h"
#include "cuda/queue.h"
#include "cuda/random.h"

namespace fa::gpu {
namespace {

// Where a thread's lanes are different channels, the functor gets them transposed.
template <class Functor, class T>
class Evaluator {
 public:
  using Scalar = typename T::Scalar;
  using V = typename Vector<T>::V;

  FA_INLINE Evaluator(const Plan& plan, int64_t channel)
      : plan_(plan), transposition_(plan.shared), arguments_(plan, channel) {}

  FA_INLINE void store(void* to, const Step<T>& step, const V& values) const {
    Vector<T>::store(static_cast<typename T::Bits*>(to) + step.index, Vector<T>::pack(values),
                     step.count, step.has(kRagged));
  }

  FA_INLINE void forward(const Step<T>& step, V x) {
    draw_noise(step);
    if (step.has(kClamps)) x = limited(x, numbers().gate_max);
    transpose(step, x);
    V value = finished(step, Functor::value(point_of<Functor>(x, arguments_), arguments_));
    if (step.has(kDropout)) value = drop(value, kept_lanes(step));
    if (step.has(kGate)) value = times_up(step, value, step.up);
    store(plan_.value, step, value);
  }

  // Hands dx to `use_dx`. With `all_results` it then writes dup and the value, where they are
  // wanted, and hands dup to `use_dup`.
  template <class Sums, class UseDx, class UseDup>
  FA_INLINE void backward(const Step<T>& step, V x, Sums& sums, bool all_results, UseDx use_dx,
                          UseDup use_dup) {
    draw_noise(step);
    V gated = step.grad.unpack();
    uint32_t kept = 0, at_gate_max = 0;
    if (step.has(kDropout)) kept = kept_lanes(step), gated = drop(gated, kept);
    if (step.has(kGate)) {
      step.set_aside[kUpAside] = step.up, step.set_aside[kGradAside] = step.grad;
      gated = times_up(step, gated, step.up);
      if (step.has(kClamps)) {
        at_gate_max = lanes_at_limit(x, numbers().gate_max), x = limited(x, numbers().gate_max);
      }
    }
    transpose(step, x, gated);
    if (step.has(kLimitsActivation)) {
      gated = zeroed(gated, values_at_limit<Functor>(x, arguments_, numbers().activation_max));
    }
    const auto at = point_of<Functor>(x, arguments_);
    V dx = Functor::backward(at, gated, arguments_, sums);
    transpose(step, dx);
    if (step.has(kClamps)) dx = zeroed(dx, at_gate_max);
    use_dx(dx);
    if (!all_results) return;

    V value = finished(step, Functor::value(at, arguments_));
    if (step.has(kDropout)) value = drop(value, kept);
    if (step.has(kGate)) {
      forget_memory();
      const Vector<T> up = step.set_aside[kUpAside], grad = step.set_aside[kGradAside];
      V dup = grad.unpack() * value;
      if (step.has(kClamps)) dup = through_clamped_up(dup, up, numbers().up);
      if (step.has(kDup)) store(plan_.dup, step, dup);
      use_dup(dup);
      if (step.has(kValue)) value = times_up(step, value, up);
    }
    if (step.has(kValue)) store(plan_.value, step, value);
  }

 private:
  static constexpr int N = T::lanes;
  static constexpr bool kMayTranspose = Functor::max_width > 0 && N > 1;

  FA_INLINE const Numbers<Scalar>& numbers() const { return numbers_of<Scalar>(plan_); }

  FA_INLINE V times_up(const Step<T>& step, const V& values, const Vector<T>& up) const {
    return values * (step.has(kClamps) ? clamped_up(up, numbers().up) : up.unpack());
  }

  // The functor's value as the gate gets it.
  FA_INLINE V finished(const Step<T>& step, V value) const {
    transpose(step, value);
    return step.has(kClamps) ? limited(value, numbers().activation_max) : value;
  }

  // Into the functor's order of lanes, or back.
  template <class... Packs>
  FA_INLINE void transpose(const Step<T>& step, Packs&... packs) const {
    if constexpr (kMayTranspose) {
      if (step.has(kTransposed)) (transposition_(packs.lanes), ...);
    }
  }

  FA_INLINE void draw_noise(const Step<T>& step) {
    if constexpr (Functor::noisy) {
      const Draws draws = draw<N>(plan_.seed, kNoiseStream, plan_.first + step.index);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        arguments_.draws.lanes[i] = Scalar(draws[i]) * Scalar(0x1p-16) + Scalar(0x1p-17);
      }
      transpose(step, arguments_.draws);
    }
  }

  FA_INLINE uint32_t kept_lanes(const Step<T>& step) const {
    return draw_kept<N>(plan_.seed, plan_.first + step.index, plan_.drop_threshold);
  }

  // It multiplies, so that a dropped NaN stays one.
  FA_INLINE V drop(V values, uint32_t kept) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values.lanes[i] *= kept >> i & 1 ? numbers().keep_scale : 0;
    return values;
  }

  const Plan& plan_;
  const Transposition<N> transposition_;
  Arguments<Functor, V> arguments_;
};

// The blocks that must fit a multiprocessor, which bounds a thread's registers. A rational of any
// degrees would spill, and is bound by its arithmetic. A Heavy kernel keeps sums or statistics.
template <class Functor, bool Heavy>
constexpr int kLeastBlocks = Functor::rows == kRowsScaled && !Functor::fixed_loops ? 1
                             : Heavy || Functor::noisy || !Functor::fixed_loops    ? 2
                                                                                   : 3;

// Whether a backward pass needs the functor's value.
FA_INLINE bool needs_value(Options options) {
  return options.has(kValue | kDup | kPairs | kDupSums);
}

}  // namespace
}  // namespace fa::gpu
