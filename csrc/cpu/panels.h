// The walk for row statistics along the channel axis, whose elements are `inner` apart. A panel is
// all the channels of some adjacent columns, so each lane of a vector follows a row of its own.
#pragma once
#include "cpu/runs.h"
#include "cpu/statistics.h"

namespace fa {
namespace {

// A panel's buffers should stay in the cache, and its pieces be long enough to repay a call.
constexpr int64_t kPanelElements = 16384, kMinPanelWidth = 4 * kBlock;

// The buffers have no gaps between channels, so a panel of whole width is one run for the functor.
// A channel's last vector then reaches into the next channel, with lanes that mean nothing, and
// which that channel's own vectors overwrite.
class Panel {
 public:
  Panel(const Call& call, int64_t widest)
      : call_(call),
        room_(parts(call.channels * widest, kLanes) + 1),
        scratch_(3 * room_),
        statistics_(parts(widest, kLanes)),
        x_(scalars(scratch_.data())),
        mapped_(x_ + room_ * kLanes),
        slope_(mapped_ + room_ * kLanes) {}

  bool failed() const { return scratch_.failed() || statistics_.failed(); }
  Operand mapped(int64_t start) const { return native(mapped_ + start); }
  Operand mapped_gradient(int64_t start) const { return native(slope_ + start); }

  // Calls action(offset in the tensor, start in the buffers, count) for each run of the panel.
  template <class Action>
  void each_piece(Action action) const {
    if (width_ == call_.inner) return action(0, 0, call_.channels * width_);
    for (int64_t c = 0; c < call_.channels; ++c) action(c * call_.inner, c * width_, width_);
  }

  void map(const Operand& x, int64_t width) {
    width_ = width;
    each_piece([&](int64_t offset, int64_t start, int64_t count) {
      load_run(x.at(offset), count, x_ + start);
    });
    for (Scalar* buffer : {x_, slope_}) write(buffer + call_.channels * width, Vector{});
    if (call_.rows == kRowsCentered) return center(x_);
    const Scalar* const values = x_;
    measure([&](Statistics& found, int64_t column) {
      const auto of_channel = [=](int64_t c) { return at(values, c * width + column); };
      found.scaling = Scaling(Extremes::of(call_.channels, of_channel));
    });
    fill([=](const Statistics& found, int64_t i) { return found.scaling.map(at(values, i)); });
  }

  void write_gradient(const Operand& dx) {
    // Centering is its own transpose.
    call_.rows == kRowsCentered ? center(slope_) : unscale();
    each_piece([&](int64_t offset, int64_t start, int64_t count) {
      const Scalar* const from = mapped_ + start;
      store_run(dx.at(offset), count, [=](int64_t i) { return at(from, i); });
    });
  }

 private:
  // Of one vector of columns.
  struct Statistics {
    Vector origin;
    Scaling scaling;
    Vector low_share, high_share;
  };

  FA_INLINE static Vector at(const Scalar* buffer, int64_t i) { return read<Vector>(buffer + i); }

  void center(const Scalar* values) {
    measure([&](Statistics& found, int64_t column) {
      const auto term = [=](int64_t i) { return at(values, i); };
      found.origin = sum(column, term, call_.centering, call_.channels);
    });
    fill([=](const Statistics& found, int64_t i) { return at(values, i) - found.origin; });
  }

  void unscale() {
    const Scalar *const x = x_, *const slope = slope_;
    measure([&](Statistics& found, int64_t column) {
      const Scaling scaling = found.scaling;
      const auto share = [&](bool high) FA_INLINE_LAMBDA {
        const auto pull = [=](int64_t i) {
          return at(slope, i) * scaling.nearness(at(x, i), high);
        };
        const auto tied = [=](int64_t i) { return scaling.tied(at(x, i), high); };
        return sum(column, pull) / sum(column, tied);
      };
      found.low_share = share(false), found.high_share = share(true);
    });
    fill([=](const Statistics& found, int64_t i) {
      return found.scaling.dx(at(x, i), at(slope, i), found.low_share, found.high_share);
    });
  }

  template <class Action>
  FA_INLINE void measure(Action action) {
    Statistics* found = statistics_.data();
    for (int64_t column = 0; column < width_; column += kLanes) action(*found++, column);
  }

  // Writes vector_at(its statistics, its index) for each vector of `mapped_`.
  template <class VectorAt>
  FA_INLINE void fill(VectorAt vector_at) {
    const Statistics* const first = statistics_.data();
    Scalar* const to = mapped_;
    const int64_t width = width_, end = call_.channels * width;
    for (int64_t start = 0; start < end; start += width) {
      const Statistics* found = first;
      for (int64_t i = start; i < start + width; i += kLanes) write(to + i, vector_at(*found++, i));
    }
  }

  // factor * the sum of term(index) down a vector of columns / divisor. Terms go to float64 by
  // fours, which is few enough not to overflow.
  template <class Term>
  FA_INLINE Vector sum(int64_t column, Term term, double factor = 1, double divisor = 1) const {
    const int64_t width = width_, end = call_.channels * width;
    F64 low{}, high{};
    const auto add = [&](Vector lanes) FA_INLINE_LAMBDA {
#ifdef FA_FLOAT64
      low += lanes;
#else
      low += low_half(lanes), high += high_half(lanes);
#endif
    };
    int64_t i = column;
    for (; i + 3 * width < end; i += 4 * width) {
      add((term(i) + term(i + width)) + (term(i + 2 * width) + term(i + 3 * width)));
    }
    for (; i < end; i += width) add(term(i));
#ifdef FA_FLOAT64
    return factor * low / divisor;
#else
    return joined(factor * low / divisor, factor * high / divisor);
#endif
  }

  const Call& call_;
  const int64_t room_;  // vectors in each buffer
  Scratch<Vector> scratch_;
  Scratch<Statistics> statistics_;
  Scalar *const x_, *const mapped_, *const slope_;  // `mapped_` is used again for dx
  int64_t width_ = 0;
};

bool walk_panels(const Job& job) {
  const Call& call = job.call;
  const int64_t fitting = larger(kMinPanelWidth, kPanelElements / call.channels / kBlock * kBlock);
  const int64_t widest = smaller(call.inner, fitting), across = parts(call.inner, widest);
  const int64_t panels = call.outer * across, elements = call.channels * widest;
  const int64_t chunk_panels = parts(kTaskElements, elements);
  const auto task = [&](RunWalker& walker, int64_t chunk, int64_t) {
    Panel panel(call, widest);
    if (panel.failed()) return false;
    Operand* operands = walker.strip.operands;
    for (int64_t p = chunk * chunk_panels; p < smaller(panels, (chunk + 1) * chunk_panels); ++p) {
      const int64_t row = p / across, column = p % across * widest;
      job.seek(walker.strip, row, column);
      const Operand dx = operands[kDx];
      panel.map(operands[kX], smaller(widest, call.inner - column));
      panel.each_piece([&](int64_t offset, int64_t start, int64_t count) {
        job.seek(walker.strip, row, column + offset);
        operands[kX] = panel.mapped(start);
        if (dx) operands[kDx] = panel.mapped_gradient(start);
        walker.walk(row * call.channels * call.inner + column + offset, count);
      });
      if (dx) panel.write_gradient(dx);
    }
    return true;
  };
  return run_tasks(job, parts(panels, chunk_panels), 1, chunk_panels * elements, task);
}

}  // namespace
}  // namespace fa
