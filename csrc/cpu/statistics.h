// What the two walks with row statistics share: copying runs, and the scaling's arithmetic.
#pragma once
#include "cpu/job.h"

namespace fa {
namespace {

// Converts `count` elements, and writes zeros up to a whole vector.
FA_INLINE void load_run(const Operand& from, int64_t count, Scalar* to) {
  const int64_t whole = count - count % kLanes;
  with_format(from.format, [&, data = from.data](auto as) {
    for (int64_t i = 0; i < whole; i += kLanes) write(to + i, load_as<as>(data, i));
  });
  if (whole < count) write(to + whole, from.load(whole, count - whole));
}

// Stores `count` elements, of which vector_at(i) gives those from i on.
template <class VectorAt>
FA_INLINE void store_run(const Operand& to, int64_t count, VectorAt vector_at) {
  const int64_t whole = count - count % kBlock;
  with_format(to.format, [&, data = to.data](auto as) {
    for (int64_t i = 0; i < whole; i += kBlock) {
      Block block;
      FA_UNROLL
      for (int r = 0; r < kInterleave; ++r) block.lanes[r] = vector_at(i + r * kLanes);
      store_rows<as>({data, kLanes, as}, i, block);
    }
  });
  for (int64_t i = whole; i < count; i += kLanes)
    to.store(i, vector_at(i), smaller(kLanes, count - i));
}

// The extremes of one row in each lane.
struct Extremes {
  Vector low, high;

  // Of `count` vectors. `low` is NaN in a lane that has an element which is not finite.
  template <class VectorAt>
  FA_INLINE static Extremes of(int64_t count, VectorAt vector_at) {
    using Traits = LaneTraits<Vector>;
    Vector low = vector_at(0), high = low, poison{};
    for (int64_t i = 0; i < count; ++i) {
      const Vector x = vector_at(i);
      low = Traits::at_most(low, x), high = Traits::at_least(high, x), poison += x - x;
    }
    return {low + poison, high};
  }
};

// The map from the extremes onto [-3, 3].
class Scaling {
 public:
  FA_INLINE explicit Scaling(const Extremes& extremes) : low_(extremes.low), high_(extremes.high) {
    const Vector half_span = high_ * Scalar(0.5) - low_ * Scalar(0.5);  // which cannot overflow
    scale_ = half_span < Scalar(kMinRowSpan / 2) ? Vector{} : Scalar(kScaledBound) / half_span;
    per_span_ = scale_ / Scalar(2 * kScaledBound);
  }

  // In this form the middle of the span is exactly 0, where the functor may have a kink.
  FA_INLINE Vector map(Vector x) const {
    return ((x - low_) - (high_ - x)) * (scale_ * Scalar(0.5));
  }

  // An element pulls on each extreme by how near it lies. Tied extremes share the pull.
  FA_INLINE Vector nearness(Vector x, bool to_high) const {
    const Vector from_other = to_high ? x - low_ : high_ - x;
    return x == (to_high ? high_ : low_) ? broadcast(1) : from_other * per_span_;
  }
  FA_INLINE Vector tied(Vector x, bool with_high) const {
    return x == (with_high ? high_ : low_) ? broadcast(1) : Vector{};
  }
  FA_INLINE Vector dx(Vector x, Vector own, Vector low_share, Vector high_share) const {
    return (x == high_ ? own - high_share : (x == low_ ? own - low_share : own)) * scale_;
  }

 private:
  Vector low_, high_, scale_, per_span_;
};

}  // namespace
}  // namespace fa
