// Global memory is the host's own, within the regions that the launch lists.
#pragma once
#include <cstring>
#include <unordered_map>

#include "access.h"
#include "order.h"

namespace ptx {

// A writable region starts out undefined. Its writes are remembered from one launch to the next.
class GlobalMemory {
 public:
  Order order;
  List<Region> regions = {};

  Data load(const Access& access) {
    Data data;
    const bool writable = region_of(access).writable;
    std::memcpy(data.bytes, reinterpret_cast<const void*>(access.address), access.size);
    for (int i = 0; writable && i < access.size; ++i) {
      const Stamp write = last_write(access.address + i);
      access.check(order.is_before(write, access.thread), "a race: a global load after a store");
      access.check(!access.non_coherent || !order.in_this_launch(write.time),
                   "a non-coherent load of what this launch has stored");
      data.undefined |= uint32_t(!write.time) << i;
    }
    return data;
  }

  void store(const Access& access, const Data& data) {
    access.check(region_of(access).writable, "a store to an input");
    access.check(!data.undefined, "an undefined value is stored to global memory");
    void* place = reinterpret_cast<void*>(access.address);
    const bool changes = std::memcmp(place, data.bytes, access.size);
    for (int i = 0; i < access.size; i += kGrain) {
      Stamp& write = last_write(access.address + i);
      access.check(!changes || order.is_before(write, access.thread), "a race: two global stores");
      write = order.stamp(access.thread);
    }
    std::memcpy(place, data.bytes, access.size);
  }

  uint64_t bytes_written(uint64_t begin, uint64_t end) {
    uint64_t count = 0;
    for (uint64_t at = begin; at < end; at += kGrain) count += last_write(at).time ? kGrain : 0;
    return count;
  }

 private:
  static constexpr int kGrain = 2;  // No tensor has narrower elements.
  static constexpr int kPageBytes = 1024;
  using Page = std::array<Stamp, kPageBytes / kGrain>;

  const Region& region_of(const Access& access) const {
    for (const Region& region : regions) {
      if (access.is_within(region.begin, region.end)) return region;
    }
    throw Fault{"global memory is accessed out of bounds", access.thread};
  }

  Stamp& last_write(uint64_t address) {
    if (!page_ || page_number_ != address / kPageBytes) {
      page_number_ = address / kPageBytes;
      page_ = &pages_[page_number_];
    }
    return (*page_)[address % kPageBytes / kGrain];
  }

  std::unordered_map<uint64_t, Page> pages_;
  Page* page_ = nullptr;  // the last one used
  uint64_t page_number_ = 0;
};

}  // namespace ptx
