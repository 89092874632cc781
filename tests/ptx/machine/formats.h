// The floating-point formats: how each one's bits become a Number of the host, and back.
#pragma once
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "step.h"

namespace ptx {

template <class Number>
Number saturated(Number x) {
  return x > 1 ? 1 : x > 0 ? x : 0;  // NaN becomes +0.
}

// Only float32 takes .ftz and .sat.
struct Float32 {
  using Bits = u32;
  using Number = float;
  float least;
  bool saturate;

  explicit Float32(const Modifiers& modifiers)
      : least(modifiers.flush ? FLT_MIN : 0), saturate(modifiers.saturate) {}

  float flushed(float x) const { return std::fabs(x) < least ? std::copysign(0.f, x) : x; }
  float decode(u32 bits) const { return flushed(std::bit_cast<float>(bits)); }
  // No sign or payload of a NaN is promised, so none is kept.
  u32 encode(float x) const {
    x = flushed(saturate ? saturated(x) : x);
    return x != x ? 0x7fffffff : std::bit_cast<u32>(x);
  }
};

struct Float64 {
  using Bits = u64;
  using Number = double;

  explicit Float64(const Modifiers&) {}
  double decode(u64 bits) const { return std::bit_cast<double>(bits); }
  u64 encode(double x) const { return std::bit_cast<u64>(x); }
};

// A 16-bit format. A double has so many more bits that a sum or a product rounds as if only once.
template <int Fraction>
struct Half {
  using Bits = u16;
  using Number = double;
  static constexpr int kLeastExponent = 2 - (1 << (14 - Fraction));
  static constexpr int kUnit = 1 << Fraction, kInfinity = 0x8000 - kUnit;

  explicit Half(const Modifiers&) {}

  static double power_of_two(int exponent) {
    return std::bit_cast<double>(u64(exponent + 1023) << 52);
  }

  double decode(u16 bits) const {
    const int magnitude = bits & 0x7fff, binade = std::max(magnitude / kUnit - 1, 0);
    const double finite =
        (magnitude - binade * kUnit) * power_of_two(kLeastExponent + binade - Fraction);
    const double value = magnitude < kInfinity ? finite : magnitude == kInfinity ? INFINITY : NAN;
    return bits >> 15 ? -value : value;
  }

  // To nearest, with ties to even. A carry out of the fraction moves on to the next binade.
  u16 encode(double x) const {
    if (x != x) return 0x7fff;
    const double magnitude = std::min(std::fabs(x), 0x1p200);
    const int exponent = std::max(int(std::bit_cast<u64>(magnitude) >> 52) - 1023, kLeastExponent);
    const int units = int(std::nearbyint(magnitude * power_of_two(Fraction - exponent)));
    return std::signbit(x) << 15 | std::min((exponent - kLeastExponent) * kUnit + units, kInfinity);
  }
};

using Float16 = Half<10>;
using BFloat16 = Half<7>;

// Runs `function` on the `Count` inputs as numbers. The host's rounding mode is the instruction's.
template <class Format, int Count, class Function>
void map_numbers(Step& step, Function function) {
  const Format format(step.modifiers);
  [&]<int... I>(std::integer_sequence<int, I...>) {
    step.output(0, each_lane([&](int lane) {
                  return format.encode(
                      function(format.decode(step.input<typename Format::Bits>(I, lane))...));
                }));
  }(std::make_integer_sequence<int, Count>{});
}

// The same on each half of a pair, as in .bf16x2.
template <class Format, int Count, class Function>
void map_pairs(Step& step, Function function) {
  const Format format(step.modifiers);
  [&]<int... I>(std::integer_sequence<int, I...>) {
    step.output(
        0, each_lane([&](int lane) {
          const auto half = [&](int shift) -> u32 {
            return format.encode(function(format.decode(step.input<u32>(I, lane) >> shift)...));
          };
          return half(16) << 16 | half(0);
        }));
  }(std::make_integer_sequence<int, Count>{});
}

}  // namespace ptx
