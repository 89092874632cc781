// The state spaces of one launch.
#pragma once
#include "global_memory.h"
#include "shared_memory.h"

namespace ptx {

// Where a state space starts among the generic addresses. The host has no memory up there.
inline uint64_t window_of(Space space) { return space <= kGlobal ? 0 : uint64_t(space) << 60; }

class Memory {
 public:
  GlobalMemory& global;
  SharedMemory shared;

  Memory(GlobalMemory& global, const Launch& launch, int threads, Outcome& outcome)
      : global(global),
        shared(global.order, launch.shared_bytes, threads),
        launch_(launch),
        outcome_(outcome),
        local_(launch.local_bytes * threads) {
    global.regions = launch.regions;
    global.order.start_launch(threads);
  }

  void start_block() {
    global.order.start_block();
    shared.start_block();
    std::fill(local_.begin(), local_.end(), LocalByte{});
  }

  Data load(Space space, Access access) {
    Data data;
    switch (resolve(space, access)) {
      case kShared:
        return shared.load(access);
      case kLocal:
        for (int i = 0; i < access.size; ++i) {
          const LocalByte byte = local(access)[i];
          data.bytes[i] = byte.value;
          data.undefined |= uint32_t(!byte.defined) << i;
        }
        return data;
      case kParameter:
        access.check(access.is_within(0, launch_.parameters.size),
                     "the parameters are read out of bounds");
        std::memcpy(data.bytes, launch_.parameters.items + access.address, access.size);
        return data;
      default:
        ++outcome_.global_loads[access.size];
        return global.load(access);
    }
  }

  void store(Space space, Access access, const Data& data) {
    switch (resolve(space, access)) {
      case kShared:
        return shared.store(access, data);
      case kLocal:
        for (int i = 0; i < access.size; ++i) {
          local(access)[i] = {data.bytes[i], !(data.undefined >> i & 1)};
        }
        return;
      case kParameter:
        return access.check(false, "a store to the kernel's parameters");
      default:
        return global.store(access, data);
    }
  }

 private:
  struct LocalByte {
    uint8_t value;
    bool defined;
  };

  // The space that a generic address lies in. The address becomes one of that space.
  static Space resolve(Space space, Access& access) {
    if (space != kGeneric) return space;
    const uint64_t window = access.address >> 60;
    space = window >= kShared && window <= kParameter ? Space(window) : kGlobal;
    access.address -= window_of(space);
    return space;
  }

  LocalByte* local(const Access& access) {
    access.check(access.is_within(0, launch_.local_bytes),
                 "local memory is accessed out of bounds");
    return &local_[access.thread * launch_.local_bytes + access.address];
  }

  const Launch& launch_;
  Outcome& outcome_;
  std::vector<LocalByte> local_;
};

}  // namespace ptx
