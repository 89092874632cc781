// A block's shared memory, which remembers who last wrote and read each byte.
#pragma once
#include <algorithm>
#include <vector>

#include "access.h"
#include "order.h"

namespace ptx {

class SharedMemory {
 public:
  SharedMemory(const Order& order, uint64_t size, int threads)
      : order_(order), cells_(size), copies_(threads), commits_(threads) {}

  void start_block() {
    for (auto& copies : copies_) copies.clear();
  }

  Data load(const Access& access) {
    Data data;
    Cell* cells = cells_of(access);
    for (int i = 0; i < access.size; ++i) {
      Cell& cell = cells[i];
      const bool written = order_.in_this_block(cell.write.time);
      if (written) {
        access.check(!cell.in_flight, "shared memory is read before its cp.async is waited for");
        access.check(order_.is_before(cell.write, access.thread),
                     "a race: a shared load after a store");
      }
      note_read(cell, access.thread);
      data.bytes[i] = cell.value;
      data.undefined |= uint32_t(!written || cell.undefined) << i;
    }
    return data;
  }

  void store(const Access& access, const Data& data, bool in_flight = false) {
    Cell* cells = cells_of(access);
    for (int i = 0; i < access.size; ++i) {
      Cell& cell = cells[i];
      const bool written = order_.in_this_block(cell.write.time);
      const bool undefined = data.undefined >> i & 1;
      const bool in_order = !written || order_.is_before(cell.write, access.thread);
      // Triton has several threads store one value, which is the same in any order.
      if (!in_order && cell.value == data.bytes[i] && cell.undefined == undefined) continue;
      access.check(!written || !cell.in_flight,
                   "shared memory is written before its cp.async is waited for");
      access.check(in_order, "a race: two shared stores");
      access.check(reads_are_before(cell, access.thread), "a race: a shared store after a load");
      cell = {order_.stamp(access.thread), {}, data.bytes[i], undefined, in_flight};
    }
  }

  // The bytes of a cp.async are out of reach until the thread waits for their group.
  void start_copy(const Access& access, const Data& data) {
    store(access, data, true);
    copies_[access.thread].push_back({access, commits_[access.thread]});
  }

  void commit_copies(int thread) { ++commits_[thread]; }

  void wait_for_copies(int thread, uint64_t groups_left) {
    std::erase_if(copies_[thread], [&](const Copy& copy) {
      if (copy.group + groups_left >= commits_[thread]) return false;
      Cell* cells = cells_of(copy.to);
      for (int i = 0; i < copy.to.size; ++i) {
        cells[i].in_flight = false;
        cells[i].write = order_.stamp(thread);
      }
      return true;
    });
  }

 private:
  // The reads that a store must still come after.
  struct Reads {
    Time last;
    Mask warps, lanes;
  };
  struct Cell {
    Stamp write;
    Reads reads;
    uint8_t value;
    bool undefined, in_flight;
  };
  struct Copy {
    Access to;
    uint64_t group;
  };

  Cell* cells_of(const Access& access) {
    access.check(access.is_within(0, cells_.size()), "shared memory is accessed out of bounds");
    return &cells_[access.address];
  }

  bool reads_are_before(const Cell& cell, int thread) const {
    if (!order_.since_last_barrier(cell.reads.last)) return true;
    const int warp = thread / kWarpSize;
    if (cell.reads.warps != Mask(1) << warp) return false;
    for (Mask left = cell.reads.lanes; left; left &= left - 1) {
      const Stamp read = {cell.reads.last, warp * kWarpSize + first_lane(left)};
      if (!order_.is_before(read, thread)) return false;
    }
    return true;
  }

  void note_read(Cell& cell, int thread) {
    const Time now = order_.stamp(thread).time;
    if (cell.reads.last != now && reads_are_before(cell, thread)) cell.reads = {};
    cell.reads.last = now;
    cell.reads.warps |= Mask(1) << thread / kWarpSize;
    cell.reads.lanes |= Mask(1) << thread % kWarpSize;
  }

  const Order& order_;
  std::vector<Cell> cells_;
  std::vector<std::vector<Copy>> copies_;  // each thread's unfinished ones
  std::vector<uint64_t> commits_;          // how many groups each thread has committed
};

}  // namespace ptx
