// The largest of each output's pieces. A thread takes one vector of the output.
#pragma once
#include "cuda/plan.h"
#include "cuda/vectors.h"

namespace fa::gpu {
namespace {

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) maxout(const __grid_constant__ Plan plan) {
  using Bits = typename T::Bits;
  using Raw = Vector<T>;
  using V = typename Raw::V;
  const int64_t pieces = plan.channels, dim = plan.inner, vectors = plan.tiling.segments;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t row = thread / vectors, column = thread % vectors * T::lanes;
  if (row >= plan.outer) return;
  const int count = up_to(T::lanes, dim - column);
  const int64_t input = row * pieces * dim + column, output = row * dim + column;
  const auto load = [&](const void* from, int64_t index) {
    return Raw::load(static_cast<const Bits*>(from) + index, count, kPadWithZero);
  };
  const auto store = [&](void* to, int64_t index, const V& values) {
    Raw::store(static_cast<Bits*>(to) + index, Raw::pack(values), count, plan.has(kRagged));
  };

  Raw grad = {};
  if (Backward) grad = load(plan.grad, output);  // It is under way beside the first piece.
  V best = -INFINITY, ties = 0;
#pragma unroll 1
  for (int64_t piece = 0; piece < pieces; ++piece) {
    const V x = load(plan.x, input + piece * dim).unpack();
    ties = where<V>(x > best, 1, where<V>(x == best, ties + 1, ties));
    best = where<V>(x <= best, best, where<V>(best == best, x, best));
  }
  if (plan.value) store(plan.value, output, best);

  if (Backward && plan.dx) {
    const V share = where<V>(best == best, grad.unpack() / ties, best);
#pragma unroll 1
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const V won = where<V>(load(plan.x, input + piece * dim).unpack() == best, 1, 0);
      store(plan.dx, input + piece * dim, share * won);
    }
  }
}

}  // namespace
}  // namespace fa::gpu
