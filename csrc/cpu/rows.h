// The walk for row statistics along the innermost axis. Each row is mapped into a buffer for the
// functor, and the functor's gradient is carried back through the map.
#pragma once
#include "cpu/runs.h"
#include "cpu/statistics.h"

namespace fa {
namespace {

// The sum of term(i) over `count` vectors.
template <class Term>
FA_INLINE double sum_vectors(int64_t count, Term term) {
  double total = 0;
  for (int64_t i = 0; i < count;) {
    Vector a{}, b{}, c{}, d{};
    const int64_t stop = smaller(count, i + 4 * kMaxRun);
    for (; i + 3 < stop; i += 4) a += term(i), b += term(i + 1), c += term(i + 2), d += term(i + 3);
    for (; i < stop; ++i) a += term(i);
    total += lane_sum((a + b) + (c + d));
  }
  return total;
}

class Row {
 public:
  explicit Row(const Call& call)
      : call_(call),
        length_(call.inner),
        vectors_(parts(length_, kLanes)),
        last_lanes_(length_ - (vectors_ - 1) * kLanes),
        scratch_(3 * vectors_),
        x_(scratch_.data()),
        mapped_(x_ + vectors_),
        slope_(mapped_ + vectors_) {}

  bool failed() const { return scratch_.failed(); }
  Operand mapped() const { return native(mapped_); }
  Operand mapped_gradient() const { return native(slope_); }

  void map(const Operand& x) {
    Vector *const values = x_, *const mapped = mapped_;
    const int64_t last = vectors_ - 1;
    load_run(x, length_, scalars(values));
    if (call_.rows == kRowsCentered) {
      const Scalar origin = share_of_mean(values);
      for (int64_t i = 0; i <= last; ++i) mapped[i] = values[i] - origin;
      return;
    }
    values[last] = padded_with_first(values[last], last_lanes_);
    const auto [low, high] = Extremes::of(vectors_, [=](int64_t i) { return values[i]; });
    const Scalar least = fold_lanes(low, [](auto a, auto b) { return a < b ? a : b; });
    extremes_ = {broadcast(least + lane_sum(low - low)),  // which keeps a NaN in any lane
                 broadcast(fold_lanes(high, [](auto a, auto b) { return a > b ? a : b; }))};
    const Scaling scaling(extremes_);
    for (int64_t i = 0; i <= last; ++i) mapped[i] = scaling.map(values[i]);
  }

  void write_gradient(const Operand& dx) {
    const Vector* const x = x_;
    Vector* const slope = slope_;
    const int64_t last = vectors_ - 1;
    const auto at = [](const Vector* buffer, int64_t i) {
      return read<Vector>(scalars(buffer) + i);
    };
    slope[last] = padded(slope[last], last_lanes_, 0);
    if (call_.rows == kRowsCentered) {
      const Scalar share = share_of_mean(slope);
      return store_run(dx, length_, [=](int64_t i) { return at(slope, i) - share; });
    }
    const Scaling scaling(extremes_);
    const auto share = [&](bool high) FA_INLINE_LAMBDA {
      const double pull =
          sum_vectors(vectors_, [=](int64_t i) { return slope[i] * scaling.nearness(x[i], high); });
      const double ties = sum_vectors(last, [=](int64_t i) { return scaling.tied(x[i], high); }) +
                          lane_sum(padded(scaling.tied(x[last], high), last_lanes_, 0));
      return broadcast(pull / ties);
    };
    const Vector low = share(false), high = share(true);
    store_run(dx, length_,
              [=](int64_t i) { return scaling.dx(at(x, i), at(slope, i), low, high); });
  }

 private:
  Scalar share_of_mean(const Vector* values) const {
    double sum = sum_vectors(vectors_, [=](int64_t i) { return values[i]; });
    // A float32 run of huge elements overflows where their mean does not.
    if (!__builtin_isfinite(sum)) {
      sum = 0x1p16 * sum_vectors(vectors_, [=](int64_t i) { return values[i] * Scalar(0x1p-16); });
    }
    return call_.centering * sum / length_;
  }

  const Call& call_;
  const int64_t length_, vectors_;
  const int last_lanes_;
  Scratch<Vector> scratch_;
  Vector *const x_, *const mapped_, *const slope_;
  Extremes extremes_;
};

bool walk_rows(const Job& job) {
  const Call& call = job.call;
  const int64_t chunk_rows = parts(kTaskElements, call.inner);
  const auto task = [&](RunWalker& walker, int64_t chunk, int64_t) {
    Row row(call);
    if (row.failed()) return false;
    Operand* operands = walker.strip.operands;
    for (int64_t r = chunk * chunk_rows; r < smaller(call.outer, (chunk + 1) * chunk_rows); ++r) {
      job.seek(walker.strip, r, 0);
      const Operand dx = operands[kDx];
      row.map(operands[kX]);
      operands[kX] = row.mapped();
      if (dx) operands[kDx] = row.mapped_gradient();
      walker.walk(r * call.inner, call.inner);
      if (dx) row.write_gradient(dx);
    }
    return true;
  };
  return run_tasks(job, parts(call.outer, chunk_rows), 1, chunk_rows * call.inner, task);
}

}  // namespace
}  // namespace fa
