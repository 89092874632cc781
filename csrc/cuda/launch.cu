// Plans a call and queues its kernel, then another if blocks left partial sums.
#include <cuda_runtime.h>

#include "cuda/api.h"
#include "cuda/sums.h"
#include "cuda/tiling.h"

namespace fa::gpu {
namespace {

constexpr int kAddingWarpBytes = kWarp * sizeof(double);

// The neighbouring results that one block adds up: more as there are more of them to keep it busy.
__host__ __device__ int results_per_block(const Sum& sum) {
  return sum.size <= 256 ? 1 : sum.size <= 8192 ? 8 : 32;
}

// Adds each Sum's chunks in float64. blockIdx.y says which Sum.
template <class Scalar>
__global__ void __launch_bounds__(kThreads) add_chunks(const __grid_constant__ Plan plan) {
  const Sum& sum = plan.sums[blockIdx.y];
  const int groups = results_per_block(sum);
  const int64_t first = int64_t(blockIdx.x) * groups, index = first + threadIdx.x % groups;
  if (sum.chunks < 2 || first >= sum.size) return;
  double total = 0;
  if (index < sum.size) {
#pragma unroll 4
    for (uint32_t chunk = threadIdx.x / groups; chunk < sum.chunks; chunk += kThreads / groups) {
      total += chunk_of<Scalar>(sum, chunk)[index];
    }
  }
  Cells<double>(kAddingWarpBytes, 0)[0] = total;
  write_totals<double>(kAddingWarpBytes, 0, 1, kThreads - groups,
                       static_cast<Scalar*>(sum.total) + index, index < sum.size);
}

Kernel choose_kernel(const Call& call) {
  constexpr Kernel (*kOfDType[])(const Call&) = {float16_kernel, bfloat16_kernel, float32_kernel,
                                                 float64_kernel};
  return kOfDType[call.dtype](call);
}

size_t partial_bytes(const Plan& plan, const Sum& sum) {
  return sum.total ? (sum.chunks - 1) * sum.size * scalar_size(plan.dtype) : 0;
}

// Those of rows in parts come first in the workspace. Each block has room for two.
size_t tally_bytes(const Plan& plan, const Grid& grid) {
  const bool in_parts = plan.rows != kRowsUnchanged && plan.tiling.column_chunks.value > 1;
  return in_parts ? grid.blocks * 2 * kTallyBytes : 0;
}

Error message_of(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

Error launch(void (*kernel)(Plan), int64_t blocks, int layers, int threads, int warp_bytes,
             Plan& plan, void* stream) {
  if (blocks > INT32_MAX) return "the input needs more blocks than a grid holds";
  void* arguments[] = {&plan};
  return message_of(cudaLaunchKernel(
      reinterpret_cast<const void*>(kernel), dim3(unsigned(blocks), layers), dim3(threads),
      arguments, threads / kWarp * warp_bytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace

Error probe() {
  cudaFuncAttributes attributes;
  void (*kernel)(Plan) = add_chunks<float>;
  return message_of(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
}

bool has_functor(const char* name) {
  Call call = {};
  call.functor = name;
  return choose_kernel(call).prepare;
}

size_t workspace_size(const Call& call) {
  if (!call.dtable && !call.dx_sums && !call.dup_sums && call.rows == kRowsUnchanged) return 0;
  const Kernel kernel = choose_kernel(call);
  if (!kernel.function) return 0;
  Plan plan = {call};
  const Grid grid = tile(plan, kernel);
  size_t bytes = tally_bytes(plan, grid);
  for (const Sum& sum : plan.sums) bytes += partial_bytes(plan, sum);
  return bytes;
}

Error run(const Call& call, void* workspace, void* stream) {
  const Kernel kernel = choose_kernel(call);
  if (!kernel.function) return "no kernel fits this functor, table and row statistics";
  Plan plan = {call};
  kernel.prepare(plan);
  const Grid grid = tile(plan, kernel);

  plan.tallies = static_cast<char*>(workspace);
  char* unused = plan.tallies + tally_bytes(plan, grid);
  int64_t adding_blocks = 0;
  for (Sum& sum : plan.sums) {
    if (sum.chunks < 2) continue;
    sum.partials = unused;
    unused += partial_bytes(plan, sum);
    adding_blocks = std::max(adding_blocks, ceil_div(sum.size, results_per_block(sum)));
  }

  Pass first = kEveryPass, last = kEveryPass;
  if (tally_bytes(plan, grid)) first = kMeasurePass, last = call.dx ? kDxPass : kFunctorPass;
  for (plan.pass = first; plan.pass <= last; plan.pass = Pass(plan.pass + 1)) {
    const Error error =
        launch(kernel.function, grid.blocks, 1, grid.threads, plan.shared.warp_bytes, plan, stream);
    if (error) return error;
  }
  if (!adding_blocks) return nullptr;
  return launch(call.dtype == kFloat64 ? add_chunks<double> : add_chunks<float>, adding_blocks,
                kSumCount, kThreads, kAddingWarpBytes, plan, stream);
}

}  // namespace fa::gpu
