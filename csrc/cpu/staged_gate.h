// The loop of a gate that is clamped, or whose operands are interleaved. It stages a few blocks at
// a time in the first-level cache and runs a functor's ordinary loop on them. So it is compiled
// once for all functors, and costs the other calls nothing.
#pragma once
#include "cpu/loop.h"

namespace fa {
namespace {

struct StagedGate {
  Loops alone;  // forward, with no gate
  Loops gated;  // backward, for dx and dup
  // An absent limit is NaN, which no number reaches and which clamps pass over.
  Scalar gate_max, activation_max, up_limit, up_softcap, up_offset;
};

// Lane Pick::from(i) of a and b side by side, for each i.
template <class Pick, int... I>
FA_INLINE Vector shuffled(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  return __builtin_shuffle(a, b, LaneTraits<Vector>::Bits{Pick::from(I)...});
#endif
}

template <class Pick, int... Row>
FA_INLINE Block shuffled(const Pack<Vector, Row...>& a, const Block& b) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  return {Block::Each{}, shuffled<Pick>(a.lanes[Row], b.lanes[Row], kEachLane)...};
}

template <unsigned Parity>
struct Unzip {
  static constexpr unsigned from(unsigned lane) { return 2 * lane + Parity; }
};

template <unsigned Half>
struct Zip {
  static constexpr unsigned from(unsigned lane) {
    return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes;
  }
};

// Short stages let the processor overlap one's memory traffic with the next one's arithmetic.
constexpr int kStagedBlocks = 4, kPrefetchedBlocks = 24;

// What lies between a strip and the functor's loop. `through` is the gradient of the activation's
// output, and `by_up` is dup for an output of 1.
struct Stage {
  Strip strip;
  Block x[kStagedBlocks], up[kStagedBlocks], noise[kStagedBlocks], activated[kStagedBlocks];
  Block through[kStagedBlocks], by_up[kStagedBlocks], ones[kStagedBlocks], dx[kStagedBlocks];
};

template <Format format, bool Interleaved>
class StagedWalker {
 public:
  FA_INLINE StagedWalker(const Strip& strip, Stage& stage)
      : strip_(strip), gate_(*strip.gate), stage_(stage) {
    Strip& inner = stage.strip = strip;
    for (Operand& operand : inner.operands) operand = native(nullptr);
    inner.operands[kX] = native(stage.x);
    if (has(kNoise)) inner.operands[kNoise] = native(stage.noise);
    inner.step = kBlock, inner.last = INT64_MAX;
    inner.dx_sums = inner.dup_sums = nullptr;
  }

  FA_INLINE void forward() {
    while (next()) {
      for (int i = 0; i < count_; ++i) prefetch(kValue, i), stage_.up[i] = read_inputs(i).factor;
      activate();
      for (int i = 0; i < count_; ++i) write_value(i);
    }
  }

  // The gated loop is given 1 as its gradient and the true one as `up`, so its dup is f itself.
  FA_INLINE void backward() {
    for (int i = 0; i < kStagedBlocks && i < strip_.count; ++i) stage_.ones[i] = 1.0;
    while (next()) {
      for (int i = 0; i < count_; ++i) read_gradient(i, read_inputs(i));
      if (strip_.table_sums && is_set(gate_.activation_max)) {
        // dx can be masked afterwards, and the parameters' sums cannot.
        activate();
        for (int i = 0; i < count_; ++i) stage_.through[i] = unless_capped(i, stage_.through[i]);
      }
      Operand* const inner = stage_.strip.operands;
      inner[kUp] = native(stage_.through), inner[kGrad] = native(stage_.ones);
      inner[kDx] = native(stage_.dx), inner[kDup] = native(stage_.activated);
      inner[kValue] = native(nullptr);
      run(gate_.gated, strip_.table_sums);
      for (int i = 0; i < count_; ++i) write_gradients(i);
    }
  }

 private:
  struct Up {
    Block given, clipped, factor;
  };

  FA_INLINE static bool is_set(Scalar limit) { return limit == limit; }
  FA_INLINE bool has(OperandName name) const { return bool(strip_.operands[name]); }
  FA_INLINE int64_t index(int i) const { return strip_.held((first_ + i) * strip_.step); }

  FA_INLINE bool next() {
    first_ += count_;
    count_ = strip_.count - first_ < kStagedBlocks ? strip_.count - first_ : kStagedBlocks;
    return count_ > 0;
  }

  // Interleaved operands as one that is twice as long.
  FA_INLINE Operand both(OperandName first) const {
    return {strip_.operands[first].data, 2 * strip_.operands[first].gap, format};
  }

  // Memory would stand idle while the functor's loop runs. The address need not be a valid one.
  FA_INLINE void prefetch(OperandName name, int i) const {
    if (format != kNative || !has(name)) return;  // 16 bits are limited by arithmetic
    constexpr int kBytes = sizeof(Scalar) << Interleaved;
    const Operand& operand = strip_.operands[name];
#pragma GCC unroll 4
    for (int row = 0; row < kInterleave; row += kLanes * kBytes < 64 ? 2 : 1) {
      const uintptr_t offset = (index(i + kPrefetchedBlocks) + row * operand.gap) * kBytes;
      __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(operand.data) + offset));
    }
  }

  FA_INLINE Block load(OperandName name, int i) const {
    prefetch(name, i);
    return load_block_as<format>(strip_.operands[name], index(i));
  }

  FA_INLINE Up read_inputs(int i) const {
    Block x, given;
    if constexpr (Interleaved) {
      const Block low = load_block_as<format>(both(kX), 2 * index(i));
      const Block high = load_block_as<format>(both(kX), 2 * index(i) + kLanes);
      x = shuffled<Unzip<0>>(low, high), given = shuffled<Unzip<1>>(low, high);
    } else {
      x = load(kX, i), given = load(kUp, i);
    }
    stage_.x[i] = x.at_most(gate_.gate_max);
    if (has(kNoise)) stage_.noise[i] = load_block_as<kNative>(strip_.operands[kNoise], index(i));
    const Block clipped = given.at_least(-gate_.up_limit).at_most(gate_.up_limit);
    if (!is_set(gate_.up_softcap)) return {given, clipped, clipped + gate_.up_offset};
    return {given, clipped, tanh(scaled(clipped)) * gate_.up_softcap + gate_.up_offset};
  }

  FA_INLINE void read_gradient(int i, const Up& up) const {
    const Block grad = dropped(load(kGrad, i), i);
    prefetch(kDx, i), prefetch(kDup, i);
    Block by_up = grad;
    if (is_set(gate_.up_softcap)) by_up = grad * tanh_slope(scaled(up.clipped));
    stage_.by_up[i] = where<Block>(abs(up.given) >= gate_.up_limit, 0.0, by_up);
    stage_.through[i] = grad * up.factor;
    if (has(kValue)) stage_.up[i] = up.factor;
  }

  FA_INLINE void activate() const {
    stage_.strip.operands[kUp] = native(nullptr);
    stage_.strip.operands[kValue] = native(stage_.activated);
    run(gate_.alone, nullptr);
  }

  FA_INLINE void run(const Loops& loops, Vector* table_sums) const {
    Strip& inner = stage_.strip;
    inner.count = count_;
    inner.table = strip_.table + first_ * strip_.table_step;
    inner.table_sums = table_sums ? table_sums + first_ * strip_.sums_step : nullptr;
    (strip_.one_row ? loops.any : loops.whole)(inner);
  }

  FA_INLINE Block scaled(const Block& up) const { return up * inverse_softcap_; }
  FA_INLINE Block dropped(const Block& values, int i) const {
    return has(kKeep) ? values * load_block_as<kNative>(strip_.operands[kKeep], index(i)) : values;
  }
  FA_INLINE Block capped(int i) const { return stage_.activated[i].at_most(gate_.activation_max); }
  FA_INLINE Block unless_capped(int i, const Block& gradient) const {
    return where<Block>(stage_.activated[i] >= gate_.activation_max, 0.0, gradient);
  }

  FA_INLINE void write_value(int i) const {
    store_rows<format>(strip_.operands[kValue], index(i), dropped(capped(i) * stage_.up[i], i));
  }

  FA_INLINE void write_gradients(int i) const {
    Block dx = where<Block>(stage_.x[i] >= gate_.gate_max, 0.0, stage_.dx[i]);
    if (is_set(gate_.activation_max)) dx = unless_capped(i, dx);
    const Block dup = where<Block>(stage_.by_up[i] == 0.0, 0.0, stage_.by_up[i] * capped(i));
    if (Interleaved && has(kDx)) {
      store_rows<format>(both(kDx), 2 * index(i), shuffled<Zip<0>>(dx, dup));
      store_rows<format>(both(kDx), 2 * index(i) + kLanes, shuffled<Zip<1>>(dx, dup));
    }
    if (!Interleaved && has(kDx)) store_rows<format>(strip_.operands[kDx], index(i), dx);
    if (!Interleaved && has(kDup)) store_rows<format>(strip_.operands[kDup], index(i), dup);
    add_to_column(strip_.dx_sums, i, dx), add_to_column(strip_.dup_sums, i, dup);
    if (has(kValue)) write_value(i);
  }

  FA_INLINE void add_to_column(Vector* sums, int i, const Block& rows) const {
    if (!sums) return;
    const Vector total = strip_.one_row ? rows.lanes[0] : rows.dot(1.0, -Vector{});
    sums[(first_ + i) * strip_.sums_step] += total;
  }

  const Strip& strip_;
  const StagedGate gate_;
  const Scalar inverse_softcap_ = 1 / gate_.up_softcap;
  Stage& stage_;
  int64_t first_ = 0;
  int count_ = 0;
};

template <Format format, bool Interleaved>
void staged_loop_as(const Strip& strip) {
  Stage stage;
  StagedWalker<format, Interleaved> walker(strip, stage);
  strip.operands[kGrad] ? walker.backward() : walker.forward();
}

void staged_loop(const Strip& strip) {
  const Operand& x = strip.operands[kX];
  with_format(x.format, [&](auto as) {
    x.interleaved ? staged_loop_as<as, true>(strip) : staged_loop_as<as, false>(strip);
  });
}

bool is_staged(const Call& call) { return call.clamped || call.packed == kInterleaved; }

// `choose` is choose_loops for the call's functor.
StagedGate staged_gate(const Call& call, Loops (*choose)(const Call&, Format, bool by_column),
                       bool by_column) {
  // Only whether these have an operand matters, and not where it points.
  Call alone{}, gated{};
  gated.up = gated.grad = gated.dx = gated.dup = &gated;
  by_column = by_column && call.table;
  const auto limit = [&](double given) { return call.clamped && given < INFINITY ? given : NAN; };
  const Clamp& clamp = call.clamp;
  return {choose(alone, kNative, by_column),     choose(gated, kNative, by_column),
          Scalar(limit(clamp.gate_max)),         Scalar(limit(clamp.activation_max)),
          Scalar(limit(clamp.up_limit)),         Scalar(limit(clamp.up_softcap)),
          Scalar(clamp.up_offset ? clamp.up_offset : -0.0)};
}

}  // namespace
}  // namespace fa
