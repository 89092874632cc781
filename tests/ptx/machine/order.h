// Which accesses to memory come before which, whatever the GPU's scheduler does.
#pragma once
#include <vector>

#include "lanes.h"

namespace ptx {

using Time = uint32_t;  // It moves at each launch, block and barrier. 0 means never.

struct Stamp {
  Time time;
  int32_t thread;
};

class Order {
 public:
  void start_launch(int threads) {
    launch_start_ = ++now_;
    met_.assign(threads, {});
  }
  void start_block() { block_start_ = last_barrier_ = ++now_; }
  void pass_barrier() { last_barrier_ = ++now_; }
  void pass_warp_barrier(int first_thread, Mask lanes) {
    ++now_;
    for_lanes(lanes, [&](int one) {
      for_lanes(lanes, [&](int other) { met_[first_thread + one][other] = now_; });
    });
  }

  Stamp stamp(int thread) const { return {now_, thread}; }
  bool in_this_launch(Time time) const { return time >= launch_start_; }
  bool in_this_block(Time time) const { return time >= block_start_; }
  bool since_last_barrier(Time time) const { return time >= last_barrier_; }

  // Whether the access is sure to be over before what `thread` does now.
  bool is_before(Stamp access, int thread) const {
    if (!in_this_block(access.time)) return !in_this_launch(access.time);
    if (!since_last_barrier(access.time) || access.thread == thread) return true;
    return access.thread / kWarpSize == thread / kWarpSize &&
           access.time < met_[thread][access.thread % kWarpSize];
  }

 private:
  Time now_ = 0, launch_start_ = 0, block_start_ = 0, last_barrier_ = 0;
  std::vector<Lanes<Time>> met_;  // when each thread last shared a warp barrier with each lane
};

}  // namespace ptx
