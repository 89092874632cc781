// The walk for long runs of adjacent elements that share their parameters.
#pragma once
#include "cpu/job.h"

namespace fa {
namespace {

// One thread's state. It sums the parameter gradients of all that it walks, until they are taken.
class RunWalker {
 public:
  Strip strip;

  explicit RunWalker(const Job& job)
      : strip(job.whole), job_(job), slots_(job.call.dtable ? job.call.width : 0) {
    strip.step = kBlock;
    strip.table = table_;
    strip.table_sums = slots_ ? sums_ : nullptr;
    for (int j = 0; j < slots_; ++j) sums_[j] = Vector{}, totals_[j] = 0;
  }

  void use_channel(int64_t channel) { job_.fill_entry(table_, channel); }

  // Walks `count` elements from where `strip` points. The first has the index `first`.
  void walk(int64_t first, int64_t count) {
    for (Operand& operand : strip.operands) operand.gap = kLanes;
    const int64_t piece = job_.call.seed ? smaller(kMaxDraws, kMaxRun * kBlock) : kMaxRun * kBlock;
    while (true) {
      const int64_t length = smaller(count, piece);
      if (blocks_summed_ + parts(length, kBlock) > kMaxRun) flush();
      blocks_summed_ += parts(length, kBlock);
      job_.draw(strip, noise_, first, 1, length, kLanes, 0);
      strip.count = length / kBlock;
      if (strip.count) job_.loops.whole(strip);
      if (const int rest = length % kBlock) {
        int valid[kInterleave];
        for (int r = 0; r < kInterleave; ++r)
          valid[r] = larger(0, smaller(kLanes, rest - r * kLanes));
        job_.run_partial(strip, valid);
      }
      if (length == count) return;
      for (Operand& operand : strip.operands) operand = operand.at(length);
      first += length, count -= length;
    }
  }

  void take_sums(double* sums) {
    flush();
    for (int j = 0; j < slots_; ++j) sums[j] = totals_[j], totals_[j] = 0;
  }

 private:
  void flush() {
    for (int j = 0; j < slots_; ++j) totals_[j] += lane_sum(sums_[j]), sums_[j] = Vector{};
    blocks_summed_ = 0;
  }

  const Job& job_;
  const int slots_;
  int64_t blocks_summed_ = 0;
  Vector table_[kMaxWidth], sums_[kMaxWidth], noise_[2 * kMaxDraws / kLanes];
  double totals_[kMaxWidth];
};

// Runs task(walker, chunk, channel) for each pair, and adds up each channel's sums in chunk order.
template <class Task>
bool run_tasks(const Job& job, int64_t chunks, int64_t channels, int64_t task_elements, Task task) {
  const int64_t slots = job.call.dtable ? job.call.width : 0;
  Scratch<double> partial(chunks * channels * slots);
  if (partial.failed()) return false;
  const auto walk = [&](int64_t begin, int64_t end) {
    RunWalker walker(job);
    for (int64_t i = begin; i < end; ++i) {
      if (i == begin || channels > 1) walker.use_channel(i % channels);
      if (!task(walker, i / channels, i % channels)) return false;
      walker.take_sums(partial.data() + i * slots);
    }
    return true;
  };
  if (!in_parallel(job.machine, chunks * channels, task_elements, walk)) return false;
  for (int64_t j = 0; j < channels * slots; ++j) {
    double total = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      total += partial.data()[chunk * channels * slots + j];
    static_cast<Scalar*>(job.call.dtable)[j] = total;
  }
  return true;
}

bool walk_runs(const Job& job) {
  const Call& call = job.call;
  const int64_t channels = call.per_channel ? call.channels : 1;
  const int64_t row_length = call.channels * call.inner, run = row_length / channels;
  const int64_t total = call.outer * run;
  // Short runs are never cut, which would add tails.
  // Long ones make an even number of equal chunks, which divides better between threads.
  const int64_t even = parts(parts(total, 2 * parts(total, 2 * kTaskElements)), kBlock) * kBlock;
  const int64_t chunk_size = run <= kTaskElements ? parts(kTaskElements, run) * run : even;
  const auto task = [&](RunWalker& walker, int64_t chunk, int64_t channel) {
    const int64_t begin = chunk * chunk_size;
    int64_t row = begin / run, offset = begin % run;
    for (int64_t left = smaller(total - begin, chunk_size); left > 0; ++row, offset = 0) {
      const int64_t count = smaller(left, run - offset), column = channel * run + offset;
      job.seek(walker.strip, row, column);
      walker.walk(row * row_length + column, count);
      left -= count;
    }
    return true;
  };
  return run_tasks(job, parts(total, chunk_size), channels, smaller(total, chunk_size), task);
}

}  // namespace
}  // namespace fa
