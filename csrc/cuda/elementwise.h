// The skeleton of every call without row statistics. plan.h describes its tiling.
#pragma once
#include <string_view>

#include "cuda/evaluate.h"
#include "cuda/sums.h"
#include "functors/rational.h"

namespace fa::gpu {
namespace {

// Where one thread starts, and how far it goes.
template <int N, bool MayGoDown>
struct Walk {
  uint32_t chunk;
  int64_t segment, row, column;
  int rows_left, columns_left;
  bool lanes_down;

  FA_INLINE explicit Walk(const Plan& plan) : lanes_down(MayGoDown && plan.tiling.lanes_down) {
    const Tiling& tiling = plan.tiling;
    chunk = blockIdx.x / tiling.segment_blocks;
    segment = (int64_t(blockIdx.x % tiling.segment_blocks) << tiling.segment_bits) +
              (threadIdx.x & ((1 << tiling.segment_bits) - 1));
    const int member = threadIdx.x >> tiling.segment_bits;
    const int tile_column = (member & ((1 << tiling.vector_bits) - 1)) * N;
    const int tile_row = (member >> tiling.vector_bits) * (lanes_down ? N : 1);
    const int64_t in_segment =
        int64_t(chunk % tiling.column_chunks) * tiling.column_span + tile_column;
    column = segment * tiling.segment_length + in_segment;
    row = int64_t(chunk / tiling.column_chunks) * tiling.row_span + tile_row;
    rows_left = up_to(tiling.row_span - tile_row, plan.outer - row);
    columns_left = up_to(tiling.column_span - tile_column, tiling.segment_length - in_segment);
    columns_left = up_to(columns_left, plan.channels * plan.inner - column);
  }

  // The lanes that exist, or more if all do. It is 0 or less at the end.
  FA_INLINE int count() const {
    return lanes_down ? (columns_left > 0 ? rows_left : 0) : (rows_left > 0 ? columns_left : 0);
  }
  FA_INLINE void advance(const Tiling& tiling) {
    rows_left -= tiling.row_step, columns_left -= tiling.column_step;
  }
  FA_INLINE int64_t offset(int64_t stride) const { return row * stride + column; }
  FA_INLINE int64_t gap(int64_t stride) const { return lanes_down ? stride : 1; }
};

// One thread's sums of dx and dup for each lane. Shared memory holds them, which leaves the
// registers to calls that do not want them.
template <class V>
struct ColumnSums {
  using Scalar = typename V::Scalar;
  static constexpr int N = V::size;

  FA_INLINE static void clear() {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) slot<Scalar>(i) = 0;
  }

  FA_INLINE static void add(SumOf which, const V& values, bool lanes_down) {
    const int first = (which - kDxSum) * N;
#pragma unroll
    for (int i = 0; i < N; ++i) slot<Scalar>(first + (lanes_down ? 0 : i)) += values.lanes[i];
  }

  FA_INLINE static void write(const Plan& plan, uint32_t chunk, int64_t channel, int channels) {
#pragma unroll 1
    for (int which = kDxSum; which <= kDupSum; ++which) {
      if (!plan.sums[which].total) continue;
      write_totals<Scalar>((which - kDxSum) * N, N, 1 << plan.tiling.segment_bits,
                           chunk_of<Scalar>(plan.sums[which], chunk) + channel, 1, channels);
    }
  }
};

// The blocks that must fit a multiprocessor, or 0 to leave that to the compiler. It would spill
// these few backward kernels to make room for a fourth. bench/machine_code.py finds them.
template <class Functor, class T, bool PerLane, bool Backward>
constexpr int kLeastBlocks = [] {
  const std::string_view name = Functor::name;
  // Its rarely used float64 path would otherwise take the registers of a second block.
  if (std::is_same_v<Functor, Rational<5, 4, false, true>>) return Backward ? 2 : 0;
  const bool shared = name == "eelu" || name == "elish" || name == "mpelu" || name == "pdelu" ||
                      name == "pelu" || name == "ptanh" || name == "tanh";
  const bool in_float32 = PerLane ? name == "prelu" : shared;
  const bool in_16_bits = name == "brelu" || name == "identity";
  return Backward && (T::lanes == 4 ? in_float32 : T::lanes == 8 && in_16_bits) ? 3 : 0;
}();

// Per-channel parameters on the last axis need PerLane. A functor with too many for that turns its
// lanes down the rows instead, where they share a channel.
template <class Functor, class T, bool PerLane, bool Backward>
__global__ void __launch_bounds__(kThreads, (kLeastBlocks<Functor, T, PerLane, Backward>))
    elementwise(const __grid_constant__ Plan plan) {
  constexpr int N = T::lanes;
  using Step = Evaluator<Functor, T, N, PerLane>;
  using Scalar = typename T::Scalar;
  using Bits = typename T::Bits;
  using Raw = typename Step::Raw;
  using V = typename Step::V;
  const Tiling& tiling = plan.tiling;

  Walk<N, (Functor::channelwise && !Functor::fixed_loops && N > 1)> walk(plan);
  const bool per_channel = Functor::channelwise && plan.per_channel;
  const int columns = up_to(N, walk.columns_left);
  const bool in_table = walk.segment < tiling.segments;
  const int64_t channel = !per_channel || !in_table ? 0 : walk.segment * (PerLane ? N : 1);
  Step step(plan, channel, columns);
  TableSums<Functor, V, PerLane> sums(plan);
  const bool column_sums = Backward && (plan.dx_sums || plan.dup_sums);
  if (column_sums) ColumnSums<V>::clear();

  const Bits* x_at = static_cast<const Bits*>(plan.x) + walk.offset(plan.x_stride);
  const Bits* up_at = static_cast<const Bits*>(plan.up) + walk.offset(plan.up_stride);
  const Bits* grad_at = static_cast<const Bits*>(plan.grad) + walk.offset(plan.grad_stride);
  Lanes lanes = {walk.offset(tiling.output_stride) - tiling.output_step,
                 walk.gap(tiling.output_stride), 0};

  // Each turn starts the next vector's loads and then computes the last one's, so memory is never
  // idle. The first turn only loads, and the last only computes.
  Raw next_x = {}, next_up = {}, next_grad = {};
#pragma unroll 1
  do {
    make_opaque(x_at), make_opaque(up_at), make_opaque(grad_at), make_opaque(lanes.index);
    const V x = next_x.unpack();
    const Raw up = next_up, grad = next_grad;
    const int count = walk.count();
    if (count > 0) {
      next_x = Raw::template load<kPadWithFirst>(x_at, count, walk.gap(plan.x_stride));
      if constexpr (Backward) {
        next_grad = Raw::template load<kPadWithZero>(grad_at, count, walk.gap(plan.grad_stride));
      }
      if (plan.up)
        next_up = Raw::template load<kPadWithZero>(up_at, count, walk.gap(plan.up_stride));
    }
    if (lanes.count > 0) {
      if constexpr (Backward) {
        step.backward(
            lanes, x, up, grad, sums, needs_value(plan),
            [&](const V& dx) {
              if (plan.dx) step.store(plan.dx, lanes, dx);
              if (plan.dx_sums) ColumnSums<V>::add(kDxSum, dx, walk.lanes_down);
            },
            [&](const V& dup) {
              if (plan.dup_sums) ColumnSums<V>::add(kDupSum, dup, walk.lanes_down);
            });
      } else {
        step.forward(lanes, x, up);
      }
    }
    walk.advance(tiling);
    x_at += tiling.x_step, up_at += tiling.up_step, grad_at += tiling.grad_step;
    lanes.index += tiling.output_step, lanes.count = count;
  } while (lanes.count > 0);

  if (column_sums) ColumnSums<V>::write(plan, walk.chunk, walk.column, columns);
  if (Backward && sums.wanted()) {
    Scalar* table = chunk_of<Scalar>(plan.sums[kTableSum], per_channel ? walk.chunk : blockIdx.x);
    sums.write(plan, per_channel ? 1 << tiling.segment_bits : 1, table + channel * plan.width,
               PerLane ? columns : in_table);
  }
}

}  // namespace
}  // namespace fa::gpu
