// The 32 threads of a warp run an instruction together, so each value comes 32 at a time.
#pragma once
#include <array>
#include <bit>
#include <cstdint>

namespace ptx {

constexpr int kWarpSize = 32;

template <class T>
using Lanes = std::array<T, kWarpSize>;

using Mask = uint32_t;  // a bit for each lane
constexpr Mask kAllLanes = ~Mask(0);

inline bool has(Mask mask, int lane) { return mask >> lane & 1; }
inline int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class Function>
void for_lanes(Mask mask, Function function) {
  for (; mask; mask &= mask - 1) function(first_lane(mask));
}

template <class Function>
auto each_lane(Function function) {
  Lanes<decltype(function(0))> values;
  for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = function(lane);
  return values;
}

template <class Function>
Mask lanes_where(Function holds) {
  Mask mask = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) mask |= Mask(holds(lane)) << lane;
  return mask;
}

// It holds unsigned bits. Values of up to 32 leave the high words alone, which halves the work.
struct Register {
  Lanes<uint32_t> low, high;

  template <class Bits>
  Bits get(int lane) const {
    if constexpr (sizeof(Bits) == 8) return uint64_t(high[lane]) << 32 | low[lane];
    return Bits(low[lane]);
  }

  template <class Bits>
  void set(const Lanes<Bits>& values, Mask lanes) {
    merge(low, each_lane([&](int lane) { return uint32_t(values[lane]); }), lanes);
    if constexpr (sizeof(Bits) == 8) {
      merge(high, each_lane([&](int lane) { return uint32_t(values[lane] >> 32); }), lanes);
    }
  }

  Mask true_lanes() const {
    return lanes_where([&](int lane) { return low[lane] & 1; });
  }

 private:
  static void merge(Lanes<uint32_t>& words, const Lanes<uint32_t>& fresh, Mask lanes) {
    if (lanes == kAllLanes) {
      words = fresh;
      return;
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const uint32_t taken = -(lanes >> lane & 1);
      words[lane] = (fresh[lane] & taken) | (words[lane] & ~taken);
    }
  }
};

}  // namespace ptx
