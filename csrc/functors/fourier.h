// The Fourier series. Sizes: (K, whether omega is the table's last column). Constant: omega.
#pragma once
#include "functors/functor.h"

namespace fa {
namespace {

// Harmonics is 2, with omega learned or not; or 0 for any K and either omega.
template <int Harmonics, bool LearnsOmega = true>
struct Fourier {
  static constexpr const char* name = "fourier";
  static constexpr int max_width = 2 * (Harmonics ? Harmonics : 64) + 1 + LearnsOmega;
  static constexpr bool fixed_loops = Harmonics > 0;
  static constexpr bool noisy = false;
  static constexpr Rows rows = kRowsUnchanged;
  static constexpr bool channelwise = true;

  static bool accepts(Sizes sizes) {
    return !Harmonics || (sizes.first == Harmonics && sizes.second == LearnsOmega);
  }

  template <class Scalar>
  static void prepare(const double* given, Scalar* constants) {
    constants[0] = Scalar(given[0]), constants[1] = Scalar(given[0] / kPi);
  }

  template <class V, class Arguments>
  FA_INLINE static V value(V x, const Arguments& arguments) {
    const int count = harmonics(arguments);
    const auto z = first_harmonic(x, arguments);
    if constexpr (Harmonics == 2) {
      const V a2 = arguments.parameter(2), b2 = arguments.parameter(4);
      const V of_cos = arguments.parameter(1) + (a2 + a2) * z.cos + (b2 + b2) * z.sin;
      return (arguments.parameter(0) - a2) + arguments.parameter(3) * z.sin + of_cos * z.cos;
    } else {
      // Horner's rule for the real part of the sum of (a_k - i b_k) z^k.
      V a = arguments.parameter(count), b = arguments.parameter(2 * count);
      for (int k = count - 1; k > 0; --k) {
        const V next = arguments.parameter(k) + a * z.cos + b * z.sin;
        b = arguments.parameter(count + k) + b * z.cos - a * z.sin;
        a = next;
      }
      return arguments.parameter(0) + a * z.cos + b * z.sin;
    }
  }

  template <class V, class Arguments, class Sums>
  FA_INLINE static V backward(V x, V grad, const Arguments& arguments, Sums& sums) {
    return grad * slope_and_sums(x, grad, arguments, sums) * slope_factor<V>(arguments);
  }

 protected:
  // The slope is with respect to the angle; but a fixed omega at K = 2 is folded into it.
  static constexpr bool kFolded = Harmonics == 2 && !LearnsOmega;

  template <class V, class Arguments>
  FA_INLINE static V slope_factor(const Arguments& arguments) {
    return kFolded ? V(1.0) : omega<V>(arguments);
  }

  template <class V, class Arguments, class Sums>
  FA_INLINE static V slope_and_sums(V x, V grad, const Arguments& arguments, Sums& sums) {
    const int count = harmonics(arguments);
    const auto z = first_harmonic(x, arguments);
    V slope;
    if constexpr (Harmonics == 2) {
      const V w = kFolded ? omega<V>(arguments) : V(1.0), b2 = arguments.parameter(4);
      const V of_cos = w * arguments.parameter(3) + 4.0 * w * b2 * z.cos -
                       4.0 * w * arguments.parameter(2) * z.sin;
      slope = of_cos * z.cos - (w * arguments.parameter(1) * z.sin + 2.0 * w * b2);
      if (sums.wanted()) {
        const V with_cos = grad * z.cos, doubled = with_cos + with_cos;
        sums.add(1, with_cos, V(1.0)), sums.add(2, doubled * z.cos - grad, V(1.0));
        sums.add(3, grad, z.sin), sums.add(4, doubled, z.sin);
      }
    } else {
      // Angle addition. The Chebyshev recurrence is cheaper, and too inexact at K = 64.
      auto power = z;
      V order = 1.0;
      slope = 0.0;
      for (int k = 1;; ++k, order = order + 1.0) {
        slope = slope + order * arguments.parameter(count + k) * power.cos -
                order * arguments.parameter(k) * power.sin;
        if (sums.wanted()) sums.add(k, grad, power.cos), sums.add(count + k, grad, power.sin);
        if (k == count) break;
        power = {power.cos * z.cos - power.sin * z.sin, power.sin * z.cos + power.cos * z.sin};
      }
    }
    if (sums.wanted()) {
      sums.add(0, grad, V(1.0));
      if (learns_omega(arguments)) sums.add(2 * count + 1, grad * slope, x);
    }
    return slope;
  }

  template <class Arguments>
  FA_INLINE static int harmonics(const Arguments& arguments) {
    return Harmonics ? Harmonics : arguments.sizes.first;
  }

  template <class Arguments>
  FA_INLINE static bool learns_omega(const Arguments& arguments) {
    return Harmonics ? LearnsOmega : arguments.sizes.second;
  }

  template <class V, class Arguments>
  FA_INLINE static V omega(const Arguments& arguments) {
    if (learns_omega(arguments)) return arguments.parameter(2 * harmonics(arguments) + 1);
    return arguments.constant(0);
  }

  template <class V, class Arguments>
  FA_INLINE static CosSin<V> first_harmonic(const V& x, const Arguments& arguments) {
    if constexpr (kIsDouble<V>) {
      return cos_sin(x * omega<V>(arguments));
    } else {
      // omega / pi is rounded once, which keeps the phase within two ulps of x.
      const V rate = learns_omega(arguments) ? narrow<V>(widen(omega<V>(arguments)) * (1 / kPi))
                                             : V(arguments.constant(1));
      return cos_sin_of_half_turns(x, rate);
    }
  }
};

}  // namespace
}  // namespace fa
