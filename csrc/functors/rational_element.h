// The rational function on one element at a time, in float64 and with exponents of its own. It is
// slow, and takes the few elements that rational.h cannot trust to its vectors.
#pragma once
#include <string.h>

#include "math/pack.h"
#ifndef __CUDACC__
#include "cpu/lanes.h"
#endif

namespace fa {
namespace {

enum Form : int { kFormA, kFormB, kFormC, kFormN };

constexpr int kMaxDegree = 16;
// Up to here no power of x that a gradient needs comes near the limit of float64.
constexpr double kNear = 0x1p16;

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

// Calls step(k) for k below `count`. Unrolling a count that is not Fixed would slow the build.
template <bool Fixed, class Step>
FA_INLINE void repeat(int count, Step step) {
  if constexpr (Fixed || kOnGpu) {
#ifdef __CUDACC__
#pragma unroll
#else
#pragma GCC unroll 10
#endif
    for (int k = 0; k < count; ++k) step(k);
  } else {
    for (int k = 0; k < count; ++k) step(k);
  }
}

struct RationalShape {
  int m, n, form;
  bool has_constant;  // whether Q's is in the table, as in form C

  // The coefficient of x^k in Q is at this column plus k.
  FA_INLINE int start() const { return m + has_constant; }
  FA_INLINE int width() const { return start() + n + 1; }
  FA_INLINE double offset() const { return has_constant ? 0.1 : 1.0; }
};

// `column(j)` reads the table. Without Far, x^m and x^n must fit float64.
template <bool Far, class Column>
class RationalElement {
 public:
  FA_INLINE RationalElement(double x, RationalShape shape, Column column)
      : shape_(shape), column_(column), u_(x) {
    if (Far && ::fabs(x) > kNear) u_ = ::frexp(x, &step_);
    p_ = horner(shape.m, column);
    q_ = horner(shape.n, [&](int k) FA_INLINE_LAMBDA {
      return k || shape.has_constant ? column(shape.start() + k) * sign_of_term(k) : 0.0;
    });
    sign_ = q_.value < 0 && shape.form != kFormN ? -1 : 1;
    inverse_ = 1 / (q_.value * sign_ + scaled(shape.offset(), -q_.exponent));
  }

  FA_INLINE double value() const { return scaled(p_.value * inverse_, p_.exponent - q_.exponent); }

  FA_INLINE double dx(double grad) const {
    const double slope = (p_.slope - p_.value * inverse_ * sign_ * q_.slope) * inverse_;
    return scaled(grad * slope, p_.exponent - q_.exponent - step_);
  }

  // Calls add(j, term) for each column.
  template <class Add>
  FA_INLINE void add_terms(double grad, Add add) const {
    double term = grad * inverse_;
    FA_UNROLL
    for (int k = 0; k <= shape_.m; ++k, term *= u_) add(k, scaled(term, k * step_ - q_.exponent));
    term = -grad * inverse_ * (p_.value * inverse_) * sign_;
    FA_UNROLL
    for (int k = 0; k <= shape_.n; ++k, term *= u_) {
      if (!k && !shape_.has_constant) continue;
      const int exponent = k * step_ + p_.exponent - 2 * q_.exponent;
      add(shape_.start() + k, scaled(term * sign_of_term(k), exponent));
    }
  }

 private:
  // A polynomial and its slope in u, both divided by 2^exponent.
  struct Polynomial {
    double value, slope;
    int exponent;
  };

  FA_INLINE static double scaled(double x, int exponent) {
    return Far && exponent ? ::ldexp(x, exponent) : x;
  }

  // The exponent grows only from the first nonzero coefficient on, or the rest would underflow.
  template <class Coefficient>
  FA_INLINE Polynomial horner(int degree, Coefficient coefficient) const {
    Polynomial sum = {coefficient(degree), 0, 0};
    FA_UNROLL
    for (int k = degree - 1; k >= 0; --k) {
      if (step_ && (sum.value != 0 || sum.slope != 0)) sum.exponent += step_;
      sum.slope = sum.slope * u_ + sum.value;
      sum.value = sum.value * u_ + scaled(coefficient(k), -sum.exponent);
    }
    return sum;
  }

  // In form A, the sign of d x^k, which is +1 at zero.
  FA_INLINE double sign_of_term(int k) const {
    if (shape_.form != kFormA) return 1;
    const double d = column_(shape_.start() + k);
    return (k % 2 ? d * u_ : d) < 0 ? -1 : 1;
  }

  const RationalShape shape_;
  const Column column_;
  double u_;  // x is u 2^step
  int step_ = 0;
  Polynomial p_, q_;
  double sign_, inverse_;
};

// A bit for each element of a pack that must be done again.
using Doubts = std::conditional_t<kOnGpu, uint32_t, uint64_t>;

template <class V>
struct Redo {
  Doubts doubts;
  V x, grad, result;
};

struct NoSums {
  FA_INLINE bool wanted() const { return false; }
  template <class V>
  FA_INLINE void add(int, const V&, const V&) {}
};

#ifdef __CUDACC__

template <class Lane, int... I>
FA_INLINE Doubts doubts_of(const Mask<Lane, I...>& trusted) {
  return ((Doubts(!trusted.lanes[I]) << I) | ...);
}

// The result is the value, or with Backward dx. Then the elements' terms are added to `sums` too.
template <bool Backward, bool Far, bool Fixed, class V, class Arguments, class Sums>
FA_INLINE V redo(Redo<V> work, RationalShape shape, const Arguments& arguments, Sums& sums) {
  using Scalar = typename V::Scalar;
#pragma unroll 1
  for (Doubts left = work.doubts; left; left &= left - 1) {
    // A lane that is indexed at run time would be in local memory.
    const Doubts chosen = left & -left;
    Scalar x = 0, grad = 0;
#pragma unroll
    for (int i = 0; i < V::size; ++i) {
      if (chosen >> i & 1) x = work.x.lanes[i], grad = work.grad.lanes[i];
    }
    // Adding a zero that is unknown keeps a float64 copy of the table out of the registers.
    const Scalar zero = x - x;
    const auto column = [&](int j) { return double(arguments.parameter(j).lanes[0] + zero); };
    const RationalElement<Far, decltype(column)> element(x, shape, column);
    const Scalar result = Backward ? element.dx(grad) : element.value();
#pragma unroll
    for (int i = 0; i < V::size; ++i) {
      if (chosen >> i & 1) work.result.lanes[i] = result;
    }
    if (!sums.wanted()) continue;
    element.add_terms(grad, [&](int j, double term) {
      V alone = -0.0;
      alone.lanes[0] = term;
      sums.add(j, alone, V(1.0));
    });
  }
  return work.result;
}

#else

template <class Lane, int... I>
__attribute__((noinline)) Doubts doubts_of(const Mask<Lane, I...> trusted) {
  constexpr int kCount = LaneTraits<Lane>::kCount;
  Doubts doubts = 0;
  for (int i = 0; i < kCount; ++i) {
    doubts |= ((Doubts(!trusted.lanes[I][i]) << (I * kCount)) | ...) << i;
  }
  return doubts;
}

template <class V>
FA_INLINE typename V::Scalar* elements(V& pack) {
  return reinterpret_cast<typename V::Scalar*>(&pack);
}

// One copy serves every loop. Each lane has parameters of its own, and each element's terms go to
// its own place in `terms`, which is null when it is not wanted.
template <bool Backward, class V>
__attribute__((noinline)) void redo_elements(Redo<V>& work, RationalShape shape,
                                             const typename V::Lane* table, V* terms) {
  for (int j = 0; terms && j < shape.width(); ++j) terms[j] = 0.0;
  for (Doubts left = work.doubts; left; left &= left - 1) {
    const int i = __builtin_ctzll(left), lane = i % V::Traits::kCount;
    const auto column = [=](int j) { return double(table[j][lane]); };
    const RationalElement<true, decltype(column)> element(elements(work.x)[i], shape, column);
    const double grad = elements(work.grad)[i];
    elements(work.result)[i] = Backward ? element.dx(grad) : element.value();
    if (terms) element.add_terms(grad, [=](int j, double term) { elements(terms[j])[i] = term; });
  }
}

// As above. It copies the table and the sums, so that the loop can keep its own in registers.
template <bool Backward, bool Far, bool Fixed, class V, class Arguments, class Sums>
FA_INLINE V redo(Redo<V> work, RationalShape shape, const Arguments& arguments, Sums& sums) {
  typename V::Lane table[2 * kMaxDegree + 2];
  V terms[Backward ? 2 * kMaxDegree + 2 : 1];
  const int width = shape.width();
  repeat<Fixed>(width, [&](int j) FA_INLINE_LAMBDA { table[j] = arguments.parameter(j).lanes[0]; });
  redo_elements<Backward>(work, shape, table, sums.wanted() ? terms : nullptr);
  if (!sums.wanted()) return work.result;
  repeat<Fixed>(width, [&](int j) FA_INLINE_LAMBDA { sums.add(j, terms[j], V(1.0)); });
  return work.result;
}

#endif

}  // namespace
}  // namespace fa
