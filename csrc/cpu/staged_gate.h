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

class GateStage {
 public:
  static constexpr int kBlocks = 8;

  FA_INLINE explicit GateStage(const Strip& strip)
      : strip_(strip), gate_(*strip.gate), inner_(strip) {
    for (Operand& operand : inner_.operands) operand = native(nullptr);
    inner_.operands[kX] = native(x_);
    if (has(kNoise)) inner_.operands[kNoise] = native(noise_);
    inner_.step = kBlock;
    inner_.dx_sums = inner_.dup_sums = nullptr;
  }

  FA_INLINE void forward(int64_t first, int count) {
    for (int i = 0; i < count; ++i) read_inputs<false>(i, (first + i) * strip_.step);
    activate(first, count);
    for (int i = 0; i < count; ++i) write_value(i, (first + i) * strip_.step);
  }

  // The gated loop is given 1 as its gradient and the true one as `up`, so its dup is f itself.
  FA_INLINE void backward(int64_t first, int count) {
    for (int i = 0; i < count; ++i) {
      const int64_t index = (first + i) * strip_.step;
      read_inputs<true>(i, index);
      grad_[i] = dropped(load_block(strip_.operands[kGrad], index), index);
      through_[i] = grad_[i] * up_[i], ones_[i] = 1.0;
    }
    if (strip_.table_sums && is_set(gate_.activation_max)) {
      // dx can be masked afterwards, and the parameters' sums cannot.
      activate(first, count);
      for (int i = 0; i < count; ++i) through_[i] = unless_capped(i, through_[i]);
    }
    Operand* const inner = inner_.operands;
    inner[kUp] = native(through_), inner[kGrad] = native(ones_), inner[kValue] = native(nullptr);
    inner[kDx] = native(dx_), inner[kDup] = native(activated_);
    run(gate_.gated, first, count);
    for (int i = 0; i < count; ++i) write_gradients(i, first + i);
  }

 private:
  FA_INLINE static bool is_set(Scalar limit) { return limit == limit; }
  FA_INLINE bool has(OperandName name) const { return bool(strip_.operands[name]); }

  // Interleaved operands as one that is twice as long.
  FA_INLINE Operand both(OperandName first) const {
    const Operand& operand = strip_.operands[first];
    return {operand.data, 2 * operand.gap, operand.format};
  }

  template <bool WithSlope>
  FA_INLINE void read_inputs(int i, int64_t index) {
    Block x, up;
    if (strip_.operands[kX].interleaved) {
      const Block low = load_block(both(kX), 2 * index);
      const Block high = load_block(both(kX), 2 * index + kLanes);
      x = shuffled<Unzip<0>>(low, high), up = shuffled<Unzip<1>>(low, high);
    } else {
      x = load_block(strip_.operands[kX], index), up = load_block(strip_.operands[kUp], index);
    }
    x_[i] = x.at_most(gate_.gate_max);
    if (WithSlope) up_slope_[i] = where<Block>(abs(up) >= gate_.up_limit, 0.0, 1.0);
    up = up.at_least(-gate_.up_limit).at_most(gate_.up_limit);
    if (is_set(gate_.up_softcap)) {
      const Block scaled = up * (1 / gate_.up_softcap);
      if (WithSlope) up_slope_[i] = up_slope_[i] * tanh_slope(scaled);
      up = tanh(scaled) * gate_.up_softcap;
    }
    up_[i] = up + gate_.up_offset;
    if (has(kNoise)) noise_[i] = load_block_as<kNative>(strip_.operands[kNoise], index);
  }

  FA_INLINE void activate(int64_t first, int count) {
    inner_.operands[kUp] = native(nullptr), inner_.operands[kValue] = native(activated_);
    run(gate_.alone, first, count);
  }

  FA_INLINE void run(const Loops& loops, int64_t first, int count) {
    inner_.count = count;
    inner_.table = strip_.table + first * strip_.table_step;
    const bool sums = strip_.table_sums && &loops == &gate_.gated;
    inner_.table_sums = sums ? strip_.table_sums + first * strip_.sums_step : nullptr;
    (strip_.one_row ? loops.any : loops.whole)(inner_);
  }

  FA_INLINE Block dropped(const Block& values, int64_t index) const {
    return has(kKeep) ? values * load_block_as<kNative>(strip_.operands[kKeep], index) : values;
  }
  FA_INLINE Block capped(int i) const { return activated_[i].at_most(gate_.activation_max); }
  FA_INLINE Block unless_capped(int i, const Block& gradient) const {
    return where<Block>(activated_[i] >= gate_.activation_max, 0.0, gradient);
  }

  FA_INLINE void write_value(int i, int64_t index) const {
    store_block(strip_.operands[kValue], index, dropped(capped(i) * up_[i], index));
  }

  FA_INLINE void write_gradients(int i, int64_t block) const {
    const int64_t index = block * strip_.step;
    const Block dx = where<Block>(x_[i] >= gate_.gate_max, 0.0, unless_capped(i, dx_[i]));
    const Block dup = where<Block>(up_slope_[i] == 0.0, 0.0, grad_[i] * capped(i) * up_slope_[i]);
    if (has(kDx) && strip_.operands[kDx].interleaved) {
      store_block(both(kDx), 2 * index, shuffled<Zip<0>>(dx, dup));
      store_block(both(kDx), 2 * index + kLanes, shuffled<Zip<1>>(dx, dup));
    } else {
      if (has(kDx)) store_block(strip_.operands[kDx], index, dx);
      if (has(kDup)) store_block(strip_.operands[kDup], index, dup);
    }
    add_to_column(strip_.dx_sums, block, dx), add_to_column(strip_.dup_sums, block, dup);
    if (has(kValue)) write_value(i, index);
  }

  FA_INLINE void add_to_column(Vector* sums, int64_t block, const Block& rows) const {
    if (!sums) return;
    sums[block * strip_.sums_step] += strip_.one_row ? rows.lanes[0] : rows.dot(1.0, -Vector{});
  }

  const Strip& strip_;
  const StagedGate gate_;
  Strip inner_;
  Block x_[kBlocks], up_[kBlocks], noise_[kBlocks], activated_[kBlocks];
  // For the backward pass. `through` is the gradient of the activation's output.
  Block up_slope_[kBlocks], grad_[kBlocks], through_[kBlocks], ones_[kBlocks], dx_[kBlocks];
};

template <bool Backward>
void staged_loop(const Strip& strip) {
  GateStage stage(strip);
  for (int64_t first = 0; first < strip.count; first += stage.kBlocks) {
    const int count = strip.count - first < stage.kBlocks ? strip.count - first : stage.kBlocks;
    Backward ? stage.backward(first, count) : stage.forward(first, count);
  }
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
