// The rational function P / Q. Sizes: (degree of P, degree of Q, Form). The table holds P's
// coefficients, then Q's, each from the lowest power up.
//
// Horner's rule can keep an estimate of its own rounding error. An element whose terms cancel too
// much, or come near overflow, is done again by rational_element.h. The estimate would double a
// CPU's work, so there each call first finds a radius within which no element needs it. A GPU's
// table is out of the host's reach.
#pragma once
#include "functors/functor.h"
#include "functors/rational_element.h"

namespace fa {
namespace {

// kNear^7 is the last power to fit float32. Higher degrees are evaluated in float64.
constexpr int kMaxFloat32Degree = 7;

// The largest error estimates to trust, in roundings of 1 + abs(result). The promised bounds are 33
// and 67 roundings, and a slope's error can be several times its estimate.
constexpr double kValueRoundings = 12, kSlopeRoundings = 8;
// The range in which a radius is sought.
constexpr double kLeastRadius = 0.125, kLargestRadius = 32;
// A sum under an abs that is smaller than this may have been rounded to the wrong sign.
constexpr double kNearKink = 0x1p-18;

FA_INLINE bool likely(bool condition) { return __builtin_expect(condition, true); }

template <class Lane, int... I>
FA_INLINE bool all_hold(const Mask<Lane, I...>& mask) {
  const auto common = (mask.lanes[I] & ...);
#if defined(__CUDACC__)
  return common;
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_movemask_ps(__m256(common)) == 0xff;
#else
  uint64_t bits = ~uint64_t(0);
#pragma GCC unroll 8
  for (size_t i = 0; i < sizeof(Lane) / 8; ++i) bits &= U64(common)[i];
  return !~bits;
#endif
}

// x, negated where `sign` has its sign bit. Logic leaves the multipliers free, and a blend does
// not.
template <class V>
FA_INLINE V times_sign(const V& x, const V& sign) {
  if constexpr (std::is_same_v<typename V::Lane, double>) {
    return x * sign.each([](double s) { return ::copysign(1.0, s); });
  } else {
    return from_bits<V>(to_bits(x) ^ (to_bits(sign) & to_bits(-V(0.0))));
  }
}

// M and N are the degrees, or 0 for any. Wide evaluates in float64. With fixed degrees, IsA chooses
// between form A and forms B and N: a branch in the loop would cost a fifth of its speed.
template <int M, int N, bool Wide, bool IsA = false>
struct Rational {
  static constexpr const char* name = "rational";
  static constexpr int max_degree = Wide ? kMaxDegree : kMaxFloat32Degree;
  static constexpr int max_width = (M ? M + N : 2 * max_degree + 1) + 1;
  static constexpr bool fixed_loops = M > 0;
  static constexpr bool noisy = false;
  static constexpr Rows rows = kRowsScaled;
  // Every form takes a table per channel. The default has CPU loops of its own for that.
  static constexpr bool channelwise = IsA && !kOnGpu;

  static bool accepts(Sizes sizes) {
    if (!M) return sizes.first <= max_degree && sizes.second <= max_degree;
    if (sizes.third == kFormC || IsA != (sizes.third == kFormA)) return false;
    return sizes.first == M && sizes.second == N;
  }

  template <class Scalar>
  static void prepare(const double*, Scalar*) {}

#ifndef __CUDACC__
  // Sets constant 0 to the least radius of the table's rows. A group's rows are all the same.
  template <class Scalar>
  static void inspect(Sizes sizes, const Scalar* table, int64_t rows, Scalar* constants) {
    const RationalShape s = shape(sizes);
    double least = radius(s, table, kLargestRadius);
    for (; rows > 1; --rows, table += s.width()) {
      const Scalar* const next = table + s.width();
      if (memcmp(table, next, s.width() * sizeof(Scalar))) least = radius(s, next, least);
    }
    constants[0] = least;
  }

  // For float32, and at most `bound`. The estimates are taken as if nothing cancelled in P, and
  // they are then ratios of polynomials with positive terms, smooth enough for a coarse grid.
  template <class Scalar>
  static double radius(RationalShape s, const Scalar* table, double bound) {
    const double allowed = leniency(s);
    const Scalar* const d = table + s.start();
    double found = 0;
    for (double t = kLeastRadius; t <= bound; t *= 1.25) {
      // Each partial sum of Horner's rule is P less its lower terms, so `lower` bounds their error.
      double p = 0, p_slope = 0, lower = 0, power = 1;
      for (int k = 0; k <= s.m; ++k, power *= t) {
        const double term = ::fabs(table[k]) * power;
        p += term, p_slope += k * term, lower += k < s.m ? (s.m - 1 - k) * term : 0;
      }
      // Q is between `least` and `most`.
      double least = s.offset(), most = least, q_slope = 0;
      power = s.has_constant ? 1 : t;
      for (int k = !s.has_constant; k <= s.n; ++k, power *= t) {
        const double term = ::fabs(d[k]) * power;
        least += s.form == kFormA || (k % 2 == 0 && d[k] > 0) ? term : -term;
        most += term, q_slope += k * term;
      }
      const double spread = (p_slope + p * q_slope / least) / t;
      const bool calm = most < 1.5 * least && most < 0x1p40 &&
                        lower < kValueRoundings * allowed * least &&
                        spread < kSlopeRoundings * allowed * least;
      // A Q that is already steep at the grid's first point could hide a peak below it.
      if (!calm || (t == kLeastRadius && q_slope > least)) break;
      found = t;
    }
    return found;
  }
#endif

  template <class V, class Arguments>
  FA_INLINE static V value(V x, const Arguments& arguments) {
    if (M ? IsA : arguments.sizes.third == kFormA) return value_in<true>(x, arguments);
    return value_in<false>(x, arguments);
  }

  template <class V, class Arguments, class Sums>
  FA_INLINE static V backward(V x, V grad, const Arguments& arguments, Sums& sums) {
    if (M ? IsA : arguments.sizes.third == kFormA)
      return backward_in<true>(x, grad, arguments, sums);
    return backward_in<false>(x, grad, arguments, sums);
  }

 private:
  // The value is off by up to abs(x) * spread roundings, and the slope by a few times `spread`.
  template <class W>
  struct Curve {
    W value, slope, spread;
  };

  template <class W>
  struct Evaluation {
    Curve<W> p, q;  // Q's slope is that of `sum`
    W sum;          // what is under Q's one abs, or 1 where it has none
    W inverse;      // 1 / Q
    W ratio;        // P / Q, times the sign of `sum`
    W slope;        // that of P / Q, times Q
  };

  // Whether a power of x can overflow float64.
  template <class V>
  static constexpr bool kFar = Wide || kIsDouble<V>;
  // Dividing by more could make a small upstream gradient underflow.
  template <class W>
  static constexpr double kLargest = kIsDouble<W> ? 0x1p400 : 0x1p48;

  template <class V>
  FA_INLINE static auto lift(const V& x) {
    if constexpr (Wide) {
      return widen(x);
    } else {
      return x;
    }
  }

  FA_INLINE static RationalShape shape(Sizes sizes) {
    const int form = IsA ? kFormA : sizes.third;
    return {M ? M : sizes.first, N ? N : sizes.second, form, !M && form == kFormC};
  }

  // Above degrees (5, 4) no bound is promised, so only a gross error is worth the time.
  FA_INLINE static float leniency(RationalShape s) { return s.m <= 5 && s.n <= 4 ? 1 : 16; }

  template <bool FormA, class V, class Arguments>
  FA_INLINE static V value_in(const V& x, const Arguments& arguments) {
    using W = decltype(lift(x));
    const W u = lift(x);
    const auto at = evaluate<FormA>(u, arguments);
    const V result = narrow<V>(at.p.value * at.inverse);
    typename W::Condition trusted;
    if (likely(all_trusted<FormA, false>(u, at, arguments, trusted))) return result;
    const Redo<V> work = {doubts_of(trusted), x, x, result};
    NoSums none;
    return redo<false, kFar<V>, fixed_loops>(work, shape(arguments.sizes), arguments, none);
  }

  template <bool FormA, class V, class Arguments, class Sums>
  FA_INLINE static V backward_in(const V& x, const V& grad, const Arguments& arguments,
                                 Sums& sums) {
    using W = decltype(lift(x));
    W u = lift(x);
    const auto at = evaluate<FormA>(u, arguments);
    W by_p = lift(grad) * at.inverse, ratio = at.ratio;
    V dx = narrow<V>(by_p * at.slope);
    typename W::Condition trusted;
    const bool finished = all_trusted<FormA, true>(u, at, arguments, trusted);
    Doubts doubts = 0;
    const auto again = [&]() FA_INLINE_LAMBDA {
      return redo<true, kFar<V>, fixed_loops, V>({doubts, x, grad, dx}, shape(arguments.sizes),
                                                 arguments, sums);
    };
    if (!likely(finished)) {
      doubts = doubts_of(trusted);
      u = where<W>(trusted, u, 0.0);
      by_p = where<W>(trusted, by_p, 0.0), ratio = where<W>(trusted, ratio, 0.0);
      if (!kOnGpu) dx = again();
    }
    if (sums.wanted()) add_terms<FormA, V>(u, by_p, ratio, arguments, sums);
    // Only now does a GPU have the registers for it. A CPU would spill x and grad until here.
    if (kOnGpu && !likely(finished)) dx = again();
    return dx;
  }

  // Arguments that can leave the loop without taking its registers along.
  template <class W>
  struct Copy {
    Sizes sizes;
    typename W::Lane columns[max_width];

    FA_INLINE W parameter(int j) const { return W::repeat(columns[j]); }
  };

  // One copy serves every loop, and the loops need not keep their partial sums for it.
  template <bool FormA, bool Slope, class W>
  __attribute__((noinline)) static auto accurate_apart(W u, const Copy<W>& copy) {
    return accurate<FormA, Slope>(u, evaluate<FormA>(u, copy), copy);
  }

  // Whether every element's value, or slope, is good. `trusted` says which are.
  template <bool FormA, bool Slope, class W, class Arguments>
  FA_INLINE static bool all_trusted(const W& u, const Evaluation<W>& at, const Arguments& arguments,
                                    typename W::Condition& trusted) {
    if constexpr (!kOnGpu && !kIsDouble<W>) {
      trusted = abs(u) < arguments.constant(0);
      if (Slope && !FormA) trusted = trusted & (abs(at.sum) > kNearKink);
      if (likely(all_hold(trusted))) return true;
      Copy<W> copy;
      copy.sizes = arguments.sizes;
      repeat<fixed_loops>(shape(copy.sizes).width(), [&](int j) FA_INLINE_LAMBDA {
        copy.columns[j] = arguments.parameter(j).lanes[0];
      });
      trusted = trusted | accurate_apart<FormA, Slope>(u, copy);
    } else {
      trusted = accurate<FormA, Slope>(u, at, arguments);
    }
    return all_hold(trusted);
  }

  template <bool FormA, bool Slope, class W, class Arguments>
  FA_INLINE static auto accurate(const W& u, const Evaluation<W>& at, const Arguments& arguments) {
    const W size = abs(Slope ? at.slope : at.p.value) + (FormA ? at.q.value : abs(at.q.value));
    const auto in_range = Slope ? (size < kLargest<W>)&(abs(u) < kNear) : size < kLargest<W>;
    if constexpr (kIsDouble<W>) return in_range;

    const float allowed = leniency(shape(arguments.sizes));
    // Form A's Q cannot cancel, and is within 4 roundings.
    const W spread = FormA && !Slope ? at.p.spread : abs(at.ratio) * at.q.spread + at.p.spread;
    if constexpr (!Slope) return in_range & (spread * abs(u) < size * (kValueRoundings * allowed));
    const W limit = size * (kSlopeRoundings * allowed);
    if constexpr (FormA) return in_range & (spread < limit);
    const W q_error = abs(u) * at.q.spread, q_roundings = q_error * abs(at.inverse);
    return in_range & (spread * (q_roundings * 0.125 + 0.5) < limit) &
           (q_roundings < 16 * allowed) & (q_error * 0x1p-22 <= abs(at.sum));
  }

  // P and Q share one running power, which fits the registers.
  template <bool FormA, class V, class W, class Arguments, class Sums>
  FA_INLINE static void add_terms(const W& u, const W& by_p, const W& ratio,
                                  const Arguments& arguments, Sums& sums) {
    const auto add = [&](int column, const W& a, const W& b) FA_INLINE_LAMBDA {
      if constexpr (Wide) {
        sums.add(column, narrow<V>(a * b), V(1.0));
      } else {
        sums.add(column, a, b);
      }
    };
    const RationalShape s = shape(arguments.sizes);
    const int degree = s.m > s.n ? s.m : s.n;
    const W by_q = -ratio;
    W term = by_p;
    add(0, term, 1.0);
    if (s.has_constant) add(s.start(), term, by_q);
    repeat<fixed_loops>(degree, [&](int below) FA_INLINE_LAMBDA {
      const int k = below + 1;
      term = term * u;
      if (k <= s.m) add(k, term, 1.0);
      if (k > s.n) return;
      // In form A, the sign of d x^k. Adding zero makes that of a zero +1.
      const W d = lift(arguments.parameter(s.start() + k));
      add(s.start() + k, term, FormA ? times_sign(by_q, k % 2 ? d * u + 0.0 : d + 0.0) : by_q);
    });
  }

  // Horner's rule for `constant` plus columns start + 1 to start + degree, or their magnitudes.
  template <bool Magnitudes, class W, class Arguments>
  FA_INLINE static Curve<W> horner(const W& u, const Arguments& arguments, const W& constant,
                                   int start, int degree) {
    const auto coefficient = [&](int k) FA_INLINE_LAMBDA {
      const W given = lift(arguments.parameter(start + k));
      return Magnitudes ? abs(given) : given;
    };
    W value = coefficient(degree), slope = value, spread = abs(value);
    repeat<fixed_loops>(degree - 1, [&](int done) FA_INLINE_LAMBDA {
      value = value * u + coefficient(degree - 1 - done);
      slope = slope * u + value;
      spread = spread * abs(u) + abs(value);
    });
    return {value * u + constant, slope, Magnitudes ? slope : spread};
  }

  // Each abs has slope +1 at zero.
  template <bool FormA, class W, class Arguments>
  FA_INLINE static Evaluation<W> evaluate(const W& u, const Arguments& arguments) {
    const RationalShape s = shape(arguments.sizes);
    const auto column = [&](int j) FA_INLINE_LAMBDA { return lift(arguments.parameter(j)); };
    Evaluation<W> at;
    if constexpr (FormA) {
      at.q = horner<true, W>(abs(u), arguments, 1.0, s.start(), s.n);
      at.q.slope = times_sign(at.q.slope, where<W>(u == 0.0, column(s.start() + 1), u));
      at.sum = 1.0;
    } else {
      const W constant = s.has_constant ? column(s.start()) + 0.0 : W(0.0);
      at.q = horner<false, W>(u, arguments, constant, s.start(), s.n);
      at.sum = s.form == kFormN ? W(1.0) : at.q.value;
      at.q.value = times_sign(at.q.value, at.sum) + s.offset();
    }
    at.inverse = reciprocal(at.q.value);
    at.p = horner<false, W>(u, arguments, column(0), 0, s.m);
    at.ratio = times_sign(at.p.value * at.inverse, at.sum);
    at.slope = at.p.slope - at.ratio * at.q.slope;
    return at;
  }
};

}  // namespace
}  // namespace fa
