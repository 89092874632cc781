// One call of a kernel, as docs/kernels.md describes it. Shared by the bindings, CPU and CUDA.
#pragma once
#include <stdint.h>

namespace fa {

enum DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };
enum Rows : int { kRowsUnchanged, kRowsCentered, kRowsScaled };
enum Packed : int { kNotPacked, kGateFirst, kGateLast, kInterleaved };
enum Stream : uint32_t { kDropoutStream, kNoiseStream };

constexpr int kMaxConstants = 8;
constexpr double kScaledBound = 3.0;
// A row that spans less counts as constant. This is the root of the least normal float32.
constexpr double kMinRowSpan = 0x1p-63;

// A functor's integer settings, such as the harmonics or the degrees. Unused ones are 0.
struct Sizes {
  int first, second, third;
};

// The limits of a clamped gate. One that is absent is infinite.
struct Clamp {
  double gate_max, activation_max, up_limit, up_softcap, up_offset;
};

struct Call {
  const char* functor;
  Sizes sizes;
  double constants[kMaxConstants];
  Rows rows;
  double centering;
  bool dropout;
  uint32_t drop_threshold;  // an element is kept when its 16 bits are at least this
  double keep_scale;
  int64_t first;  // the index from which random bits are drawn, a multiple of 8
  Packed packed;  // dx and dup lie side by side, or alternate, as x and up do
  bool clamped;
  Clamp clamp;

  DType dtype;
  int64_t outer, channels, inner;
  int64_t x_stride, up_stride, grad_stride;
  int width;  // of the table; 0 without one
  bool per_channel;

  // Null when absent. `grad` is there in the backward pass only.
  const void *x, *table, *up, *grad;
  const int64_t* seed;
  // Null when not wanted. The forward pass writes only `value`.
  void *value, *dx, *dtable, *dup, *dx_sums, *dup_sums;
};

}  // namespace fa
