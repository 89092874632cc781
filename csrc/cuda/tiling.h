// Deals a call's elements to blocks and threads. It asks nothing of the device, so the order of
// each sum depends on the call alone.
#pragma once
#include <algorithm>
#include <cmath>
#include <utility>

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
// With sums for each column, a block is usually 16 segments by 16 rows.
constexpr int kColumnSumBits = 4;
// What every GPU grants a block unasked, less a kernel's static share.
constexpr int kSharedBytes = 47 * 1024;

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
// Each column of tiles has partial sums of its own, so it must hold `least_vectors` in all rows.
int tile_width_bits(int64_t vectors, int64_t rows, int threads, double least_vectors) {
  int bits = bits_to_cover(vectors, threads);
  const auto idle = [&] { return ceil_div(vectors, 1 << bits) * (1 << bits) - vectors; };
  const auto may_halve = [&] {
    return bits > 3 && (threads >> (bits - 1)) <= rows && (rows << (bits - 1)) >= least_vectors;
  };
  while (idle() * 8 > vectors && may_halve()) --bits;
  return bits;
}

// How far each operand moves when a thread goes `column_step` along and some rows down.
void set_steps(Plan& plan, int rows) {
  Tiling& tiling = plan.tiling;
  const auto step = [&](int64_t stride, bool alternates) {
    return rows * stride + (tiling.column_step << alternates);
  };
  const int size = element_size(plan.dtype);
  const bool alternates = plan.has(kAlternates), packed_results = plan.packed && plan.grad;
  tiling.x_step = step(plan.x_stride, alternates) * size;
  tiling.up_step = plan.up ? step(plan.up_stride, alternates) * size : 0;
  tiling.grad_step = step(plan.grad_stride, false) * size;
  tiling.output_stride = packed_results ? plan.x_stride : plan.channels * plan.inner;
  tiling.output_step = step(tiling.output_stride, packed_results && alternates);
}

// Gives the most threads whose shared memory fits a block. A wide table's sums leave room for
// fewer.
int divide_shared_memory(Plan& plan, int lanes) {
  SharedMemory& shared = plan.shared;
  const int scalars = kWarp * scalar_size(plan.dtype);
  shared.warp_bytes = kWarp * kQueueBytes;
  const auto take = [&](bool needed, int bytes) {
    return std::exchange(shared.warp_bytes, shared.warp_bytes + needed * bytes);
  };
  shared.up_queue = take(plan.up, kWarp * kQueueBytes / (plan.grad ? 2 : 1));
  shared.transposition = take(plan.has(kTransposed), lanes / 4 * kPlaneFloats * sizeof(float));
  const int vectors = kWarp * lanes * element_size(plan.dtype);
  shared.set_aside = take(plan.up && plan.grad, (2 + plan.has(kPairs)) * vectors);
  shared.column_sums[0] = take(plan.dx_sums, lanes * scalars);
  shared.column_sums[1] = take(plan.dup_sums, lanes * scalars);
  shared.table_sums = take(plan.dtable, plan.width * scalars);
  int threads = kThreads;
  while (threads / kWarp * shared.warp_bytes > kSharedBytes) threads /= 2;
  return threads;
}

// For a tile whose segments are single vectors. It is wide where the rows are few, and narrow where
// a wide table's partial sums need many rows to a chunk.
int column_tile_bits(const Plan& plan, int64_t rows, int threads, int lanes) {
  const int least_height = plan.has(kTransposed) ? lanes : 1;
  const int beside_few_rows = threads >> bits_to_cover(rows, threads);
  const int widest =
      std::min(std::max(1 << kColumnSumBits, beside_few_rows), threads / least_height);
  int bits = bits_to_cover(plan.tiling.segments, widest);
  const int sums = plan.dtable && plan.per_channel ? plan.width : 0;
  const double chunk_rows = std::min<double>(rows, workspace_steps(plan, sums, 1));
  while (bits > 0 && (threads >> bits) * 2 * kUsualSteps < chunk_rows) --bits;
  return bits;
}

// Which threads add their sums together. Place in elementwise.h says where each one is.
void group_threads(Plan& plan, int threads, int lanes) {
  Tiling& tiling = plan.tiling;
  int segment = (1 << tiling.segment_bits) - 1, rank = 0;
  if (plan.has(kTransposed)) {
    const int in_rank = kWarp / lanes;
    segment = segment % in_rank + segment / in_rank * kWarp, rank = kWarp - in_rank;
  }
  tiling.same_columns = (threads - 1) & ~segment;
  tiling.same_parameters = plan.per_channel ? tiling.same_columns & ~rank : threads - 1;
}

Grid tile_elementwise(Plan& plan, const Kernel& kernel) {
  Tiling& tiling = plan.tiling;
  const int lanes = kernel.lanes;
  const int64_t row_size = plan.channels * plan.inner;
  const bool by_column = plan.inner == 1 && (plan.per_channel || plan.dx_sums || plan.dup_sums);
  if (by_column && plan.per_channel && lanes > 1) plan.options.bits |= kTransposed;
  const int most_threads = divide_shared_memory(plan, lanes);

  tiling.segment_length = by_column ? lanes : plan.per_channel ? plan.inner : row_size;
  tiling.segments = ceil_div(row_size, tiling.segment_length);
  const int64_t vectors = ceil_div(tiling.segment_length, lanes);
  const int64_t rows = std::max<int64_t>(plan.outer, plan.has(kTransposed) ? lanes : 1);
  if (by_column) tiling.segment_bits = column_tile_bits(plan, rows, most_threads, lanes);
  const int table_sums = plan.dtable ? plan.width : 0,
            column_sums = !!plan.dx_sums + !!plan.dup_sums;
  tiling.vector_bits = tile_width_bits(vectors, rows, most_threads >> tiling.segment_bits,
                                       workspace_steps(plan, table_sums, lanes));
  const int row_threads = 1 << (tiling.segment_bits + tiling.vector_bits);
  const int threads =
      std::max(kWarp, row_threads << bits_to_cover(rows, most_threads / row_threads));
  const int width = lanes << tiling.vector_bits, height = threads / row_threads;
  group_threads(plan, threads, lanes);

  const int64_t segment_blocks = ceil_div(tiling.segments, 1 << tiling.segment_bits);
  const int64_t along = ceil_div(tiling.segment_length, width), down = ceil_div(plan.outer, height);
  int64_t steps =
      std::clamp<int64_t>(segment_blocks * along * down / kEnoughBlocks, 1, kUsualSteps);
  if (table_sums || column_sums) {
    // Per channel, the mean over a segment's tiles, since its last one may be nearly empty.
    const int64_t table_columns = plan.per_channel
                                      ? plan.inner / along
                                      : std::min<int64_t>(width << tiling.segment_bits, row_size);
    const double workspace = workspace_steps(plan, table_sums, table_columns * height) +
                             workspace_steps(plan, column_sums, height);
    steps = std::max(steps, int64_t(std::ceil(workspace)));
    if (along * down <= kStepsOfALaunch) steps = std::max(steps, kStepsOfALaunch);
  }
  // A sum in registers takes each lane in turn, and one in memory takes their total.
  steps = std::min<int64_t>(steps, kMaxRun / (kernel.sums_in_registers ? lanes : 1));

  const bool walks_down = down >= along;
  tiling.column_step = walks_down ? 0 : width;
  tiling.row_step = walks_down ? height : 0;
  tiling.column_span = walks_down ? width : width * int(steps);
  tiling.row_span = walks_down ? height * int(steps) : height;
  set_steps(plan, tiling.row_step);

  const int64_t column_chunks = ceil_div(tiling.segment_length, tiling.column_span);
  const int64_t chunks = column_chunks * ceil_div(plan.outer, tiling.row_span);
  tiling.segment_blocks = Divisor::of(segment_blocks);
  tiling.column_chunks = Divisor::of(column_chunks);
  return {segment_blocks * chunks, chunks, threads};
}

// The steps of each part of a row that takes `steps` in all. It is cut where the rows alone leave
// most of the GPU idle and are worth more launches, or where a thread's sums would run too long.
int64_t steps_of_a_part(int64_t steps, int64_t rows) {
  const int64_t part = std::clamp<int64_t>(steps * rows / kEnoughBlocks, kStepsOfALaunch, kMaxRun);
  return steps > kMaxRun || (steps > kUsualSteps && steps > 2 * part + 1) ? part : steps;
}

// A team of threads takes each row, about four vectors to a thread, or each part of a long one.
Grid tile_rows(Plan& plan, const Kernel& kernel) {
  Tiling& tiling = plan.tiling;
  const int threads = divide_shared_memory(plan, kernel.lanes);
  tiling.vector_bits = bits_to_cover(ceil_div(plan.inner, 4 * kernel.lanes), threads);
  tiling.same_parameters = threads - 1;

  tiling.column_step = kernel.lanes << tiling.vector_bits;
  set_steps(plan, 0);
  const int64_t along = steps_of_a_part(ceil_div(plan.inner, tiling.column_step), plan.outer);
  tiling.column_span = tiling.column_step * int(along);
  tiling.column_chunks = Divisor::of(ceil_div(plan.inner, tiling.column_span));

  tiling.row_step = threads >> tiling.vector_bits;
  const int sums = plan.dtable ? plan.width : 0;
  const double down = std::ceil(workspace_steps(plan, sums, tiling.row_step * plan.inner));
  tiling.row_span = tiling.row_step * std::max(int(down), 1);
  const int64_t blocks = ceil_div(plan.outer, tiling.row_span) * tiling.column_chunks.value;
  return {blocks, blocks, threads};
}

// A thread takes one vector of the output.
Grid tile_maxout(Plan& plan, const Kernel& kernel) {
  plan.tiling.segment_length = plan.inner;
  plan.tiling.segments = ceil_div(plan.inner, kernel.lanes);
  return {ceil_div(plan.outer * plan.tiling.segments, kThreads), 1, kThreads};
}

uint32_t options_of(const Call& call) {
  const auto bit = [](bool holds, Option option) { return holds * option; };
  const bool alternates = call.packed == kInterleaved;
  return bit(call.up, kGate) | bit(call.dropout, kDropout) | bit(call.value, kValue) |
         bit(call.dx, alternates ? kPairs : kDx) | bit(call.dup && !alternates, kDup) |
         bit(call.dtable, kDtable) | bit(call.dx_sums, kDxSums) | bit(call.dup_sums, kDupSums) |
         bit(alternates, kAlternates) | bit(call.clamped, kClamps) |
         bit(call.clamped && call.clamp.activation_max < INFINITY, kLimitsActivation);
}

bool is_ragged(const Plan& plan, int lanes) {
  // Where they alternate, up and dup are moved with x and dx.
  const bool apart = !plan.has(kAlternates);
  const uintptr_t addresses = uintptr_t(plan.x) | uintptr_t(plan.grad) | uintptr_t(plan.value) |
                              uintptr_t(plan.dx) |
                              apart * (uintptr_t(plan.up) | uintptr_t(plan.dup));
  const int64_t strides =
      plan.x_stride | (plan.up ? plan.up_stride : 0) | (plan.grad ? plan.grad_stride : 0);
  const int64_t lengths =
      plan.channels * plan.inner | plan.tiling.segment_length | (plan.outer > 1 ? strides : 0);
  return addresses % (lanes * element_size(plan.dtype)) || lengths % lanes;
}

// Fills in the options, the tiling, and the sums but for where their partials go.
Grid tile(Plan& plan, const Kernel& kernel) {
  plan.options = {options_of(plan)};
  const Grid grid = kernel.skeleton == Skeleton::kMaxout ? tile_maxout(plan, kernel)
                    : kernel.skeleton == Skeleton::kRows ? tile_rows(plan, kernel)
                                                         : tile_elementwise(plan, kernel);
  if (is_ragged(plan, kernel.lanes)) plan.options.bits |= kRagged;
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
