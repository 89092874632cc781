// Runs the blocks of a launch, one at a time. Each warp goes on until it meets a barrier.
#pragma once
#include <cfenv>
#include <climits>

#include "step.h"

namespace ptx {

class Block {
 public:
  Block(const Launch& launch, const Operations& operations, GlobalMemory& global, Outcome& outcome)
      : launch_(launch),
        operations_(operations),
        outcome_(outcome),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        memory_(global, launch, threads_, outcome),
        warps_((threads_ + kWarpSize - 1) / kWarpSize),
        undefined_(warps_.size() * launch.registers) {
    // Megabytes of registers would take longer to allocate than most launches take to run.
    static std::vector<Register> values;
    if (values.size() < undefined_.size()) values.resize(undefined_.size());
    for (size_t i = 0; i < warps_.size(); ++i) {
      warps_[i].registers = {&values[i * launch.registers], &undefined_[i * launch.registers]};
      warps_[i].first_thread = i * kWarpSize;
    }
    if (launch.reversed) std::reverse(warps_.begin(), warps_.end());
  }

  void run(u64 index) {
    memory_.start_block();
    instructions_run_ = 0;
    std::fill(undefined_.begin(), undefined_.end(), kAllLanes);
    for (Warp& warp : warps_) start(warp, index);
    do {
      for (Warp& warp : warps_) run_to_barrier(warp);
    } while (pass_barrier());
  }

 private:
  // A lane that is in none of the three sets has exited.
  struct Warp {
    Registers registers;
    int first_thread;
    Lanes<int> places;
    Mask present, ready, at_collective, at_barrier;

    Mask living() const { return ready | at_collective | at_barrier; }
    Mask lanes_at(int place) const {
      return lanes_where([&](int lane) { return places[lane] == place; });
    }
    int first_place(Mask lanes) const {
      int first = INT_MAX;
      for_lanes(lanes, [&](int lane) { first = std::min(first, places[lane]); });
      return first;
    }
    void move(Mask lanes, int place) {
      for_lanes(lanes, [&](int lane) { places[lane] = place; });
    }
  };

  static u64 coordinate(u64 index, const u64 (&sizes)[3], int axis) {
    for (int i = 0; i < axis; ++i) index /= sizes[i];
    return index % sizes[axis];
  }

  void start(Warp& warp, u64 block) {
    const auto set = [&](int index, auto value_of) {
      warp.registers.values[index].set(each_lane(value_of), kAllLanes);
      warp.registers.undefined[index] = 0;
    };
    const auto fill = [&](int index, u64 value) { set(index, [=](int) { return value; }); };
    for (const Constant& constant : launch_.constants) fill(constant.index, constant.value);
    set(kLane, [](int lane) { return u32(lane); });
    for (int axis = 0; axis < 3; ++axis) {
      set(kThread + axis,
          [&](int lane) { return coordinate(warp.first_thread + lane, launch_.block, axis); });
      fill(kBlock + axis, coordinate(block, launch_.grid, axis));
      fill(kBlockSize + axis, launch_.block[axis]);
      fill(kGridSize + axis, launch_.grid[axis]);
    }
    warp.places = {};
    warp.present = lanes_where([&](int lane) { return warp.first_thread + lane < threads_; });
    warp.ready = warp.present, warp.at_collective = warp.at_barrier = 0;
  }

  void run_to_barrier(Warp& warp) {
    do {
      while (warp.ready) advance(warp);
    } while (run_collective(warp));
    if (warp.at_collective) fail(warp, warp.at_collective, "lanes of the member mask never arrive");
  }

  // Runs the lanes that are furthest behind, until they part, wait, or catch up with others.
  void advance(Warp& warp) {
    int place = warp.first_place(warp.ready);
    const Mask lanes = warp.ready & warp.lanes_at(place);
    const int others = warp.first_place(warp.ready & ~lanes);
    while (place < others) {
      outcome_.instruction = place;
      if (++instructions_run_ > launch_.patience) fail(warp, lanes, "the block does not end");
      const Instruction& instruction = launch_.code.items[place];
      const Flow flow = operations_[instruction.modifiers.operation].flow;
      const Mask active = guarded(warp, instruction, lanes);
      if (!active || flow == Flow::kPlain) {
        if (active) execute(warp, instruction, active);
        ++place;
      } else if (flow == Flow::kBranch && active == lanes) {
        place = instruction.offsets[0];
      } else {
        warp.move(lanes & ~active, place + 1);
        warp.move(active, flow == Flow::kBranch ? instruction.offsets[0] : place);
        if (flow != Flow::kBranch) warp.ready &= ~active;
        if (flow == Flow::kBarrier) warp.at_barrier |= active;
        if (flow == Flow::kCollective) warp.at_collective |= active;
        return;
      }
    }
    warp.move(lanes, place);
  }

  Mask guarded(const Warp& warp, const Instruction& instruction, Mask lanes) {
    if (instruction.guard == kSink) return lanes;
    if (const Mask undefined = warp.registers.undefined[instruction.guard] & lanes) {
      throw Fault{"a guard is undefined", warp.first_thread + first_lane(undefined)};
    }
    const Mask is_true = warp.registers.values[instruction.guard].true_lanes();
    return lanes & (instruction.guard_negated ? ~is_true : is_true);
  }

  void execute(const Warp& warp, const Instruction& instruction, Mask active) {
    const Modifiers& modifiers = instruction.modifiers;
    Step step = {instruction,       modifiers, warp.registers,     active,
                 warp.first_thread, memory_,   launch_.error_seed, 0};
    for (int i = 0; i < instruction.input_count; ++i) step.undefined |= step.undefined_input(i);
    constexpr int kHostModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (modifiers.rounding != kNearest) std::fesetround(kHostModes[modifiers.rounding]);
    operations_[modifiers.operation].run(step);
    if (modifiers.rounding != kNearest) std::fesetround(FE_TONEAREST);
  }

  // Runs one collective that all its members have reached, if there is any.
  bool run_collective(Warp& warp) {
    for (Mask left = warp.at_collective; left; left &= left - 1) {
      const int lane = first_lane(left), place = outcome_.instruction = warp.places[lane];
      const Instruction& instruction = launch_.code.items[place];
      const int operand = instruction.inputs[instruction.input_count - 1];
      const Lanes<u32>& masks = warp.registers.values[operand].low;
      if (has(warp.registers.undefined[operand] | ~masks[lane], lane)) {
        fail(warp, left, "a lane is not in its own member mask");
      }
      const Mask members = masks[lane] & warp.living();
      const Mask agreeing = lanes_where([&](int other) { return masks[other] == masks[lane]; });
      if (members & ~(warp.at_collective & warp.lanes_at(place) & agreeing)) continue;
      execute(warp, instruction, members);
      warp.move(members, place + 1);
      warp.at_collective &= ~members, warp.ready |= members;
      return true;
    }
    return false;
  }

  // bar.sync is an aligned barrier: every thread of the block must run the same instruction.
  bool pass_barrier() {
    const auto waiting = std::ranges::find_if(warps_, &Warp::at_barrier);
    if (waiting == warps_.end()) return false;
    const int place = waiting->first_place(waiting->at_barrier);
    for (Warp& warp : warps_) {
      if (const Mask absent = warp.present & ~(warp.at_barrier & warp.lanes_at(place))) {
        outcome_.instruction = place;
        throw Fault{"a thread misses a barrier", warp.first_thread + first_lane(absent)};
      }
      warp.move(warp.present, place + 1);
      warp.ready = std::exchange(warp.at_barrier, 0);
    }
    memory_.global.order.pass_barrier();
    return true;
  }

  [[noreturn]] void fail(const Warp& warp, Mask lanes, const char* fault) {
    throw Fault{fault, warp.first_thread + first_lane(lanes)};
  }

  const Launch& launch_;
  const Operations& operations_;
  Outcome& outcome_;
  const int threads_;
  Memory memory_;
  std::vector<Warp> warps_;
  std::vector<Mask> undefined_;
  u64 instructions_run_ = 0;
};

}  // namespace ptx
