// Moves, selection, logic, shifts and bit fields. A predicate is the lowest bit of its register.
#pragma once
#include "integers.h"

namespace ptx {

template <class T>
T low_bits(u32 count) {
  return count >= kBits<T> ? T(-1) : T((T(1) << count) - 1);
}

template <class T>
T shift_left(T a, u32 count) {
  return count >= kBits<T> ? T(0) : T(a << count);
}

template <class T>
T shift_right(T a, u32 count) {
  return count >= kBits<T> ? T(a < 0 ? -1 : 0) : T(a >> count);
}

template <class T>
T extract_field(T a, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  const T shifted = shift_right(a, start), field = T(low_bits<BitsOf<T>>(length));
  const bool negative = std::is_signed_v<T> && length && shift_right(shifted, length - 1) & 1;
  return negative ? shifted | ~field : shifted & field;
}

template <class T>
T insert_field(T field, T base, u32 start, u32 length) {
  const T place = shift_left(low_bits<T>(length & 0xff), start & 0xff);
  return (base & ~place) | (shift_left(field, start & 0xff) & place);
}

inline u32 permute_bytes(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 selector = selectors >> 4 * i, byte = (u64(b) << 32 | a) >> 8 * (selector & 7) & 0xff;
    const bool sign_only = selector & 8;
    result |= (sign_only ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

template <bool Left, bool Clamp>
void funnel_shift(Step& step) {
  step.map<u32, u32, u32>([](u32 low, u32 high, u32 count) {
    const u64 both = u64(high) << 32 | low;
    count = Clamp ? std::min(count, 32u) : count & 31;
    return u32(Left ? both << count >> 32 : both >> count);
  });
}

// Only the chosen input has to be defined.
template <class T>
void select(Step& step) {
  const Mask first = step.source(2).true_lanes();
  step.undefined = step.undefined_input(2) | (step.undefined_input(0) & first) |
                   (step.undefined_input(1) & ~first);
  step.map<T, T, u32>([](T a, T b, u32 condition) { return condition & 1 ? a : b; });
}

// `and` or `or`. One input that is defined and `Decisive` settles the result.
template <bool Decisive>
void combine_predicates(Step& step) {
  for (int i : {0, 1}) {
    const Mask is_true = step.source(i).true_lanes();
    step.undefined &= step.undefined_input(i) | (Decisive ? ~is_true : is_true);
  }
  step.map<u32, u32>([](u32 a, u32 b) { return Decisive ? a | b : a & b; });
}

// mov between a register and the vector of its parts, lowest first.
template <class T>
void pack(Step& step) {
  const int parts = step.instruction.input_count, width = kBits<T> / parts;
  Lanes<T> whole = {};
  for (int i = 0; i < parts; ++i) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      whole[lane] |= (step.input<u32>(i, lane) & low_bits<T>(width)) << i * width;
    }
  }
  step.output(0, whole);
}

template <class T>
void unpack(Step& step) {
  const int parts = step.instruction.output_count, width = kBits<T> / parts;
  const auto whole = each_lane([&](int lane) { return step.input<T>(0, lane); });
  for (int i = 0; i < parts; ++i) {
    const T part = low_bits<T>(width);
    step.output(i, each_lane([&](int lane) { return u32(whole[lane] >> i * width & part); }));
  }
}

template <class T>
void define_bits(Operations& all, const std::string& width) {
  using Signed = std::make_signed_t<T>;
  const std::string type = ".b" + width;
  for (const char* kind : {".b", ".u", ".s", ".f"}) {
    all.define_map<T>("mov" + (kind + width), [](T a) { return a; });
    all.define("selp" + (kind + width), select<T>);
  }
  all.define_map<T, T>("and" + type, [](T a, T b) { return T(a & b); });
  all.define_map<T, T>("or" + type, [](T a, T b) { return T(a | b); });
  all.define_map<T, T>("xor" + type, [](T a, T b) { return T(a ^ b); });
  all.define_map<T>("not" + type, [](T a) { return T(~a); });
  all.define("setp" + type, [](Step& step) {
    step.map<T, T>([holds = step.modifiers.relations](T a, T b) { return compare(a, b, holds); });
  });
  all.define_map<T, u32>("shl" + type, [](T a, u32 count) { return shift_left(a, count); });
  for (const char* kind : {".b", ".u"}) {
    all.define_map<T, u32>("shr" + (kind + width), [](T a, u32 n) { return shift_right(a, n); });
  }
  all.define_map<Signed, u32>("shr.s" + width, [](Signed a, u32 n) { return shift_right(a, n); });
  if constexpr (sizeof(T) > 2) {
    const auto extract = [](auto a, u32 start, u32 n) { return extract_field(a, start, n); };
    all.define_map<T, u32, u32>("bfe.u" + width, extract);
    all.define_map<Signed, u32, u32>("bfe.s" + width, extract);
    all.define_map<T, T, u32, u32>("bfi" + type, [](auto... all) { return insert_field(all...); });
    all.define_map<T>("clz" + type, [](T a) { return u32(std::countl_zero(a)); });
    all.define_map<T>("popc" + type, [](T a) { return u32(std::popcount(a)); });
    all.define("pack" + type, pack<T>);
    all.define("unpack" + type, unpack<T>);
  }
}

inline void define_bits(Operations& all) {
  define_bits<u16>(all, "16");
  define_bits<u32>(all, "32");
  define_bits<u64>(all, "64");
  all.define_map<u32>("mov.pred", [](u32 a) { return a; });
  all.define_map<u32>("not.pred", [](u32 a) { return ~a; });
  all.define_map<u32, u32>("xor.pred", [](u32 a, u32 b) { return a ^ b; });
  all.define("and.pred", combine_predicates<false>);
  all.define("or.pred", combine_predicates<true>);
  all.define_map<u32, u32, u32>("prmt.b32", [](auto... all) { return permute_bytes(all...); });
  all.define_map<u32, u32, u32, u32>("lop3.b32", [](auto... all) { return look_up_bits(all...); });
  all.define("shf.l.wrap.b32", funnel_shift<true, false>);
  all.define("shf.l.clamp.b32", funnel_shift<true, true>);
  all.define("shf.r.wrap.b32", funnel_shift<false, false>);
  all.define("shf.r.clamp.b32", funnel_shift<false, true>);
}

}  // namespace ptx
