// Loads, stores and asynchronous copies.
#pragma once
#include "step.h"

namespace ptx {

// The access at the address that is input `i`. Addresses outside global memory have 32 bits.
inline Access access_at(const Step& step, int i, int lane, Space space, int size) {
  const u64 address = step.input<u64>(i, lane) + step.instruction.offsets[i];
  const Access access = {space <= kGlobal ? address : u32(address), size, step.first_thread + lane};
  access.check(!has(step.undefined_input(i), lane), "an address is undefined");
  access.check((address & (size - 1)) == 0, "an address is misaligned");
  return access;
}

inline u32 bits_of_element(int i, int size) { return ((1u << size) - 1) << i * size; }

inline void load(Step& step) {
  const Modifiers& modifiers = step.modifiers;
  const int count = step.instruction.output_count, size = modifiers.type.bits / 8;
  Lanes<u64> values[4] = {};
  Mask undefined[4] = {};
  for_lanes(step.active, [&](int lane) {
    Access access = access_at(step, 0, lane, modifiers.space, count * size);
    access.non_coherent = modifiers.non_coherent;
    const Data data = step.memory.load(modifiers.space, access);
    for (int i = 0; i < count; ++i) {
      u64 element = 0;
      std::memcpy(&element, data.bytes + i * size, size);
      values[i][lane] = extended(element, modifiers.type);
      if (data.undefined & bits_of_element(i, size)) undefined[i] |= Mask(1) << lane;
    }
  });
  for (int i = 0; i < count; ++i) {
    step.undefined = undefined[i];
    step.output(i, values[i]);
  }
}

inline void store(Step& step) {
  const Modifiers& modifiers = step.modifiers;
  const int count = step.instruction.input_count - 1, size = modifiers.type.bits / 8;
  for_lanes(step.active, [&](int lane) {
    Data data;
    for (int i = 0; i < count; ++i) {
      const u64 element = step.input<u64>(i + 1, lane);
      std::memcpy(data.bytes + i * size, &element, size);
      if (has(step.undefined_input(i + 1), lane)) data.undefined |= bits_of_element(i, size);
    }
    step.memory.store(modifiers.space, access_at(step, 0, lane, modifiers.space, count * size),
                      data);
  });
}

// The inputs are the two addresses, the size, and how much of it is read; zeros fill the rest.
inline void start_copy(Step& step) {
  const int last = step.instruction.input_count - 1;
  step.forbid(step.undefined_input(last), "the size of a cp.async is undefined");
  for_lanes(step.active, [&](int lane) {
    const u32 size = step.input<u32>(2, lane), read = step.input<u32>(last, lane);
    const Access to = access_at(step, 0, lane, kShared, size);
    to.check((size == 4 || size == 8 || size == 16) && read <= size, "a cp.async has a bad size");
    Data data;
    if (read) {
      Access from = access_at(step, 1, lane, kGlobal, size);
      from.size = read;
      data = step.memory.load(kGlobal, from);
    }
    step.memory.shared.start_copy(to, data);
  });
}

template <bool Commit, bool Wait>
void finish_copies(Step& step) {
  for_lanes(step.active, [&](int lane) {
    const int thread = step.first_thread + lane;
    if (Commit) step.memory.shared.commit_copies(thread);
    if (Wait) step.memory.shared.wait_for_copies(thread, Commit ? 0 : step.input<u32>(0, lane));
  });
}

inline void define_transfers(Operations& all) {
  all.define("ld", load);
  all.define("st", store);
  all.define("cp.async", start_copy);
  all.define("cp.async.commit_group", finish_copies<true, false>);
  all.define("cp.async.wait_group", finish_copies<false, true>);
  all.define("cp.async.wait_all", finish_copies<true, true>);
  all.define("cvta.u64", [](Step& step) {
    step.map<u64>([window = window_of(step.modifiers.space)](u64 a) { return a + window; });
  });
  all.define("cvta.to.u64", [](Step& step) {
    step.map<u64>([window = window_of(step.modifiers.space)](u64 a) { return a - window; });
  });
}

}  // namespace ptx
