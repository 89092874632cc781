// A row's statistics. A pass takes its vectors into a tally, which starts as `none`, and the
// tallies of the row's threads are joined. Extent gives what `map` needs. In backward Moments then
// give what `dx` needs, where `du` is the gradient of what `map` gave.
#pragma once
#include "cuda/plan.h"
#include "cuda/primitives.h"

namespace fa::gpu {
namespace {

// The sum of the lanes that exist, which are at least one.
template <class V>
FA_INLINE typename V::Scalar lane_sum(const V& values, int count) {
  typename V::Scalar sum = values.lanes[0];
#pragma unroll
  for (int i = 1; i < V::size; ++i) sum += i < count ? values.lanes[i] : 0;
  return sum;
}

template <int Count>
struct Totals {
  double of[Count];

  FA_INLINE static Totals none() { return {}; }
  FA_INLINE void join(const Totals& other) {
#pragma unroll
    for (int i = 0; i < Count; ++i) of[i] += other.of[i];
  }
};

template <class Scalar>
struct Extremes {
  Scalar low, high;

  FA_INLINE static Extremes none() { return {INFINITY, -INFINITY}; }
  // NaN wins both.
  FA_INLINE void join(const Extremes& other) {
    low = low < other.low || low != low ? low : other.low;
    high = high > other.high || high != high ? high : other.high;
  }
};

template <class V, Rows Kind>
struct Statistics;

template <class V>
struct Statistics<V, kRowsCentered> {
  using Scalar = typename V::Scalar;
  using Extent = Totals<1>;
  using Moments = Totals<1>;
  double weight;
  Scalar shift, du_shift;

  FA_INLINE static Extent measure(const V& x, int count) { return {lane_sum(x, count)}; }
  FA_INLINE Statistics(const Plan& plan, const Extent& extent)
      : weight(plan.centering / double(plan.inner)), shift(Scalar(extent.of[0] * weight)) {}
  FA_INLINE V map(const V& x) const { return x - shift; }

  FA_INLINE Moments moments(const V&, const V& du, int count) const {
    return {lane_sum(du, count)};
  }
  FA_INLINE void settle(const Moments& moments) { du_shift = Scalar(moments.of[0] * weight); }
  FA_INLINE V dx(const V&, const V& du) const { return du - du_shift; }
};

template <class V>
struct Statistics<V, kRowsScaled> {
  using Scalar = typename V::Scalar;
  using Extent = Extremes<Scalar>;
  using Moments = Totals<4>;
  enum { kLowSum, kHighSum, kLows, kHighs };
  Scalar low, high, inverse_span, low_share, high_share;
  bool flat;

  FA_INLINE static Extent measure(const V& x, int) {
    Extent extent = {x.lanes[0], x.lanes[0]};
#pragma unroll
    for (int i = 1; i < V::size; ++i) extent.join({x.lanes[i], x.lanes[i]});
    return extent;
  }
  FA_INLINE Statistics(const Plan&, const Extent& extent)
      : low(extent.low),
        high(extent.high),
        inverse_span(1 / (high - low)),
        flat(high - low < Scalar(kMinRowSpan)) {}
  // The middle of the span maps to exactly 0, where the functor may have a kink.
  FA_INLINE V map(const V& x) const {
    return flat ? V(0) : ((x - low) - (high - x)) * (inverse_span * Scalar(kScaledBound));
  }

  FA_INLINE Moments moments(const V& x, const V& du, int count) const {
    return {lane_sum(du * ((high - x) * inverse_span), count),
            lane_sum(du * ((x - low) * inverse_span), count),
            lane_sum(where<V>(x == low, 1, 0), count), lane_sum(where<V>(x == high, 1, 0), count)};
  }
  FA_INLINE void settle(const Moments& moments) {
    low_share = Scalar(moments.of[kLowSum]) / Scalar(moments.of[kLows]);
    high_share = Scalar(moments.of[kHighSum]) / Scalar(moments.of[kHighs]);
  }
  FA_INLINE V dx(const V& x, const V& du) const {
    const V share = where<V>(x == low, low_share, where<V>(x == high, high_share, 0));
    return flat ? V(0) : (du - share) * (inverse_span * Scalar(2 * kScaledBound));
  }
};

}  // namespace
}  // namespace fa::gpu
