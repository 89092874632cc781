// Sums over a block's threads, always in the same order.
#pragma once
#include "cuda/shared.h"

namespace fa::gpu {
namespace {

// Adds up the first `count` Cells at `offset`, over the threads whose indices differ only in the
// bits of `among`. The first of those writes `kept` totals. Every thread of the block calls this.
template <class Scalar, class Result>
__device__ __noinline__ void write_totals(int warp_bytes, int offset, int count, int among,
                                          Result* to, int kept) {
  const Cells<Scalar> own(warp_bytes, offset);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    Scalar sum = own[i];
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      const Scalar other = __shfl_xor_sync(~0u, sum, bit);
      if (among & bit) sum += other;
    }
    own[i] = sum;
  }
  __syncthreads();
  if (threadIdx.x & among) return;
  const int warps = among & -kWarp;
#pragma unroll 1
  for (int i = 0; i < kept; ++i) {
    Scalar sum = own[i];
#pragma unroll 1
    for (int other = warps; other; other = (other - 1) & warps) {
      sum += Cells<Scalar>(warp_bytes, offset, threadIdx.x + other)[i];
    }
    to[i] = Result(sum);
  }
}

template <class Scalar>
FA_INLINE Scalar* chunk_of(const Sum& sum, uint32_t chunk) {
  return chunk ? static_cast<Scalar*>(sum.partials) + (chunk - 1) * sum.size
               : static_cast<Scalar*>(sum.total);
}

// A functor's `sums`: one thread's gradient of each column of the table. They can be InRegisters
// when the functor has fixed loops, and are otherwise in shared memory.
template <class Functor, class V, bool InRegisters>
class TableSums {
 public:
  using Scalar = typename V::Scalar;

  bool enabled;

  FA_INLINE explicit TableSums(const Plan& plan)
      : enabled(Functor::max_width && plan.has(kDtable)),
        cells_(plan.shared.warp_bytes, plan.shared.table_sums) {
    if (!InRegisters && enabled) {
#pragma unroll 1
      for (int j = 0; j < plan.width; ++j) cells_[j] = 0;
    }
  }

  FA_INLINE bool wanted() const { return enabled; }

  FA_INLINE void add(int j, const V& a, const V& b) {
    if constexpr (InRegisters) {
      held_[j] = a.dot(b, held_[j]);
    } else {
      cells_[j] += a.dot(b, -0.0);
    }
  }

  // Adds them up over the threads with the same parameters, into `row` if that exists.
  FA_INLINE void write(const Plan& plan, Scalar* row, bool exists) const {
#pragma unroll
    for (int j = 0; j != kHeld; ++j) cells_[j] = held_[j];
    write_totals<Scalar>(plan.shared.warp_bytes, plan.shared.table_sums, plan.width,
                         plan.tiling.same_parameters, row, exists ? plan.width : 0);
  }

 private:
  static constexpr int kHeld = InRegisters ? Functor::max_width : 0;

  const Cells<Scalar> cells_;
  Scalar held_[kHeld ? kHeld : 1] = {};
};

// One thread's sums of dx or dup for each lane. Shared memory holds them, which leaves the
// registers to calls that do not want them.
template <class V, SumOf Which>
struct ColumnSums {
  using Scalar = typename V::Scalar;

  FA_INLINE static void clear(const Plan& plan) {
    if (!plan.has(kOption)) return;
#pragma unroll
    for (int i = 0; i < V::size; ++i) cells(plan)[i] = 0;
  }

  FA_INLINE static void add(const Plan& plan, Options options, const V& values) {
    if (!options.has(kOption)) return;
#pragma unroll
    for (int i = 0; i < V::size; ++i) cells(plan)[i] += values.lanes[i];
  }

  FA_INLINE static void write(const Plan& plan, uint32_t chunk, int64_t column, int columns) {
    if (!plan.has(kOption)) return;
    write_totals<Scalar>(plan.shared.warp_bytes, offset(plan), V::size, plan.tiling.same_columns,
                         chunk_of<Scalar>(plan.sums[Which], chunk) + column, columns);
  }

 private:
  static constexpr Option kOption = Which == kDxSum ? kDxSums : kDupSums;

  FA_INLINE static int offset(const Plan& plan) { return plan.shared.column_sums[Which - kDxSum]; }
  FA_INLINE static Cells<Scalar> cells(const Plan& plan) {
    return {plan.shared.warp_bytes, offset(plan)};
  }
};

}  // namespace
}  // namespace fa::gpu
