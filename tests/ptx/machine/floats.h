// The floating-point instructions whose results IEEE 754 or the ISA fixes.
#pragma once
#include "formats.h"

namespace ptx {

// -0 is less than +0. A NaN loses to a number, unless `NanWins`.
template <bool Max, bool NanWins, bool XorSign>
struct Extreme {
  template <class Number>
  Number operator()(Number a, Number b) const {
    const Number sign = std::copysign(Number(1), a) * std::copysign(Number(1), b);
    if (XorSign) a = std::fabs(a), b = std::fabs(b);
    const bool a_is_less = a < b || (a == b && std::signbit(a));
    Number result = a_is_less != Max ? a : b;
    if (a != a)
      result = NanWins ? a : b;
    else if (b != b)
      result = NanWins ? b : a;
    return XorSign ? std::copysign(result, sign) : result;
  }
};

template <class Format>
struct FloatOperations {
  using Bits = typename Format::Bits;
  using Number = typename Format::Number;
  static constexpr bool kIsHalf = sizeof(Bits) == 2;

  Operations& all;
  std::string type;

  template <int Count, class Function>
  void define(const std::string& name, Function) {
    all.define(name + type, [](Step& step) { map_numbers<Format, Count>(step, Function{}); });
    if constexpr (kIsHalf) {
      all.define(name + type + "x2", [](Step& s) { map_pairs<Format, Count>(s, Function{}); });
    }
  }

  template <bool Max>
  void define_extreme(const std::string& name) {
    define<2>(name, Extreme<Max, false, false>{});
    if constexpr (sizeof(Bits) < 8) define<2>(name + ".NaN", Extreme<Max, true, false>{});
    if constexpr (sizeof(Bits) == 4) {
      define<2>(name + ".xorsign.abs", Extreme<Max, false, true>{});
      define<2>(name + ".NaN.xorsign.abs", Extreme<Max, true, true>{});
    }
  }

  // For a pair, the first output is of the low halves and the second of the high ones.
  template <class Word>
  static void set_predicates(Step& step) {
    const Format format(step.modifiers);
    const int relations = step.modifiers.relations;
    for (size_t half = 0; half < sizeof(Word) / sizeof(Bits); ++half) {
      step.output(half, each_lane([&](int lane) {
                    const auto input = [&](int i) {
                      return format.decode(step.input<Word>(i, lane) >> 16 * half);
                    };
                    return compare(input(0), input(1), relations);
                  }));
    }
  }

  void define_all() {
    define<2>("add", [](Number a, Number b) { return a + b; });
    define<2>("sub", [](Number a, Number b) { return a - b; });
    define<2>("mul", [](Number a, Number b) { return a * b; });
    define<1>("neg", [](Number a) { return -a; });
    define<1>("abs", [](Number a) { return std::fabs(a); });
    define_extreme<false>("min");
    define_extreme<true>("max");
    all.define("setp" + type, set_predicates<Bits>);
    if constexpr (kIsHalf) {
      all.define("setp" + type + "x2", set_predicates<u32>);
    } else {
      define<3>("fma", [](Number a, Number b, Number c) { return std::fma(a, b, c); });
      define<2>("div", [](Number a, Number b) { return a / b; });
      define<1>("rcp", [](Number a) { return 1 / a; });
      define<1>("sqrt", [](Number a) { return std::sqrt(a); });
      all.define_map<Number, Number>("copysign" + type, [](Number sign, Number magnitude) {
        return std::copysign(magnitude, sign);
      });
    }
  }
};

inline void define_floats(Operations& all) {
  FloatOperations<Float16>{all, ".f16"}.define_all();
  FloatOperations<BFloat16>{all, ".bf16"}.define_all();
  FloatOperations<Float32>{all, ".f32"}.define_all();
  FloatOperations<Float64>{all, ".f64"}.define_all();
}

}  // namespace ptx
