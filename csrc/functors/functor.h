// A functor is a formula with no loop, dtype or layout. On a pack V it provides
//
//   V value(V x, const Arguments&)
//   V backward(V x, V grad, const Arguments&, Sums&)   which returns grad * slope
//
// A skeleton supplies the other two types:
//
//   arguments.sizes          the call's Sizes
//   arguments.parameter(j)   column j of the table, as a V
//   arguments.constant(j)    as a V
//   arguments.noise()        a draw from U(0, 1) for each element, as a V
//   sums.wanted()            whether anyone needs parameter gradients
//   sums.add(j, a, b)        adds a * b to the gradient of column j
//
// A backward pass that needs the value calls both, and the compiler shares their common steps.
// It cannot do so across a branch. A functor with one has a type Point<V> and a function `point`,
// which takes those steps once. Its result then stands for x: see point_of.
#pragma once
#include "call.h"
#include "math/primitives.h"

namespace fa {
namespace {

template <class... Functors>
struct FunctorList {};

template <class Functor, class = void>
constexpr bool kHasPoint = false;
template <class Functor>
constexpr bool kHasPoint<Functor, std::void_t<typename Functor::template Point<float>>> = true;

// What `value` and `backward` take as x.
template <class Functor, class V, class Arguments>
FA_INLINE auto point_of(const V& x, const Arguments& arguments) {
  if constexpr (kHasPoint<Functor>) {
    return Functor::point(x, arguments);
  } else {
    return x;
  }
}

template <int Width, int Constants, bool Noisy, bool Centered>
struct FixedForm {
  // The most columns that the table has. With `fixed_loops`, each j is known when compiling.
  static constexpr int max_width = Width;
  static constexpr bool fixed_loops = true;
  static constexpr bool noisy = Noisy;
  // The row statistics that it may be called with, and whether parameters may be per channel.
  static constexpr Rows rows = Centered ? kRowsCentered : kRowsUnchanged;
  static constexpr bool channelwise = Width > 0;

  // A call goes to the first functor of its name that accepts its sizes.
  static bool accepts(Sizes) { return true; }

  // Turns Op.constants into what arguments.constant gives, on the host. Scalar is the compute type.
  template <class Scalar>
  static void prepare(const double* given, Scalar* constants) {
    for (int j = 0; j < Constants; ++j) constants[j] = Scalar(given[j]);
  }
};

}  // namespace
}  // namespace fa
