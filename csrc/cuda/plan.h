// What the host hands to a kernel: the call, and how its elements are dealt to threads.
#pragma once
#include "call.h"

namespace fa::gpu {

// The most threads in a block. The number is always a power of two, and whole warps.
constexpr int kThreads = 256, kWarp = 32;
// The most additions that go into one float32 sum.
constexpr int kMaxRun = 256;
// The bytes of x and grad together that each thread has on their way from device memory.
constexpr int kQueueBytes = 64;
// For a transposition, a warp lays out each four lanes as a plane. This many floats apart, two
// planes fall into different banks.
constexpr int kPlaneFloats = 4 * kWarp + 16;

// Dividing by a number that only the host knows would take a kernel twenty instructions.
struct Divisor {
  uint32_t value, factor, shift;

  static Divisor of(int64_t value) {
    uint32_t shift = 0;
    while ((int64_t(1) << shift) < value) ++shift;
    const uint64_t excess = (uint64_t(1) << shift) - value;
    return {uint32_t(value), uint32_t((excess << 32) / value + 1), shift};
  }

  // For n under 2^31, as a block's index is.
  __device__ friend uint32_t operator/(uint32_t n, const Divisor& by) {
    return (__umulhi(n, by.factor) + n) >> by.shift;
  }
  __device__ friend uint32_t operator%(uint32_t n, const Divisor& by) {
    return n - n / by * by.value;
  }
};

// A row is cut into segments, whose elements share their sums. A thread holds a vector of adjacent
// elements, its lanes, and never leaves its segment. A block is some segments wide. Its tile, in
// each of them, is some vectors wide and some rows high, and takes a few steps along or down.
struct Tiling {
  int64_t segments, segment_length;
  int segment_bits, vector_bits;  // the base-2 logarithms of a block's segments and vectors
  Divisor segment_blocks, column_chunks;
  int column_span, row_span;           // what a block covers in all its steps
  int column_step, row_step;           // one of them is 0
  int64_t x_step, up_step, grad_step;  // in bytes
  int64_t output_step, output_stride;
  // The bits of a thread's index that differ among those with the same columns, or the same row of
  // the table.
  int same_columns, same_parameters;
};

// Each warp has a part of the block's shared memory. It starts with the queue of x and grad. The
// others are at these offsets, and take no room when the call does not need them.
struct SharedMemory {
  int up_queue, transposition, set_aside, column_sums[2], table_sums, warp_bytes;
};

// The row skeleton's passes over a row. A row that several blocks share takes a launch for each.
enum Pass : int { kMeasurePass, kFunctorPass, kDxPass, kEveryPass };
// The room for what a block has found out about its part of such a row, in one pass.
constexpr int kTallyBytes = 32;

// A result that blocks add up in chunks. Chunk 0 goes to `total` and the others to `partials`.
struct Sum {
  void *total, *partials;
  int64_t size, chunks;
};
enum SumOf : int { kTableSum, kDxSum, kDupSum, kSumCount };

// Here and in Numbers an absent limit is NaN, which nothing reaches.
template <class Scalar>
struct UpLimits {
  Scalar limit, softcap, inverse_softcap, offset;
};

template <class Scalar>
struct Numbers {
  Scalar constants[kMaxConstants], keep_scale, gate_max, activation_max;
  UpLimits<Scalar> up;
};

// What a loop branches on. A bit is quicker to test than an address.
enum Option : uint32_t {
  kGate = 1 << 0,
  kDropout = 1 << 1,
  kValue = 1 << 2,
  kDx = 1 << 3,
  kDtable = 1 << 4,
  kDup = 1 << 5,
  kDxSums = 1 << 6,
  kDupSums = 1 << 7,
  // The functor sees each warp's lanes transposed, so that a thread's are rows of one channel.
  kTransposed = 1 << 8,
  kClamps = 1 << 9,
  kLimitsActivation = 1 << 10,
  // x and up alternate, and so do dx and dup, which kPairs then stands for.
  kAlternates = 1 << 11,
  kPairs = 1 << 12,
  // Some vector may be misaligned or partly there. In any other call each is whole or absent.
  kRagged = 1 << 13,
};

struct Options {
  uint32_t bits;

  __host__ __device__ bool has(uint32_t any) const { return bits & any; }
  // Code that gets the result is compiled with no branch on any other option.
  __host__ __device__ Options among(uint32_t possible) const { return {bits & possible}; }
};

struct Plan : Call {
  Options options;
  union {
    Numbers<float> in_float32;
    Numbers<double> in_float64;
  };
  Tiling tiling;
  SharedMemory shared;
  Sum sums[kSumCount];
  Pass pass;
  char* tallies;

  __host__ __device__ bool has(uint32_t any) const { return options.has(any); }
};

enum class Skeleton { kElementwise, kRows, kMaxout };

struct Kernel {
  void (*function)(Plan);  // null if nothing fits the call
  void (*prepare)(Plan&);  // fills in its Numbers; null if no functor has that name and sizes
  Skeleton skeleton;
  int lanes;
  bool sums_in_registers;  // those of the table
};

// One source file each, so that they compile side by side.
Kernel float16_kernel(const Call& call);
Kernel bfloat16_kernel(const Call& call);
Kernel float32_kernel(const Call& call);
Kernel float64_kernel(const Call& call);

}  // namespace fa::gpu
