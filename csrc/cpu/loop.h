// The only CPU code that is compiled for each functor: its loops forward and backward. Values go
// from the load through gate and dropout to the store without leaving the registers.
#pragma once
#include "cpu/formats.h"
#include "cpu/primitives.h"
#include "functors/functor.h"
#include "functors/terms.h"

namespace fa {
namespace {

enum OperandName : int { kX, kUp, kGrad, kKeep, kNoise, kValue, kDx, kDup, kOperandCount };
constexpr int kFirstResult = kValue;

struct StagedGate;

// `count` blocks, `step` elements apart. A block is one vector from each of kInterleave rows, and
// its rows share their parameters. Adjacent elements are walked as rows one vector apart.
struct Strip {
  Operand operands[kOperandCount];  // kKeep is dropout's factor; it and kNoise are native
  int64_t count, step;
  int64_t last = INT64_MAX;  // No block starts later, so the last may overlap the one before it.
  bool one_row;  // a block's rows are all the same one, which sums count once. Only for kAny.

  // Each advances by its step from block to block. A sum is null when it is not wanted.
  const Vector* table;  // the parameters, then the functor's terms
  Vector *table_sums, *dx_sums, *dup_sums;
  int64_t table_step, sums_step;

  Sizes sizes;
  Scalar constants[kMaxConstants];
  const StagedGate* gate;  // for staged_gate.h

  FA_INLINE int64_t held(int64_t index) const { return index < last ? index : last; }
};

using Loop = void (*)(const Strip&);

struct Loops {
  Loop whole, any;  // for whole blocks of the call, and for any strip
};

// Writes a functor's terms after the parameters, in one entry of a strip's table.
template <class Functor>
void append_terms(Vector* entry, const Scalar* constants) {
  struct {
    const Vector* entry;
    const Scalar* constants;

    FA_INLINE Block parameter(int j) const { return Block::repeat(entry[j]); }
    FA_INLINE Block constant(int j) const { return constants[j]; }
  } arguments{entry, constants};
  const auto terms = Functor::template terms<Block>(arguments);
#pragma GCC unroll 16
  for (int j = 0; j < Functor::term_count; ++j)
    entry[Functor::max_width + j] = terms.at[j].lanes[0];
}

template <Format format, int... Row>
FA_INLINE Pack<Vector, Row...> load_rows(const Operand& from, int64_t index,
                                         const Pack<Vector, Row...>*) {
  return {Block::Each{}, load_as<format>(from.data, index + Row * from.gap)...};
}

template <Format format, int... Row>
FA_INLINE void store_rows(const Operand& to, int64_t index, const Pack<Vector, Row...>& block) {
  char* const data = to.data;
  const int64_t gap = to.gap;
#ifdef FA_BRAIN_PAIRS
  if constexpr (format == kBestBrain) {
    const auto store_pair = [&](int row) FA_INLINE_LAMBDA {
      const U32 pair = to_brain_pair(block.lanes[row], block.lanes[row + 1]);
      char* const first = data + 2 * (index + row * gap);
      if (__builtin_constant_p(gap) && gap == kLanes) return write(first, pair);
      write(first, half_of<0>(pair)), write(first + 2 * gap, half_of<1>(pair));
    };
    return store_pair(0), store_pair(2);
  }
#endif
  (store_as<format>(data, index + Row * gap, block.lanes[Row]), ...);
}

template <Format format>
FA_INLINE Block load_block_as(const Operand& from, int64_t index) {
  return load_rows<format>(from, index, static_cast<const Block*>(nullptr));
}

FA_INLINE Block load_block(const Operand& from, int64_t index) {
  if (kIsDouble<Block> || from.format == kNative) return load_block_as<kNative>(from, index);
#ifndef FA_FLOAT64
  if (from.format == kHalf) return load_block_as<kHalf>(from, index);
  return load_block_as<kBrain>(from, index);
#endif
}

FA_INLINE void store_block(const Operand& to, int64_t index, const Block& block) {
  with_format(to.format, [&](auto as) FA_INLINE_LAMBDA { store_rows<as>(to, index, block); });
}

#ifdef FA_BRAIN_BY_PARITY
FA_INLINE Block load_by_parity(const char* from) {
  const U32 first = read<U32>(from), second = read<U32>(from + kVectorBytes);
  return {Block::Each{}, from_brain_by_parity(first, false), from_brain_by_parity(first, true),
          from_brain_by_parity(second, false), from_brain_by_parity(second, true)};
}

FA_INLINE void store_by_parity(char* to, const Block& block) {
  write(to, to_brain_by_parity(block.lanes[0], block.lanes[1]));
  write(to + kVectorBytes, to_brain_by_parity(block.lanes[2], block.lanes[3]));
}
#endif

// What a copy of the loop knows when it is compiled. kAny takes every call, by run-time branches.
enum Case : int { kAny, kRun, kGatedRun, kColumns };

template <class Functor, Case known, Format format>
class Cursor {
 public:
  const Sizes sizes;

  FA_INLINE Cursor(const Strip& strip) : sizes(strip.sizes), strip_(strip), table_(strip.table) {
#pragma GCC unroll 8
    for (int j = 0; j < kMaxConstants; ++j) constants_[j] = strip.constants[j];
    each_held([&](int j) { held_sums_[j] = Vector{}; });
#pragma GCC unroll 32
    for (int j = 0; j < kHeldEntry; ++j) held_table_[j] = table_[j];
  }

  FA_INLINE ~Cursor() {
    if (wanted()) each_held([&](int j) { strip_.table_sums[j] += held_sums_[j]; });
  }

  FA_INLINE void advance() {
    index_ = kAdjacent ? index_ + kBlock : strip_.held(index_ + strip_.step);
    if (!kAdjacent) table_ += strip_.table_step, column_ += strip_.sums_step;
  }

  FA_INLINE bool has(OperandName name) const {
    if (known == kAny) return bool(strip_.operands[name]);
    return name == kDx || (known == kGatedRun && (name == kUp || name == kDup));
  }
  FA_INLINE Block load(OperandName name) const {
#ifdef FA_BRAIN_BY_PARITY
    if constexpr (kByParity) return load_by_parity(operand(name).data + 2 * index_);
#endif
    return load_block(operand(name), index_);
  }
  FA_INLINE void store(OperandName name, const Block& block) const {
#ifdef FA_BRAIN_BY_PARITY
    if constexpr (kByParity) return store_by_parity(operand(name).data + 2 * index_, block);
#endif
    store_block(operand(name), index_, block);
  }
  FA_INLINE void add_to_column(Vector* sums, const Block& a, const Block& b) const {
    if (known == kAny && sums) sums[column_] += total(a, b);
  }

  // A functor's Arguments and Sums.
  FA_INLINE Block parameter(int j) const {
    return Block::repeat(kHeld ? held_table_[j] : table_[j]);
  }
  FA_INLINE Block term(int j) const { return parameter(Functor::max_width + j); }
  FA_INLINE Block constant(int j) const { return constants_[j]; }
  FA_INLINE Block noise() const { return load(kNoise); }
  FA_INLINE bool wanted() const { return strip_.table_sums; }
  FA_INLINE void add(int j, const Block& a, const Block& b) {
    (kHeld ? held_sums_[j] : strip_.table_sums[column_ + j]) += total(a, b);
  }

 private:
  static constexpr bool kAdjacent = known == kRun || known == kGatedRun;
  // In a run without noise, the order of a block's elements does not matter.
  static constexpr bool kByParity = kAdjacent && format == kBrain && !Functor::noisy;
  // Parameters and sums stay in registers, and what depends on them alone leaves the loop.
  static constexpr int kHeld = kAdjacent && Functor::fixed_loops ? Functor::max_width : 0;
  static constexpr int kHeldEntry = kHeld ? kHeld + kTermCount<Functor> : 0;

  template <class Action>
  FA_INLINE void each_held(Action action) {
#pragma GCC unroll 16
    for (int j = 0; j < kHeld; ++j) action(j);
  }

  // Adding -0 is no operation, so a running sum waits for one addition and not a chain of them.
  FA_INLINE Vector total(const Block& a, const Block& b) const {
    if (known == kAny && strip_.one_row) return a.lanes[0] * b.lanes[0];
    return a.dot(b, -Vector{});
  }

  FA_INLINE Operand operand(OperandName name) const {
    Operand operand = strip_.operands[name];
    if (kAdjacent) operand.gap = kLanes;
    if (known != kAny) operand.format = format;
    if (name == kKeep || name == kNoise) operand.format = kNative;
    return operand;
  }

  const Strip& strip_;
  const Vector* table_;
  int64_t index_ = 0, column_ = 0;
  Scalar constants_[kMaxConstants];
  Vector held_table_[kHeldEntry + 1], held_sums_[kHeld + 1];
};

template <class Functor, Case known, Format format>
void forward_loop(const Strip& strip) {
  Cursor<Functor, known, format> at(strip);
  for (int64_t left = strip.count; left > 0; --left, at.advance()) {
    Block value = Functor::value(point_of<Functor>(at.load(kX), at), at);
    if (at.has(kUp)) value = value * at.load(kUp);
    if (at.has(kKeep)) value = value * at.load(kKeep);
    at.store(kValue, value);
  }
}

template <class Functor, Case known, Format format>
void backward_loop(const Strip& strip) {
  Cursor<Functor, known, format> at(strip);
  for (int64_t left = strip.count; left > 0; --left, at.advance()) {
    const auto x = point_of<Functor>(at.load(kX), at);
    Block grad = at.load(kGrad);
    if (at.has(kKeep)) grad = grad * at.load(kKeep);
    const Block dx = Functor::backward(x, at.has(kUp) ? grad * at.load(kUp) : grad, at, at);
    if (at.has(kDx)) at.store(kDx, dx);
    at.add_to_column(strip.dx_sums, dx, 1.0);
    if (!at.has(kValue) && !at.has(kDup)) continue;

    Block value = Functor::value(x, at);
    if (at.has(kDup)) at.store(kDup, grad * value);
    at.add_to_column(strip.dup_sums, grad, value);
    if (!at.has(kValue)) continue;
    if (at.has(kUp)) value = value * at.load(kUp);
    if (at.has(kKeep)) value = value * at.load(kKeep);
    at.store(kValue, value);
  }
}

template <class Functor, Case known, Format format>
Loop loop_for(const Call& call) {
  return call.grad ? backward_loop<Functor, known, format> : forward_loop<Functor, known, format>;
}

template <class Functor, Format format>
Loop special_loop(const Call& call, bool by_column) {
  if (call.dropout || call.dx_sums || call.dup_sums) return nullptr;
  if (call.grad && (call.value || !call.dx)) return nullptr;
  if (by_column) {
    if constexpr (Functor::channelwise) {
      if (!call.up) return loop_for<Functor, kColumns, format>(call);
    }
    return nullptr;
  }
  if (!call.up) return loop_for<Functor, kRun, format>(call);
  return !call.grad || call.dup ? loop_for<Functor, kGatedRun, format>(call) : nullptr;
}

// The common calls in 32 and 16 bits have loops of their own, which run a fifth faster.
template <class Functor>
Loops choose_loops(const Call& call, Format format, bool by_column) {
  const Loop any = loop_for<Functor, kAny, kNative>(call);
  Loop special = nullptr;
#if !defined(FA_FLOAT64) && (defined(__AVX2__) || !defined(__x86_64__))
  if (format == kNative) special = special_loop<Functor, kNative>(call, by_column);
  if (format == kBestBrain && !call.rows)
    special = special_loop<Functor, kBestBrain>(call, by_column);
  if (format == kHalf && !call.rows) special = special_loop<Functor, kHalf>(call, by_column);
#endif
  return {special ? special : any, any};
}

}  // namespace
}  // namespace fa
