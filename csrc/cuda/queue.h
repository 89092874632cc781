// A thread's loop over its vectors. Several are on their way into shared memory while it computes
// one, so that a few blocks keep device memory busy, however many registers a functor takes.
#pragma once
#include "cuda/vectors.h"

namespace fa::gpu {
namespace {

// Where a thread starts, and how far it goes. Each step takes `stride` from `left`, and its vector
// holds the lesser of `left` and `lanes` elements.
struct Walk {
  int64_t row, column;
  int left, stride, lanes;
};

// What waits in shared memory while the functor has the registers.
enum Aside : int { kUpAside, kGradAside, kDxAside };

// The operands of one step, and the options that its loop is compiled for. `index` is that of its
// first element in the results, and `count` is as Vector takes it.
template <class T>
struct Step : Options {
  Vector<T> x, up, grad;
  Cells<Vector<T>> set_aside;  // in a gate's backward pass, by Aside
  int64_t index;
  int count;
};

enum Operands { kOnlyX, kForward, kBackward };

// Calls `body` with each Step. A warp keeps together, so a step may have no elements.
template <class T, Operands Which, Padding Pad, class Body>
FA_INLINE void for_each_step(const Plan& plan, Options options, const Walk& walk, Body body) {
  using Raw = Vector<T>;
  constexpr int N = T::lanes, kDepth = kQueueBytes / sizeof(Raw) / (Which == kBackward ? 2 : 1);
  const Tiling& tiling = plan.tiling;
  const bool gated = Which != kOnlyX && options.has(kGate);
  // Then `x` and `up` are two adjacent vectors, which hold both.
  const bool alternates = options.has(kAlternates);
  Cells<Raw> queue(plan.shared.warp_bytes, 0);
  make_opaque(queue.first);
  const Cells<Raw> up_queue = queue.moved(plan.shared.up_queue);

  const auto start_of = [&](const void* operand, int64_t stride, int64_t column) {
    return static_cast<const char*>(operand) +
           (walk.row * stride + column) * sizeof(typename T::Bits);
  };
  const char* x = start_of(plan.x, plan.x_stride, walk.column << alternates);
  const char* up = gated ? start_of(plan.up, plan.up_stride, walk.column) : nullptr;
  if (alternates) up = x + sizeof(Raw);
  const char* grad =
      Which == kBackward ? start_of(plan.grad, plan.grad_stride, walk.column) : nullptr;
  int unloaded = walk.left;
  const auto start_loads = [&](uint32_t slot) {
    if (options.has(kRagged)) {
      const int count = min(unloaded, walk.lanes), of_x = alternates ? 2 * count : count;
      Raw::start_ragged_load(queue.address(slot), x, of_x, Pad);
      if (Which == kBackward) {
        Raw::start_ragged_load(queue.address(kDepth + slot), grad, count, kPadWithZero);
      }
      if (gated) {
        Raw::start_ragged_load(up_queue.address(slot), up, of_x - alternates * N, kPadWithZero);
      }
    } else {
      start_copy(&queue[slot], x, unloaded > 0);
      if (Which == kBackward) start_copy(&queue[kDepth + slot], grad, unloaded > 0);
      if (gated) start_copy(&up_queue[slot], up, unloaded > 0);
    }
    end_copy_group();
    x += tiling.x_step, make_opaque(x);
    if (Which == kBackward) grad += tiling.grad_step, make_opaque(grad);
    if (gated) up += tiling.up_step, make_opaque(up);
    unloaded -= walk.stride;
  };
#pragma unroll 1
  for (int slot = 0; slot < kDepth; ++slot) start_loads(slot);

  int64_t index =
      walk.row * tiling.output_stride + (walk.column << (Which == kBackward && alternates));
  uint32_t slot = 0;
#pragma unroll 1
  for (int left = walk.left;; left -= walk.stride) {
    wait_for_copies<kDepth - 1>();
    const int count = options.has(kRagged) ? min(left, walk.lanes) : left;
    Step<T> step = {options, queue[slot], {}, {}, queue.moved(plan.shared.set_aside), index, count};
    if constexpr (Which == kBackward) step.grad = queue[kDepth + slot];
    if (gated) step.up = up_queue[slot];
    start_loads(slot);
    slot = (slot + 1) % kDepth;
    // With the branch here, ptxas cannot put off those loads until after the body.
    if (!__any_sync(~0u, left > 0)) break;
    if (alternates) {
      const Pair<T> apart = unzip<false, T>({step.x, step.up});
      step.x = apart.first, step.up = apart.second;
    }

    body(step);
    index += tiling.output_step, make_opaque(index);
  }
  wait_for_copies<0>();  // Zeros are still on their way.
}

}  // namespace
}  // namespace fa::gpu
