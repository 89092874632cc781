// The approximate instructions. Each errs by as much as the ISA allows, so that a kernel which
// passes here does not count on more. Only the special cases that the ISA lists are exact.
#pragma once
#include <numbers>

#include "formats.h"

namespace ptx {

// The result that is wanted, and how far from it the instruction's may lie.
struct Bound {
  double exact, error;
};

inline double ulp(double x) {
  int exponent;
  std::frexp(x, &exponent);
  return std::ldexp(1.0, std::max(exponent, FLT_MIN_EXP) - FLT_MANT_DIG);
}

inline Bound within_ulps(double exact, int ulps) { return {exact, exact ? ulps * ulp(exact) : 0}; }
inline Bound within_ratio(double exact, double ratio) { return {exact, std::fabs(exact) * ratio}; }

// The float that is furthest from the exact result on one side, and still within the bound.
inline float worst(Bound bound, bool above) {
  const float nearest = float(bound.exact);
  if (!std::isfinite(nearest) || !bound.error) return nearest;
  const double limit = bound.exact + (above ? bound.error : -bound.error);
  float result = float(std::clamp<double>(limit, -FLT_MAX, FLT_MAX));
  if (std::fabs(result - bound.exact) > bound.error) result = std::nextafter(result, nearest);
  return result;
}

// An error in ulps or in proportion never changes the sign, nor makes something of an underflow.
inline float worst_of_same_sign(Bound bound, bool above) {
  const float nearest = float(bound.exact), result = worst(bound, above);
  return nearest && std::signbit(result) == std::signbit(nearest) ? result : nearest * 0;
}

// As on a GPU, equal arguments give equal results. Flipping the seed's last bit flips every side.
inline bool errs_above(u64 argument, u64 seed) {
  u64 mixed = (argument + (seed >> 1)) * 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15;
  return (mixed >> 63 ^ seed) & 1;
}

template <int Count, auto choose = worst_of_same_sign, class Function>
void define_approximation(Operations& all, const std::string& name, Function) {
  all.define(name, [](Step& step) {
    map_numbers<Float32, Count>(step, [&](auto... x) {
      return choose(Function{}(x...),
                    errs_above((u64(std::bit_cast<u32>(x)) + ...), step.error_seed));
    });
  });
}

// Beyond 100 pi there is no promise at all, so any value in [-1, 1] may come.
inline Bound sine_bound(double exact, double x) {
  if (x == 0 || !std::isfinite(x)) return {exact, 0};
  if (std::fabs(x) > 100 * std::numbers::pi) return {0, 1};
  return {exact, std::exp2(std::fabs(x) <= 2 * std::numbers::pi ? -20.5 : -14.7)};
}

inline Bound quotient_bound(double a, double b) {
  if (std::fabs(b) > 0x1p126) return {a * std::copysign(0.0, b), 0};
  return within_ulps(a / b, 2);
}

// The float64 forms read and write only the high word. The ISA gives them no bound.
template <class Function>
void define_on_high_words(Operations& all, const std::string& name, Function) {
  all.define_map<double>(name, [](double x) {
    const auto high_word = [](double y) {
      const double flushed = std::fabs(y) < DBL_MIN ? std::copysign(0.0, y) : y;
      return std::bit_cast<double>(std::bit_cast<u64>(flushed) >> 32 << 32);
    };
    const double result = high_word(Function{}(high_word(x)));
    return x != x || result != result ? u64(0x7fffffff) << 32 : std::bit_cast<u64>(result);
  });
}

inline void define_approximations(Operations& all) {
  define_approximation<1>(all, "rcp.approx.f32", [](double x) { return within_ulps(1 / x, 1); });
  define_approximation<2>(all, "div.approx.f32",
                          [](double a, double b) { return quotient_bound(a, b); });
  define_approximation<2>(all, "div.full.f32",
                          [](double a, double b) { return within_ulps(a / b, 2); });
  define_approximation<1>(all, "sqrt.approx.f32",
                          [](double x) { return within_ratio(std::sqrt(x), 0x1p-23); });
  define_approximation<1>(all, "rsqrt.approx.f32", [](double x) {
    return within_ratio(1 / std::sqrt(x), std::exp2(-22.9));
  });
  define_approximation<1>(all, "ex2.approx.f32", [](double x) {
    return within_ulps(float(std::exp2(x)), x ? 2 : 0);  // counted from the rounded result
  });
  define_approximation<1>(all, "tanh.approx.f32", [](double x) {
    return within_ratio(std::tanh(x), std::fabs(x) < FLT_MIN || std::isinf(x) ? 0 : 0x1p-11);
  });
  define_approximation<1, worst>(all, "lg2.approx.f32", [](double x) {
    return x > 0.5 && x < 2 ? Bound{std::log2(x), 0x1p-22} : within_ratio(std::log2(x), 0x1p-22);
  });
  define_approximation<1, worst>(all, "sin.approx.f32",
                                 [](double x) { return sine_bound(std::sin(x), x); });
  define_approximation<1, worst>(all, "cos.approx.f32",
                                 [](double x) { return sine_bound(std::cos(x), x); });
  define_on_high_words(all, "rcp.approx.f64", [](double x) { return 1 / x; });
  define_on_high_words(all, "rsqrt.approx.f64", [](double x) { return 1 / std::sqrt(x); });
}

}  // namespace ptx
