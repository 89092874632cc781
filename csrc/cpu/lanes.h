// The vector types of the target being compiled. float64 has targets of its own.
#pragma once
#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "math/pack.h"

namespace fa {
namespace {

#if defined(__AVX512F__)
#define FA_X86(operation) _mm512_##operation
constexpr int kVectorBytes = 64;
// GCC's unmasked intrinsics read an undefined value, so it never merges two equal calls of them.
constexpr int kAllLanes = -1;
#define FA_X86_PURE(operation, ...) _mm512_maskz_##operation(kAllLanes, __VA_ARGS__)
#elif defined(__AVX2__)
#define FA_X86(operation) _mm256_##operation
constexpr int kVectorBytes = 32;
#else
#ifdef __SSE2__
#define FA_X86(operation) _mm_##operation
#endif
constexpr int kVectorBytes = 16;
#endif

#ifndef FA_X86_PURE
#define FA_X86_PURE(operation, ...) FA_X86(operation)(__VA_ARGS__)
#endif

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t U64 __attribute__((vector_size(kVectorBytes)));
typedef uint16_t HalfU16 __attribute__((vector_size(kVectorBytes / 2)));

template <class Lane, class Element, class Integers>
struct VectorTraits {
  using Scalar = Element;
  using Bits = Integers;
  static constexpr int kCount = kVectorBytes / sizeof(Element);

  template <class To>
  FA_INLINE static To convert(Lane lane) {
    return __builtin_convertvector(lane, To);
  }
  template <class Function>
  FA_INLINE static Lane each(Lane lane, Function function) {
    for (int i = 0; i < kCount; ++i) lane[i] = function(lane[i]);
    return lane;
  }
  FA_INLINE static Lane at_least(Lane x, Lane floor) { return x < floor ? floor : x; }
  FA_INLINE static Lane at_most(Lane x, Lane ceiling) { return x > ceiling ? ceiling : x; }
  FA_INLINE static Lane abs(Lane x) { return Lane(Integers(x) & ~Integers(-Lane{})); }
  FA_INLINE static Lane sqrt(Lane x) {
    return each(x, [](Element v) { return Element(::sqrt(v)); });
  }
};

template <>
struct LaneTraits<F32> : VectorTraits<F32, float, U32> {
#ifdef FA_X86
  FA_INLINE static F32 at_least(F32 x, F32 floor) { return FA_X86_PURE(max_ps, floor, x); }
  FA_INLINE static F32 at_most(F32 x, F32 ceiling) { return FA_X86_PURE(min_ps, ceiling, x); }
  FA_INLINE static F32 sqrt(F32 x) { return FA_X86_PURE(sqrt_ps, x); }
#endif
};
template <>
struct LaneTraits<F64> : VectorTraits<F64, double, U64> {
  using Wide = F64;

  FA_INLINE static bool any(decltype(F64{} < F64{}) mask) {
    int64_t found = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) found |= mask[i];
    return found;
  }
#ifdef FA_X86
  FA_INLINE static F64 at_least(F64 x, F64 floor) { return FA_X86_PURE(max_pd, floor, x); }
  FA_INLINE static F64 at_most(F64 x, F64 ceiling) { return FA_X86_PURE(min_pd, ceiling, x); }
#endif
};
template <>
struct LaneTraits<U32> : VectorTraits<U32, uint32_t, U32> {};
template <>
struct LaneTraits<U64> : VectorTraits<U64, uint64_t, U64> {};

#ifdef FA_FLOAT64
using Scalar = double;
using Vector = F64;
#else
using Scalar = float;
using Vector = F32;
#endif

// Four vectors hide a formula's latency, which with 16 registers is worth the spills.
constexpr int kInterleave = 4;
constexpr int kLanes = sizeof(Vector) / sizeof(Scalar);
constexpr int kBlock = kLanes * kInterleave;
using Block = PackOf<Vector, kInterleave>;

FA_INLINE Vector broadcast(Scalar value) { return value - Vector{}; }

FA_INLINE const Scalar* scalars(const Vector* vectors) {
  return reinterpret_cast<const Scalar*>(vectors);
}
FA_INLINE Scalar* scalars(Vector* vectors) { return reinterpret_cast<Scalar*>(vectors); }

// The first `count` lanes of `lanes`, and `filler` in the rest.
FA_INLINE Vector padded(Vector lanes, int count, Scalar filler) {
  alignas(64) static constexpr Scalar kPositions[16] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                        8, 9, 10, 11, 12, 13, 14, 15};
  return *reinterpret_cast<const Vector*>(kPositions) < Scalar(count) ? lanes : broadcast(filler);
}

FA_INLINE Vector padded_with_first(Vector lanes, int count) {
  return padded(lanes, count, *scalars(&lanes));
}

template <class Combine>
FA_INLINE Scalar fold_lanes(Vector lanes, Combine combine) {
#ifdef FA_FLOAT64
  Scalar folded = lanes[0];
  for (int i = 1; i < kLanes; ++i) folded = combine(folded, lanes[i]);
  return folded;
#else
  typedef float Quarter __attribute__((vector_size(16)));
  struct Quarters {
    Quarter each[kLanes / 4];
  };
  const auto quarters = __builtin_bit_cast(Quarters, lanes);
  Quarter folded = quarters.each[0];
#pragma GCC unroll 8
  for (int i = 1; i < kLanes / 4; ++i) folded = combine(folded, quarters.each[i]);
  return combine(combine(folded[0], folded[2]), combine(folded[1], folded[3]));
#endif
}

FA_INLINE Scalar lane_sum(Vector lanes) {
  return fold_lanes(lanes, [](auto a, auto b) { return a + b; });
}

#ifndef FA_FLOAT64
// A vector of floats widens to two of doubles: compilers handle one of twice the size badly.
using WideBlock = PackOf<F64, 2 * kInterleave>;

#if defined(__AVX2__) && !defined(__AVX512F__)
// GCC would take the portable form through memory.
FA_INLINE F64 low_half(F32 x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
FA_INLINE F64 high_half(F32 x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
FA_INLINE F32 joined(F64 low, F64 high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
#else
typedef double DoubleF64 __attribute__((vector_size(2 * kVectorBytes)));
struct Halves {
  F64 low, high;
};

FA_INLINE F64 low_half(F32 x) {
  return __builtin_bit_cast(Halves, __builtin_convertvector(x, DoubleF64)).low;
}
FA_INLINE F64 high_half(F32 x) {
  return __builtin_bit_cast(Halves, __builtin_convertvector(x, DoubleF64)).high;
}
FA_INLINE F32 joined(F64 low, F64 high) {
  const Halves halves{low, high};
  return __builtin_convertvector(__builtin_bit_cast(DoubleF64, halves), F32);
}
#endif

FA_INLINE WideBlock widen(const Block& x) {
  WideBlock wide;
#pragma GCC unroll 8
  for (int i = 0; i < kInterleave; ++i) {
    wide.lanes[2 * i] = low_half(x.lanes[i]), wide.lanes[2 * i + 1] = high_half(x.lanes[i]);
  }
  return wide;
}

template <class V>
FA_INLINE V narrow(const WideBlock& wide) {
  V x;
#pragma GCC unroll 8
  for (int i = 0; i < kInterleave; ++i)
    x.lanes[i] = joined(wide.lanes[2 * i], wide.lanes[2 * i + 1]);
  return x;
}
#endif

}  // namespace
}  // namespace fa
