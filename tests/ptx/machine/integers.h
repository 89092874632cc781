// Integer arithmetic, with and without the carry flag.
#pragma once
#include <algorithm>

#include "step.h"

namespace ptx {

template <class T>
constexpr u32 kBits = 8 * sizeof(T);

// Twice as wide as T, and signed if T is.
template <class T>
using Wide = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128, std::conditional_t<sizeof(T) == 4, s64, s32>>,
    std::conditional_t<sizeof(T) == 8, __uint128_t, std::conditional_t<sizeof(T) == 4, u64, u32>>>;

template <class T>
T high_product(T a, T b) {
  return T(Wide<T>(a) * b >> kBits<T>);
}

// Division by zero gives a value that the ISA leaves unspecified.
template <class T, bool Remainder>
void divide(Step& step) {
  step.undefined |= lanes_where([&](int lane) { return step.input<T>(1, lane) == 0; });
  step.map<T, T>([](T a, T b) {
    if (b == 0) return T(0);
    if (std::is_signed_v<T> && b == T(-1)) return T(Remainder ? 0 : -a);  // The host would trap.
    return T(Remainder ? a % b : a / b);
  });
}

// Sums wrap, as the machine is compiled with -fwrapv.
template <class T>
void define_integer(Operations& all, const std::string& type) {
  all.define_map<T, T>("add" + type, [](T a, T b) { return T(a + b); });
  all.define_map<T, T>("sub" + type, [](T a, T b) { return T(a - b); });
  all.define_map<T, T>("mul.lo" + type, [](T a, T b) { return T(a * b); });
  all.define_map<T, T>("mul.hi" + type, [](T a, T b) { return high_product(a, b); });
  all.define_map<T, T, T>("mad.lo" + type, [](T a, T b, T c) { return T(a * b + c); });
  all.define_map<T, T, T>("mad.hi" + type, [](T a, T b, T c) { return T(high_product(a, b) + c); });
  all.define_map<T, T>("min" + type, [](T a, T b) { return T(a < b ? a : b); });
  all.define_map<T, T>("max" + type, [](T a, T b) { return T(a > b ? a : b); });
  all.define("div" + type, divide<T, false>);
  all.define("rem" + type, divide<T, true>);
  all.define("setp" + type, [](Step& step) {
    step.map<T, T>([holds = step.modifiers.relations](T a, T b) { return compare(a, b, holds); });
  });
  if constexpr (sizeof(T) < 8) {
    using W = Wide<T>;
    all.define_map<T, T>("mul.wide" + type, [](T a, T b) { return W(a) * b; });
    all.define_map<T, T, W>("mad.wide" + type, [](T a, T b, W c) { return W(a) * b + c; });
  }
  if constexpr (std::is_signed_v<T>) {
    all.define_map<T>("neg" + type, [](T a) { return T(-a); });
    all.define_map<T>("abs" + type, [](T a) { return T(a < 0 ? -a : a); });
  }
}

// The flag comes in as the last input and goes out as the second output. `total` gives the whole
// sum, whose first bit beyond T is the carry or the borrow.
template <class T, auto total>
void with_carry(Step& step) {
  const int flag = step.instruction.input_count - 1;
  const auto totals = each_lane([&](int lane) {
    const auto input = [&](int i) { return step.input<T>(i, lane); };
    return total(input(0), input(1), input(2), Wide<T>(step.input<u32>(flag, lane)));
  });
  step.output(0, each_lane([&](int lane) { return T(totals[lane]); }));
  step.output(1, each_lane([&](int lane) { return u32(totals[lane] >> kBits<T> & 1); }));
}

template <class T>
struct Totals {
  using W = Wide<T>;
  static W add(T a, T b, T, W carry) { return carry + a + b; }
  static W subtract(T a, T b, T, W borrow) { return a - (b + borrow); }
  static W add_low(T a, T b, T c, W carry) { return carry + T(a * b) + c; }
  static W add_high(T a, T b, T c, W carry) { return carry + high_product(a, b) + c; }
};

template <class T>
void define_carries(Operations& all, const std::string& type) {
  all.define("addc" + type, with_carry<T, Totals<T>::add>);
  all.define("subc" + type, with_carry<T, Totals<T>::subtract>);
  all.define("madc.lo" + type, with_carry<T, Totals<T>::add_low>);
  all.define("madc.hi" + type, with_carry<T, Totals<T>::add_high>);
}

inline void define_integers(Operations& all) {
  define_integer<u16>(all, ".u16");
  define_integer<u32>(all, ".u32");
  define_integer<u64>(all, ".u64");
  define_integer<s16>(all, ".s16");
  define_integer<s32>(all, ".s32");
  define_integer<s64>(all, ".s64");
  define_carries<u32>(all, ".u32");
  define_carries<u64>(all, ".u64");
}

}  // namespace ptx
