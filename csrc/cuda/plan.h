// What the host hands to a kernel: the call, and how its elements are dealt to threads.
#pragma once
#include "call.h"

namespace fa::gpu {

// The most threads in a block. The number is always a power of two, and whole warps.
constexpr int kThreads = 256, kWarp = 32;
// The most additions that go into one float32 sum.
constexpr int kMaxRun = 256;

// A row is cut into segments, whose elements share their sums. A thread holds a vector of adjacent
// elements, its lanes, and never leaves its segment. A block is some segments wide. Its tile, in
// each of them, is some vectors wide and some rows high, and takes a few steps along or down.
struct Tiling {
  int64_t segments, segment_length;
  int segment_bits, vector_bits;  // the base-2 logarithms of a block's segments and vectors
  uint32_t segment_blocks, column_chunks;
  int column_span, row_span;  // what a block covers in all its steps
  int column_step, row_step;  // one of them is 0
  int64_t x_step, up_step, grad_step, output_step, output_stride;
  bool lanes_down;  // a thread's lanes are one column of adjacent rows instead
};

// A result that blocks add up in chunks. Chunk 0 goes to `total` and the others to `partials`.
struct Sum {
  void *total, *partials;
  int64_t size, chunks;
};
enum SumOf : int { kTableSum, kDxSum, kDupSum, kSumCount };

template <class Scalar>
struct Numbers {
  Scalar constants[kMaxConstants], keep_scale;
};

struct Plan : Call {
  union {
    Numbers<float> in_float32;
    Numbers<double> in_float64;
  };
  Tiling tiling;
  Sum sums[kSumCount];
};

enum class Skeleton { kElementwise, kRows, kMaxout };

struct Kernel {
  void (*function)(Plan);  // null if nothing fits the call
  void (*prepare)(Plan&);  // fills in its Numbers
  Skeleton skeleton;
  int lanes;
  bool per_lane;  // each lane has parameters of its own
};

// One source file each, so that they compile side by side.
Kernel float16_kernel(const Call& call);
Kernel bfloat16_kernel(const Call& call);
Kernel float32_kernel(const Call& call);
Kernel float64_kernel(const Call& call);

}  // namespace fa::gpu
