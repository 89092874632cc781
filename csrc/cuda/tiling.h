// Deals a call's elements to blocks and threads. It asks nothing of the device, so the order of
// each sum depends on the call alone.
#pragma once
#include <algorithm>
#include <cmath>

#include "cuda/plan.h"

namespace fa::gpu {
namespace {

// Threads take more than one step only once there are this many blocks: a few waves of a large GPU.
constexpr int64_t kEnoughBlocks = 1024;
// Enough to spread the cost of a thread's set-up and of a block's sums.
constexpr int64_t kUsualSteps = 16;
// So few steps in one chunk are quicker than a second launch to add up several.
constexpr int64_t kStepsOfALaunch = 4;
// A chunk reads this many times the bytes of its partial sums, unless its runs would get too long.
constexpr double kWorkspaceRatio = 12;
// With sums for each column, a block is 16 segments by 16 rows.
constexpr int kColumnSumBits = 4;

struct Grid {
  int64_t blocks, chunks;  // chunks: the blocks that share a segment
  int threads;
};

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The base-2 logarithm of the fewest threads that cover `count`, out of at most `threads`.
int bits_to_cover(int64_t count, int threads) {
  int bits = 0;
  while ((1 << bits) < std::min<int64_t>(count, threads)) ++bits;
  return bits;
}

int element_size(DType dtype) { return dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2; }
int scalar_size(DType dtype) { return dtype == kFloat64 ? 8 : 4; }

// The steps that keep the workspace small, if each step adds `elements` to a set of `sums` sums.
double workspace_steps(const Call& call, int sums, int64_t elements) {
  return kWorkspaceRatio * sums * scalar_size(call.dtype) / (elements * element_size(call.dtype));
}

// The widest tile that leaves few threads idle at the end of a row, and still fills the block.
int tile_width_bits(int64_t vectors, int64_t rows, int threads) {
  int bits = bits_to_cover(vectors, threads);
  const auto idle = [&] { return ceil_div(vectors, 1 << bits) * (1 << bits) - vectors; };
  while (bits > 3 && idle() * 8 > vectors && (threads >> (bits - 1)) <= rows) --bits;
  return bits;
}

Grid tile_elementwise(Plan& plan, const Kernel& kernel) {
  Tiling& tiling = plan.tiling;
  const int64_t row_size = plan.channels * plan.inner;
  const bool by_column = plan.inner == 1 && (plan.per_channel || plan.dx_sums || plan.dup_sums);
  tiling.lanes_down = by_column && plan.per_channel && !kernel.per_lane && kernel.lanes > 1;
  const int lanes_along = tiling.lanes_down ? 1 : kernel.lanes;
  const int lanes_down = kernel.lanes / lanes_along;

  tiling.segment_length = by_column ? lanes_along : plan.per_channel ? plan.inner : row_size;
  tiling.segments = ceil_div(row_size, tiling.segment_length);
  const int64_t vectors = ceil_div(tiling.segment_length, lanes_along);
  const int64_t rows = ceil_div(plan.outer, lanes_down);
  if (by_column) {
    const int beside_few_rows = kThreads >> bits_to_cover(rows, kThreads);
    tiling.segment_bits =
        bits_to_cover(tiling.segments, std::max(1 << kColumnSumBits, beside_few_rows));
  }
  const int members = kThreads >> tiling.segment_bits;
  tiling.vector_bits = tile_width_bits(vectors, rows, members);
  const int row_threads = 1 << (tiling.segment_bits + tiling.vector_bits);
  const int threads = std::max(kWarp, row_threads << bits_to_cover(rows, kThreads / row_threads));
  const int width = lanes_along << tiling.vector_bits, height = threads / row_threads * lanes_down;

  const int64_t segment_blocks = ceil_div(tiling.segments, 1 << tiling.segment_bits);
  const int64_t along = ceil_div(tiling.segment_length, width), down = ceil_div(plan.outer, height);
  int64_t steps =
      std::clamp<int64_t>(segment_blocks * along * down / kEnoughBlocks, 1, kUsualSteps);
  const int table_sums = plan.dtable ? plan.width : 0,
            column_sums = !!plan.dx_sums + !!plan.dup_sums;
  if (table_sums || column_sums) {
    const int64_t table_columns = plan.per_channel
                                      ? std::min<int64_t>(width, plan.inner)
                                      : std::min<int64_t>(width << tiling.segment_bits, row_size);
    const double workspace = workspace_steps(plan, table_sums, table_columns * height) +
                             workspace_steps(plan, column_sums, height);
    steps = std::max(steps, int64_t(std::ceil(workspace)));
    if (along * down <= kStepsOfALaunch) steps = std::max(steps, kStepsOfALaunch);
  }
  steps = std::min<int64_t>(steps, kMaxRun / kernel.lanes);

  const bool walks_down = down >= along;
  tiling.column_step = walks_down ? 0 : width;
  tiling.row_step = walks_down ? height : 0;
  tiling.column_span = walks_down ? width : width * int(steps);
  tiling.row_span = walks_down ? height * int(steps) : height;
  const auto step = [&](int64_t stride) { return tiling.row_step * stride + tiling.column_step; };
  tiling.x_step = step(plan.x_stride), tiling.up_step = step(plan.up_stride);
  tiling.output_stride = plan.packed ? plan.x_stride : row_size;
  tiling.grad_step = step(plan.grad_stride), tiling.output_step = step(tiling.output_stride);

  const int64_t column_chunks = ceil_div(tiling.segment_length, tiling.column_span);
  const int64_t chunks = column_chunks * ceil_div(plan.outer, tiling.row_span);
  tiling.segment_blocks = uint32_t(segment_blocks), tiling.column_chunks = uint32_t(column_chunks);
  return {segment_blocks * chunks, chunks, threads};
}

// A team of threads takes each row, about four vectors to a thread.
Grid tile_rows(Plan& plan, const Kernel& kernel) {
  Tiling& tiling = plan.tiling;
  tiling.vector_bits = bits_to_cover(ceil_div(plan.inner, 4 * kernel.lanes), kThreads);
  tiling.row_step = kThreads >> tiling.vector_bits;
  const int sums = plan.dtable ? plan.width : 0;
  const double steps = std::ceil(workspace_steps(plan, sums, tiling.row_step * plan.inner));
  tiling.row_span = tiling.row_step * std::max(int(steps), 1);
  const int64_t blocks = ceil_div(plan.outer, tiling.row_span);
  return {blocks, blocks, kThreads};
}

// A thread takes one vector of the output.
Grid tile_maxout(Plan& plan, const Kernel& kernel) {
  plan.tiling.segments = ceil_div(plan.inner, kernel.lanes);
  return {ceil_div(plan.outer * plan.tiling.segments, kThreads), 1, kThreads};
}

// Fills in the tiling, and the sums but for where their partials go.
Grid tile(Plan& plan, const Kernel& kernel) {
  const Grid grid = kernel.skeleton == Skeleton::kMaxout ? tile_maxout(plan, kernel)
                    : kernel.skeleton == Skeleton::kRows ? tile_rows(plan, kernel)
                                                         : tile_elementwise(plan, kernel);
  if (plan.dtable) {
    plan.sums[kTableSum] = plan.per_channel
                               ? Sum{plan.dtable, nullptr, plan.channels * plan.width, grid.chunks}
                               : Sum{plan.dtable, nullptr, plan.width, grid.blocks};
  }
  if (plan.dx_sums) plan.sums[kDxSum] = {plan.dx_sums, nullptr, plan.channels, grid.chunks};
  if (plan.dup_sums) plan.sums[kDupSum] = {plan.dup_sums, nullptr, plan.channels, grid.chunks};
  return grid;
}

}  // namespace
}  // namespace fa::gpu
