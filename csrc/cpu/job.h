// What the ways of walking a call share: threads, scratch memory, and running a loop on a strip.
#pragma once
#include <stdlib.h>

#include <initializer_list>

#include "cpu/loop.h"
#include "cpu/noise.h"

namespace fa {
namespace {

// Work is cut into tasks by its shape alone, so that sums do not depend on the thread count.
constexpr int64_t kTaskElements = 32768;
// How many blocks a float32 sum takes before it is added to a float64 one.
constexpr int64_t kMaxRun = 256;
constexpr int kMaxWidth = 130;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t parts(int64_t total, int64_t each) { return (total + each - 1) / each; }

// Uninitialised memory. A standard container could be linked to another target's code.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(malloc(count * sizeof(T) + kAlignment)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(memory_); }

  bool failed() const { return !memory_; }
  T* data() const { return reinterpret_cast<T*>((uintptr_t(memory_) | (kAlignment - 1)) + 1); }

 private:
  static constexpr uintptr_t kAlignment = 64;
  void* memory_;
};

// Calls body(begin, end) on PyTorch's threads. False if any of those calls was.
template <class Body>
bool in_parallel(const Machine& machine, int64_t tasks, int64_t task_elements, Body body) {
  const int64_t grain = larger(1, kTaskElements / task_elements);
  if (tasks <= grain) return body(0, tasks);
  struct Context {
    Body& body;
    bool succeeded;
  } context{body, true};
  const auto run = [](int64_t begin, int64_t end, void* pointer) {
    auto* context = static_cast<Context*>(pointer);
    if (!context->body(begin, end)) __atomic_store_n(&context->succeeded, false, __ATOMIC_RELAXED);
  };
  return !machine.parallel_for(0, tasks, grain, run, &context) && context.succeeded;
}

// Operand::load and Operand::store, for one that may be interleaved.
FA_INLINE Vector load_part(const Operand& from, int64_t index, int count) {
  if (!from.interleaved) return from.load(index, count);
  char dense[sizeof(Vector)] = {};
  const int size = element_bytes(from.format);
  for (int i = 0; i < count; ++i) memcpy(dense + i * size, from.at(index + i).data, size);
  return Operand{dense, 0, from.format}.load(0);
}

FA_INLINE void store_part(const Operand& to, int64_t index, Vector value, int count) {
  if (!to.interleaved) return to.store(index, value, count);
  char dense[sizeof(Vector)];
  Operand{dense, 0, to.format}.store(0, value);
  const int size = element_bytes(to.format);
  for (int i = 0; i < count; ++i) memcpy(to.at(index + i).data, dense + i * size, size);
}

struct Job {
  const Call& call;
  const Machine& machine;
  Loops loops;
  bool noisy;
  Strip whole;  // the operands at their first element, with the row strides as gaps
  int terms = 0;
  void (*append_terms)(Vector* entry, const Scalar* constants) = nullptr;

  Job(const Call& call, const Machine& machine, Loops loops, bool noisy)
      : call(call), machine(machine), loops(loops), noisy(noisy), whole{} {
    const int64_t row = call.packed ? call.x_stride : call.channels * call.inner;
    const auto set = [&](OperandName name, const void* data, int64_t stride) {
      whole.operands[name] = native(data, stride);
      whole.operands[name].format = format_of(call.dtype, machine);
    };
    set(kX, call.x, call.x_stride), set(kUp, call.up, call.up_stride);
    set(kGrad, call.grad, call.grad_stride);
    set(kValue, call.value, row), set(kDx, call.dx, row), set(kDup, call.dup, row);
    if (call.packed == kInterleaved) {
      for (OperandName name : {kX, kUp, kDx, kDup}) whole.operands[name].interleaved = true;
      for (OperandName name : {kX, kUp, kDx, kDup, kValue}) whole.operands[name].gap /= 2;
    }
    whole.sizes = call.sizes;
  }

  const Scalar* parameters(int64_t channel) const {
    return static_cast<const Scalar*>(call.table) + (call.per_channel ? channel * call.width : 0);
  }

  // An entry of a strip's table is the parameters of one vector of columns, and their terms.
  int entry_size() const { return call.width + terms; }
  void complete_entry(Vector* entry) const {
    if (terms) append_terms(entry, whole.constants);
  }
  void fill_entry(Vector* entry, int64_t channel) const {
    for (int j = 0; j < call.width; ++j) entry[j] = broadcast(parameters(channel)[j]);
    complete_entry(entry);
  }

  // Points the strip's tensors at a row and column of the call.
  void seek(Strip& strip, int64_t row, int64_t column) const {
    for (int name = 0; name < kOperandCount; ++name) {
      const Operand& operand = whole.operands[name];
      strip.operands[name] = operand.at(row * operand.gap + column);
    }
  }

  // Draws the noise of `rows` rows of the strip, whose first element has the index `first`.
  // `room` holds 2 * rows * kMaxDraws scalars.
  void draw(Strip& strip, Vector* room, int64_t first, int rows, int64_t columns, int64_t gap,
            int64_t row_length) const {
    const auto fill = [&](OperandName name, Stream stream) {
      strip.operands[name] = native(room, gap);
      for (int row = 0; row < rows; ++row, room += kMaxDraws / kLanes) {
        fill_noise(call, stream, first + row * row_length, columns, room);
      }
    };
    if (call.dropout) fill(kKeep, kDropoutStream);
    if (noisy) fill(kNoise, kNoiseStream);
  }

  // Runs the block after the strip, of whose row r only the first valid[r] lanes exist. The rest
  // get a zero gradient, and a real x so that the functor sees nothing outside its domain.
  void run_partial(const Strip& strip, const int (&valid)[kInterleave]) const {
    Vector staged[kOperandCount][kInterleave];
    Strip part = strip;
    const int64_t block = strip.count, index = block * strip.step;
    for (int name = 0; name < kOperandCount; ++name) {
      const Operand& operand = strip.operands[name];
      if (!operand) continue;
      part.operands[name] = native(staged[name]);
      for (int r = 0; r < kInterleave && name < kFirstResult; ++r) {
        Vector& lanes = staged[name][r];
        if (!valid[r]) {
          lanes = name == kGrad ? Vector{} : staged[name][0];
          continue;
        }
        lanes = load_part(operand, index + r * operand.gap, valid[r]);
        if (name != kGrad) lanes = padded_with_first(lanes, valid[r]);
      }
    }
    part.count = 1;
    part.table += block * strip.table_step;
    for (Vector** sums : {&part.table_sums, &part.dx_sums, &part.dup_sums}) {
      if (*sums) *sums += block * strip.sums_step;
    }
    loops.any(part);
    for (int name = kFirstResult; name < kOperandCount; ++name) {
      const Operand& operand = strip.operands[name];
      for (int r = 0; r < kInterleave && operand && valid[r]; ++r) {
        store_part(operand, index + r * operand.gap, staged[name][r], valid[r]);
      }
    }
  }
};

}  // namespace
}  // namespace fa
