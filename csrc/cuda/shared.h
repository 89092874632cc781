// A block's shared memory, which the host divides up for each call (SharedMemory in plan.h).
#pragma once
#include "cuda/intrinsics.h"
#include "cuda/plan.h"
#include "math/pack.h"

namespace fa::gpu {
namespace {

// The address of what lies at `offset` in the part of `thread`'s warp.
FA_INLINE uint32_t shared_address(int warp_bytes, int offset, uint32_t thread = threadIdx.x) {
  return thread / kWarp * warp_bytes + offset;
}

template <class Item>
FA_INLINE Item* shared_at(uint32_t address) {
  extern __shared__ __align__(16) char shared_memory[];
  return reinterpret_cast<Item*>(shared_memory + address);
}

// An array that belongs to one thread. Those of a warp are interleaved, which spreads the banks.
template <class Item>
struct Cells {
  uint32_t first;

  FA_INLINE Cells(int warp_bytes, int offset, uint32_t thread = threadIdx.x)
      : first(shared_address(warp_bytes, offset, thread) + thread % kWarp * sizeof(Item)) {}
  FA_INLINE Cells moved(int bytes) const {
    Cells other = *this;
    other.first += bytes;
    return other;
  }
  FA_INLINE uint32_t address(uint32_t i) const {
    return first + i * kWarp * uint32_t(sizeof(Item));
  }
  FA_INLINE Item& operator[](int i) const { return shared_at<Item>(first)[i * kWarp]; }
};

// A warp is N ranks of threads. Lane i of a thread in rank r changes places with lane r of the same
// thread in rank i. Every thread of the warp takes part.
template <int N>
class Transposition {
 public:
  FA_INLINE explicit Transposition(const SharedMemory& shared) {
    const uint32_t planes = shared_address(shared.warp_bytes, shared.transposition);
    const uint32_t thread = threadIdx.x % kWarp, rank = thread / kRank;
    row_ = planes + thread * sizeof(float4);
    column_ = planes + (rank / 4 * kPlaneFloats + thread % kRank * 4 + rank % 4) * sizeof(float);
    make_opaque(row_), make_opaque(column_);
  }

  FA_INLINE void operator()(float (&lanes)[N]) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      shared_at<float4>(row_)[i / 4 * kPlaneFloats / 4] = {lanes[i], lanes[i + 1], lanes[i + 2],
                                                           lanes[i + 3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < N; ++i) lanes[i] = shared_at<float>(column_)[i * kRank * 4];
  }

 private:
  static constexpr int kRank = kWarp / N;
  uint32_t row_, column_;
};

}  // namespace
}  // namespace fa::gpu
