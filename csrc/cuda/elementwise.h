// The skeleton of every call without row statistics. plan.h describes its tiling.
#pragma once
#include "cuda/evaluate.h"
#include "cuda/sums.h"

namespace fa::gpu {
namespace {

// One thread's share of the call.
template <int N, bool HasTable>
struct Place {
  Walk walk;
  uint32_t chunk;
  int64_t channel;  // whose parameters it computes with
  bool in_table;    // or its channel lies past the end, and it borrows the first
  int columns;      // of its first vector, even if it has no row

  FA_INLINE explicit Place(const Plan& plan) {
    const Tiling& tiling = plan.tiling;
    uint32_t block = blockIdx.x, thread = threadIdx.x;
    make_opaque(block), make_opaque(thread);
    // The ranks of a warp that transposes must have the same columns, so their bits go to the top.
    constexpr uint32_t kRank = kWarp / N;
    const bool transposed = HasTable && N > 1 && plan.has(kTransposed);
    const uint32_t rank = thread % kWarp / kRank;
    if (transposed) thread = rank * (blockDim.x / N) + thread / kWarp * kRank + thread % kRank;

    chunk = block / tiling.segment_blocks;
    const int64_t segment = (int64_t(block % tiling.segment_blocks) << tiling.segment_bits) +
                            (thread & ((1 << tiling.segment_bits) - 1));
    channel = !HasTable || !plan.per_channel ? 0 : transposed ? segment * N + rank : segment;
    in_table = channel < plan.channels;
    if (!in_table) channel = 0;
    const int member = thread >> tiling.segment_bits;
    const int tile_column = (member & ((1 << tiling.vector_bits) - 1)) * N;
    const int tile_row = member >> tiling.vector_bits;
    const int64_t in_segment =
        int64_t(chunk % tiling.column_chunks) * tiling.column_span + tile_column;
    walk.column = segment * tiling.segment_length + in_segment;
    walk.row = int64_t(chunk / tiling.column_chunks) * tiling.row_span + tile_row;

    const int rows = up_to(tiling.row_span - tile_row, plan.outer - walk.row);
    int along = up_to(tiling.column_span - tile_column, tiling.segment_length - in_segment);
    along = up_to(along, plan.channels * plan.inner - walk.column);
    walk.lanes = columns = min(along, N);
    walk.left = !rows || !along ? 0 : tiling.row_step ? rows * N : along;
    walk.stride = tiling.row_step * N + tiling.column_step;
  }
};

// `count` elements of each.
template <class T>
__device__ __noinline__ void store_alternating(typename T::Bits* to, Pair<T> apart, int count,
                                               bool ragged) {
  __builtin_assume(__isGlobal(to));
  const Pair<T> adjacent = unzip<true>(apart);
  Vector<T>::store(to, adjacent.first, 2 * count, ragged);
  Vector<T>::store(to + T::lanes, adjacent.second, 2 * count - T::lanes, ragged);
}

// Branching on the options would take a fifth of a 16-bit loop's instructions, so a plain call has
// a copy of the loop to itself, and so has one per channel. Other kernels would gain too little.
template <class Functor, class T, Operands Which, class Body>
FA_INLINE void for_each_step_of(const Plan& plan, const Walk& walk, Body body) {
  if constexpr (sizeof(typename T::Bits) == 2 && Functor::fixed_loops) {
    constexpr uint32_t kPlain = Which == kForward ? kValue : kDx | kDtable;
    const Options plain = plan.options.among(kPlain);
    if (!plan.has(~kPlain)) return for_each_step<T, Which, kPadWithZero>(plan, plain, walk, body);
    if (Functor::max_width && !plan.has(~(kPlain | kTransposed))) {
      return for_each_step<T, Which, kPadWithZero>(plan, {plain.bits | kTransposed}, walk, body);
    }
  }
  for_each_step<T, Which, kPadWithZero>(plan, plan.options, walk, body);
}

template <class Functor, class T, bool Backward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<Functor, Backward>)
    elementwise(const __grid_constant__ Plan plan) {
  using Share = Place<T::lanes, (Functor::max_width > 0)>;
  using V = typename Vector<T>::V;
  using DxSums = ColumnSums<V, kDxSum>;
  using DupSums = ColumnSums<V, kDupSum>;

  const Share start(plan);
  Evaluator<Functor, T> evaluator(plan, start.channel);

  if constexpr (Backward) {
    TableSums<Functor, V, Functor::fixed_loops> sums(plan);
    DxSums::clear(plan), DupSums::clear(plan);
    for_each_step_of<Functor, T, kBackward>(plan, start.walk, [&](const Step<T>& step) {
      evaluator.backward(
          step, step.x.unpack(), sums, needs_value(step),
          [&](const V& dx) {
            if (step.has(kDx)) evaluator.store(plan.dx, step, dx);
            if (step.has(kPairs)) step.set_aside[kDxAside] = Vector<T>::pack(dx);
            DxSums::add(plan, step, dx);
          },
          [&](const V& dup) {
            if (step.has(kPairs)) {
              store_alternating(static_cast<typename T::Bits*>(plan.dx) + step.index,
                                Pair<T>{step.set_aside[kDxAside], Vector<T>::pack(dup)}, step.count,
                                step.has(kRagged));
            }
            DupSums::add(plan, step, dup);
          });
    });
    const Share place(plan);  // Working it out again leaves its registers to the loop.
    DxSums::write(plan, place.chunk, place.walk.column, place.columns);
    DupSums::write(plan, place.chunk, place.walk.column, place.columns);
    if (sums.wanted()) {
      const uint32_t chunk = plan.per_channel ? place.chunk : blockIdx.x;
      auto* const table = chunk_of<typename T::Scalar>(plan.sums[kTableSum], chunk);
      sums.write(plan, table + place.channel * plan.width, place.in_table);
    }
  } else {
    for_each_step_of<Functor, T, kForward>(
        plan, start.walk, [&](const Step<T>& step) { evaluator.forward(step, step.x.unpack()); });
  }
}

}  // namespace
}  // namespace fa::gpu
