// The skeleton of calls with row statistics. A team of threads takes a row and goes over it twice,
// or three times in backward. Only the first pass reads it from device memory, if it fits the
// cache. A long row is cut into parts, a block to each, and each pass is then a launch.
#pragma once
#include "cuda/evaluate.h"
#include "cuda/statistics.h"
#include "cuda/sums.h"

namespace fa::gpu {
namespace {

// Gives each member of a team their joint tally. Every thread of the block calls this.
template <class Tally>
__device__ __noinline__ Tally across_team(Tally tally, int team) {
  struct Words {
    uint32_t each[sizeof(Tally) / 4];
  };
#pragma unroll 1
  for (int other = 1; other < team && other < kWarp; other *= 2) {
    Words words = __builtin_bit_cast(Words, tally);
#pragma unroll
    for (uint32_t& word : words.each) word = __shfl_xor_sync(~0u, word, other);
    tally.join(__builtin_bit_cast(Tally, words));
  }
  if (team <= kWarp) return tally;
  __shared__ Tally of_warps[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = tally;
  __syncthreads();
  const int first = (threadIdx.x & -team) / kWarp;
  tally = of_warps[first];
#pragma unroll 1
  for (int warp = 1; warp < team / kWarp; ++warp) tally.join(of_warps[first + warp]);
  __syncthreads();
  return tally;
}

// The row's tally of `pass`, from each thread's. With a row in parts, the launch of that pass
// leaves each block's in the workspace, and later launches join those.
template <class Tally>
FA_INLINE Tally across_row(const Plan& plan, Pass pass, Tally tally) {
  static_assert(sizeof(Tally) <= kTallyBytes);
  const auto of_block = [&](uint32_t block) -> Tally& {
    return *reinterpret_cast<Tally*>(plan.tallies + (2 * size_t(block) + pass) * kTallyBytes);
  };
  if (plan.pass != kEveryPass && plan.pass != pass) {
    const uint32_t parts = plan.tiling.column_chunks.value;
    const uint32_t first = blockIdx.x / plan.tiling.column_chunks * parts;
#pragma unroll 1
    for (uint32_t part = threadIdx.x; part < parts; part += blockDim.x) {
      tally.join(of_block(first + part));
    }
  }
  tally = across_team(tally, 1 << plan.tiling.vector_bits);
  if (plan.pass == pass && threadIdx.x == 0) of_block(blockIdx.x) = tally;
  return tally;
}

template <class Functor, class T, bool Backward>
__global__ void __launch_bounds__(kThreads,
                                  kLeastBlocks<Functor, Backward || Functor::rows == kRowsScaled>)
    rows(const __grid_constant__ Plan plan) {
  constexpr int N = T::lanes;
  using V = typename Vector<T>::V;
  using Row = Statistics<V, Functor::rows>;
  const Tiling& tiling = plan.tiling;
  const Options options = plan.options.among(kGate | kDropout | kValue | kDup | kRagged);
  const auto runs = [&](Pass pass) { return plan.pass == kEveryPass || plan.pass == pass; };
  const int in_part = (threadIdx.x & ((1 << tiling.vector_bits) - 1)) * N;
  const int64_t column = int64_t(blockIdx.x % tiling.column_chunks) * tiling.column_span + in_part;
  const int length = up_to(tiling.column_span - in_part, plan.inner - column);
  const int64_t first_row = int64_t(blockIdx.x / tiling.column_chunks) * tiling.row_span +
                            (threadIdx.x >> tiling.vector_bits);

  Evaluator<Functor, T> evaluator(plan, 0);
  TableSums<Functor, V, false> sums(plan);

#pragma unroll 1
  for (int below = 0; below < tiling.row_span; below += tiling.row_step) {
    // A team past the last row has no elements, but stays for the barriers.
    const int64_t row = first_row + below;
    const Walk walk = {row, column, row < plan.outer ? length : 0, tiling.column_step, N};

    auto extent = Row::Extent::none();
    if (runs(kMeasurePass)) {
      for_each_step<T, kOnlyX, kPadWithFirst>(plan, options, walk, [&](const Step<T>& step) {
        if (step.count > 0) extent.join(Row::measure(step.x.unpack(), step.count));
      });
    }
    Row statistics(plan, across_row(plan, kMeasurePass, extent));
    if (plan.pass == kMeasurePass) return;

    if constexpr (Backward) {
      // dx needs sums over its whole row, so it takes a second pass through the functor.
      auto moments = Row::Moments::none();
#pragma unroll 1
      for (Pass pass = kFunctorPass; pass <= (plan.dx ? kDxPass : kFunctorPass);
           pass = Pass(pass + 1)) {
        sums.enabled = Functor::max_width && plan.dtable && pass == kFunctorPass;
        if (runs(pass)) {
          for_each_step<T, kBackward, kPadWithFirst>(plan, options, walk, [&](const Step<T>& step) {
            if (step.count <= 0) return;
            const V x = step.x.unpack();
            evaluator.backward(
                step, statistics.map(x), sums, needs_value(step) && pass == kFunctorPass,
                [&](const V& du) {
                  if (pass == kDxPass) {
                    evaluator.store(plan.dx, step, statistics.dx(x, du));
                  } else {
                    moments.join(statistics.moments(x, du, step.count));
                  }
                },
                [](const V&) {});
          });
        }
        if (plan.dx && pass == kFunctorPass) statistics.settle(across_row(plan, pass, moments));
      }
    } else {
      for_each_step<T, kForward, kPadWithFirst>(plan, options, walk, [&](const Step<T>& step) {
        if (step.count > 0) evaluator.forward(step, statistics.map(step.x.unpack()));
      });
    }
  }

  if (Backward && Functor::max_width && plan.dtable && runs(kFunctorPass)) {
    sums.write(plan, chunk_of<typename T::Scalar>(plan.sums[kTableSum], blockIdx.x), true);
  }
}

}  // namespace
}  // namespace fa::gpu
