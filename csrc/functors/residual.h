// A base activation plus a Fourier series. Sizes: the series', then the base's number.
// Constants: omega, and the base's own.
#pragma once
#include <limits>
#include <string_view>

#include "functors/fourier.h"
#include "generated_functors.h"

namespace fa {
namespace {

// A functor's place in BASES of fourier_act/contract/formulas/residual.py, or 0 if it has none.
template <class Functor>
constexpr int kBaseNumber = [] {
  const std::string_view bases[] = {"gelu", "gelu_tanh", "swish", "relu", "relu2"};
  int number = std::size(bases);
  while (number && bases[number - 1] != Functor::name) --number;
  return number;
}();

// The base is a branch at run time, the same for a whole call. That costs 5% on a CPU, where a copy
// of the loops for each base would take several times as long to build.
template <class Series>
struct Residual : Series {
  static constexpr const char* name = "residual";

  static bool accepts(Sizes sizes) {
    return Series::accepts(sizes) && (!sizes.third || has_base(GeneratedFunctors{}, sizes.third));
  }

  template <class Scalar>
  static void prepare(const double* given, Scalar* constants) {
    Series::prepare(given, constants);
    constants[kLimit] = Scalar(std::numeric_limits<Scalar>::max() / ::fabs(given[0]));
    constants[kOfBase] = Scalar(given[1]);
  }

  template <class V>
  struct Point {
    V x, base_value, base_slope;
  };

  template <class V, class Arguments>
  FA_INLINE static Point<V> point(const V& x, const Arguments& arguments) {
    Point<V> found = {in_range(x, arguments), 0.0, 0.0};
    take_base(GeneratedFunctors{}, x, arguments, found);
    return found;
  }

  template <class V, class Arguments>
  FA_INLINE static V value(const Point<V>& at, const Arguments& arguments) {
    return Series::value(at.x, arguments) + at.base_value;
  }

  template <class V, class Arguments, class Sums>
  FA_INLINE static V backward(const Point<V>& at, V grad, const Arguments& arguments, Sums& sums) {
    const V slope = Series::slope_and_sums(at.x, grad, arguments, sums);
    return grad * (slope * Series::template slope_factor<V>(arguments) + at.base_slope);
  }

 private:
  enum Constant : int { kLimit = 2, kOfBase };  // after the series' own

  template <class Arguments>
  struct OfBase {
    const Arguments& arguments;
    FA_INLINE auto constant(int j) const { return arguments.constant(kOfBase + j); }
  };

  // A build may hold only some of the generated functors.
  template <class... Functors>
  static bool has_base(FunctorList<Functors...>, int number) {
    return ((kBaseNumber<Functors> == number) || ...);
  }

  template <class... Functors, class V, class Arguments>
  FA_INLINE static void take_base(FunctorList<Functors...>, const V& x, const Arguments& arguments,
                                  Point<V>& at) {
    (void)(try_base<Functors>(x, arguments, at) || ...);
  }

  template <class Base, class V, class Arguments>
  FA_INLINE static bool try_base(const V& x, const Arguments& arguments, Point<V>& at) {
    if constexpr (kBaseNumber<Base> > 0) {
      // The hint gives the earlier bases, GELU above all, the better choice of registers.
      if (__builtin_expect(arguments.sizes.third == kBaseNumber<Base>, true)) {
        OfBase<Arguments> own = {arguments};
        at.base_value = Base::value(x, own);
        at.base_slope = Base::backward(x, V(1.0), own, own);  // It has no sums to add to.
        return true;
      }
    }
    return false;
  }

  // Where the angle is not finite the series is taken at 0, so that one of zeros adds nothing.
  template <class V, class Arguments>
  FA_INLINE static V in_range(const V& x, const Arguments& arguments) {
    if (Series::learns_omega(arguments)) {
      return where<V>(abs(x * Series::template omega<V>(arguments)) < INFINITY, x, 0.0);
    }
    return where<V>(abs(x) < arguments.constant(kLimit), x, 0.0);
  }
};

}  // namespace
}  // namespace fa
