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

// The operands of one step. `index` is that of its first element in the results.
template <class T>
struct Step {
  Vector<T> x, up, grad;
  Cells<Vector<T>> set_aside;  // in a gate's backward pass, by Aside
  int64_t index;
  int count;
};

enum Operands { kOnlyX, kForward, kBackward };

// Calls `body` with each Step. A warp keeps together, so a step may have no elements.
template <class T, Operands Which, Skeleton In, class Body>
FA_INLINE void for_each_step(const Plan& plan, const Walk& walk, Body body) {
  using Raw = Vector<T>;
  constexpr int N = T::lanes, kDepth = kQueueBytes / sizeof(Raw) / (Which == kBackward ? 2 : 1);
  constexpr Padding kPadding = In == Skeleton::kRows ? kPadWithFirst : kPadWithZero;
  const Tiling& tiling = plan.tiling;
  const bool gated = Which != kOnlyX && plan.has(kGate);
  // Then `x` and `up` are two adjacent vectors, which hold both.
  const bool alternates = In == Skeleton::kElementwise && plan.has(kAlternates);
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
  const auto start_loads = [&](uint32_t slot, bool in_main_loop) {
    const int count = min(unloaded, walk.lanes);
    if (in_main_loop && Raw::whole(uintptr_t(x) | uintptr_t(up) | uintptr_t(grad), count)) {
      start_copy(&queue[slot], x);
      if (Which == kBackward) start_copy(&queue[kDepth + slot], grad);
      if (gated) start_copy(&up_queue[slot], up);
    } else {
      Raw::start_load(queue.address(slot), x, alternates ? 2 * count : count, kPadding);
      if (Which == kBackward) {
        Raw::start_load(queue.address(kDepth + slot), grad, count, kPadWithZero);
      }
      if (gated) {
        Raw::start_load(up_queue.address(slot), up, alternates ? 2 * count - N : count,
                        kPadWithZero);
      }
    }
    end_copy_group();
    x += tiling.x_step, make_opaque(x);
    if (Which == kBackward) grad += tiling.grad_step, make_opaque(grad);
    if (Which != kOnlyX) up += tiling.up_step, make_opaque(up);
    unloaded -= walk.stride;
  };
#pragma unroll 1
  for (int slot = 0; slot < kDepth; ++slot) start_loads(slot, false);

  int64_t index =
      walk.row * tiling.output_stride + (walk.column << (Which == kBackward && alternates));
  uint32_t slot = 0;
#pragma unroll 1
  for (int left = walk.left; __any_sync(~0u, left > 0); left -= walk.stride) {
    wait_for_copies<kDepth - 1>();
    Step<T> step = {queue[slot],          {}, {}, queue.moved(plan.shared.set_aside), index,
                    min(left, walk.lanes)};
    if constexpr (Which == kBackward) step.grad = queue[kDepth + slot];
    if (gated) step.up = up_queue[slot];
    start_loads(slot, true);
    slot = (slot + 1) % kDepth;
    if (alternates) {
      const Pair<T> apart = unzip<false, T>({step.x, step.up});
      step.x = apart.first, step.up = apart.second;
    }

    body(step);
    index += tiling.output_step, make_opaque(index);
  }
}

}  // namespace
}  // namespace fa::gpu
