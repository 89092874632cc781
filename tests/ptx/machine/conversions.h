// cvt. An integer fills all 64 bits of its register, which may be wider than its type.
#pragma once
#include "formats.h"

namespace ptx {

inline void convert_integer(Step& step) {
  const Type to = step.modifiers.type, from = step.modifiers.source_type;
  step.map<u64>([=](u64 a) { return extended(extended(a, from), to); });
}

template <class To>
void convert_from_integer(Step& step) {
  using Number = typename To::Number;
  const To to(step.modifiers);
  const Type from = step.modifiers.source_type;
  step.map<u64>([=](u64 a) {
    a = extended(a, from);
    return to.encode(from.is_signed ? Number(s64(a)) : Number(a));
  });
}

// What is out of range is clamped.
template <class From>
void convert_to_integer(Step& step) {
  const From from(step.modifiers);
  const Type to = step.modifiers.type;
  const bool either_is_64 = to.bits == 64 || sizeof(typename From::Bits) == 8;
  const u64 of_nan = either_is_64 ? extended(u64(1) << (to.bits - 1), to) : 0;
  const u64 most = ~u64(0) >> (64 - to.bits + to.is_signed);
  const double end = std::ldexp(1.0, to.bits - to.is_signed);
  step.map<typename From::Bits>([=](auto bits) {
    const double x = std::nearbyint(double(from.decode(bits)));
    if (x != x) return of_nan;
    if (x >= end) return most;
    return to.is_signed ? u64(s64(std::max(x, -end))) : u64(std::max(x, 0.0));
  });
}

template <class To, class From>
void convert_float(Step& step) {
  const To to(step.modifiers);
  const From from(step.modifiers);
  const bool to_integral = step.modifiers.to_integral;
  step.map<typename From::Bits>([=](auto bits) {
    const auto x = from.decode(bits);
    return to.encode(typename To::Number(to_integral ? std::nearbyint(x) : x));
  });
}

// The first input goes to the high half.
template <class To>
void convert_pair(Step& step) {
  const To to(step.modifiers);
  step.map<float, float>([=](float a, float b) { return u32(to.encode(a)) << 16 | to.encode(b); });
}

template <class Format>
void define_half_conversions(Operations& all, const std::string& type) {
  all.define("cvt.f32" + type, convert_float<Float32, Format>);
  all.define("cvt.f64" + type, convert_float<Float64, Format>);
  all.define("cvt" + type + ".f32", convert_float<Format, Float32>);
  all.define("cvt" + type + ".f64", convert_float<Format, Float64>);
  all.define("cvt" + type + "x2.f32", convert_pair<Format>);
}

template <class Format>
void define_full_conversions(Operations& all, const std::string& type) {
  all.define("cvt" + type + ".integer", convert_from_integer<Format>);
  all.define("cvt.integer" + type, convert_to_integer<Format>);
  all.define("cvt" + type + ".f32", convert_float<Format, Float32>);
  all.define("cvt" + type + ".f64", convert_float<Format, Float64>);
}

inline void define_conversions(Operations& all) {
  all.define("cvt.integer.integer", convert_integer);
  define_half_conversions<Float16>(all, ".f16");
  define_half_conversions<BFloat16>(all, ".bf16");
  define_full_conversions<Float32>(all, ".f32");
  define_full_conversions<Float64>(all, ".f64");
}

}  // namespace ptx
