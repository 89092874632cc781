// One thread's load or store.
#pragma once
#include "program.h"

namespace ptx {

struct Access {
  uint64_t address;
  int size, thread;
  bool non_coherent = false;  // ld.global.nc, whose cache does not see this launch's stores

  void check(bool holds, const char* fault) const {
    if (!holds) throw Fault{fault, thread};
  }
  bool is_within(uint64_t begin, uint64_t end) const {
    return address >= begin && address < end && uint64_t(size) <= end - address;
  }
};

struct Data {
  uint8_t bytes[16] = {};
  uint32_t undefined = 0;  // a bit for each byte
};

}  // namespace ptx
