// Carries kernel calls from the real binding to the Arm kernels, over a pipe to qemu.
// For the host this is a library that stands in for a target; for Arm, the program behind the pipe.
#include <stdio.h>
#include <string.h>

#include <vector>

#include "cpu/kernel.h"

using namespace fa;

// Calls visit(pointer, bytes, is_result) on each tensor that the call has.
template <class Visit>
static void each_tensor(Call& call, Visit visit) {
  const int64_t scalar = call.dtype == kFloat64 ? 8 : 4;
  const int64_t element = call.dtype < kFloat32 ? 2 : scalar, row = call.channels * call.inner;
  const int64_t output_row = strcmp(call.functor, "maxout") ? row : call.inner;
  const int64_t table = call.width * (call.per_channel ? call.channels : 1) * scalar;
  const auto rows = [&](int64_t stride, int64_t length) {
    return ((call.outer - 1) * stride + length) * element;
  };
  const auto tensor = [&](auto& pointer, int64_t bytes, bool is_result) {
    if (pointer) visit((char*&)pointer, bytes, is_result);
  };
  tensor(call.x, rows(call.x_stride, row), false);
  tensor(call.up, rows(call.up_stride, row), false);
  tensor(call.grad, rows(call.grad_stride, output_row), false);
  tensor(call.table, table, false);
  tensor(call.seed, 8, false);
  tensor(call.value, rows(output_row, output_row), true);
  tensor(call.dx, rows(row, row), true);
  tensor(call.dup, rows(row, row), true);
  tensor(call.dtable, table, true);
  tensor(call.dx_sums, call.channels * scalar, true);
  tensor(call.dup_sums, call.channels * scalar, true);
}

// Both processors lay this out alike.
struct Header {
  Call call;
  char functor[64];
};

#ifdef __aarch64__

extern "C" FindKernel fa_find_baseline, fa_find_float64;

int main() {
  const Machine machine{[](int64_t begin, int64_t end, int64_t, auto body, void* context) {
    return body(begin, end, context), 0;
  }};
  for (Header header; fread(&header, sizeof header, 1, stdin); fflush(stdout)) {
    Call& call = header.call;
    call.functor = header.functor;
    std::vector<std::vector<char>> memory;
    each_tensor(call, [&](char*& data, int64_t bytes, bool is_result) {
      data = memory.emplace_back(bytes, 0xff).data();  // NaN, until it is written
      if (!is_result) fread(data, bytes, 1, stdin);
    });
    (call.dtype == kFloat64 ? fa_find_float64 : fa_find_baseline)(call)(call, machine);
    each_tensor(call, [](char* data, int64_t bytes, bool is_result) {
      if (is_result) fwrite(data, bytes, 1, stdout);
    });
  }
}

#else

static FILE *to_arm, *from_arm;

static bool run_on_arm(const Call& call, const Machine&) {
  Header header{call};
  strncpy(header.functor, call.functor, sizeof header.functor - 1);
  bool intact = fwrite(&header, sizeof header, 1, to_arm);
  each_tensor(header.call, [&](char* data, int64_t bytes, bool is_result) {
    if (is_result) fflush(to_arm);
    intact &= is_result ? fread(data, bytes, 1, from_arm) : fwrite(data, bytes, 1, to_arm);
  });
  return intact;
}

extern "C" void start(const int* pipes) {
  to_arm = fdopen(pipes[0], "wb"), from_arm = fdopen(pipes[1], "rb");
}

extern "C" Kernel find(const Call&) { return run_on_arm; }

#endif
