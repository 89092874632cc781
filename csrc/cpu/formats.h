// Loads and stores of one vector, from and to each dtype. Nothing needs to be aligned.
#pragma once
#include <string.h>

#include "cpu/kernel.h"
#include "cpu/lanes.h"

namespace fa {
namespace {

// kBrainHardware is bfloat16 on a processor that can round to it in one instruction.
enum Format : int { kNative, kHalf, kBrain, kBrainHardware };

FA_INLINE Format format_of(DType dtype, const Machine& machine) {
  if (dtype == kBFloat16) return machine.converts_bfloat16 ? kBrainHardware : kBrain;
  return dtype == kFloat16 ? kHalf : kNative;
}

FA_INLINE constexpr int element_bytes(Format format) {
  return format == kNative ? sizeof(Scalar) : 2;
}

template <class T>
FA_INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
FA_INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

#ifndef FA_FLOAT64

// Between 16-bit and 32-bit integers, and between float16 and float32.
#if defined(__AVX512F__)
FA_INLINE U32 extend(HalfU16 x) { return U32(_mm512_cvtepu16_epi32(__m256i(x))); }
FA_INLINE HalfU16 shorten(U32 x) { return HalfU16(_mm512_cvtepi32_epi16(__m512i(x))); }
FA_INLINE F32 from_half(HalfU16 x) { return _mm512_cvtph_ps(__m256i(x)); }
FA_INLINE HalfU16 to_half(F32 x) { return HalfU16(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(__AVX2__)
FA_INLINE U32 extend(HalfU16 x) { return U32(_mm256_cvtepu16_epi32(__m128i(x))); }
FA_INLINE HalfU16 shorten(U32 x) {
  return HalfU16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                  _mm256_extracti128_si256(__m256i(x), 1)));
}
FA_INLINE F32 from_half(HalfU16 x) { return _mm256_cvtph_ps(__m128i(x)); }
FA_INLINE HalfU16 to_half(F32 x) { return HalfU16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
FA_INLINE U32 extend(HalfU16 x) { return __builtin_convertvector(x, U32); }
FA_INLINE HalfU16 shorten(U32 x) { return __builtin_convertvector(x, HalfU16); }

constexpr uint32_t kExponentGap = (127 - 15) << 23;

__attribute__((noinline)) F32 from_half(HalfU16 x) {
  const U32 bits = extend(x), magnitude = bits & 0x7fff;
  const U32 normal = (magnitude << 13) + kExponentGap;
  const U32 subnormal = U32(F32(magnitude | 0x3f000000) - 0.5f);
  const U32 result =
      magnitude >= 0x7c00 ? normal + kExponentGap : (magnitude < 0x400 ? subnormal : normal);
  return F32(result | ((bits & 0x8000) << 16));
}

__attribute__((noinline)) HalfU16 to_half(F32 x) {
  const F32 size = LaneTraits<F32>::abs(x);
  const U32 normal = (U32(size) - kExponentGap + 0xfff + ((U32(size) >> 13) & 1)) >> 13;
  const U32 subnormal = U32(size + 0.5f) - 0x3f000000;
  const U32 beyond = x == x ? U32{} + 0x7c00 : U32{} + 0x7e00;
  const U32 result = size < 0x1p-14f ? subnormal : (size < 0x1p16f ? normal : beyond);
  return shorten(result | ((U32(x) >> 16) & 0x8000));
}
#endif

FA_INLINE F32 from_brain(HalfU16 x) {
#ifdef __AVX512F__
  constexpr U32 kOrder = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return F32(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(kOrder << 16),
                                            _mm512_castsi256_si512(__m256i(x))));
#elif defined(__AVX2__)
  constexpr U32 kOrder = {0, 1, 2, 3, 4, 5, 6, 7};
  const __m256i twice = _mm256_broadcastsi128_si256(__m128i(x));
  return F32(_mm256_shuffle_epi8(twice, __m256i(kOrder * 0x02020000 + 0x01008080)));
#else
  return F32(extend(x) << 16);
#endif
}

FA_INLINE HalfU16 to_brain(F32 x) {
  const U32 rounded = (U32(x) + 0x7fff + ((U32(x) >> 16) & 1)) >> 16;
  return shorten(x == x ? rounded : U32{} + 0x7fc0);
}

#endif  // FA_FLOAT64

// Calls `action` with the format as a compile-time constant.
template <class Action>
FA_INLINE void with_format(Format format, Action action) {
#ifndef FA_FLOAT64
  if (format != kNative) {
#ifdef __AVX512F__
    if (format == kBrainHardware) return action(std::integral_constant<Format, kBrainHardware>{});
#endif
    if (format == kHalf) return action(std::integral_constant<Format, kHalf>{});
    return action(std::integral_constant<Format, kBrain>{});
  }
#endif
  action(std::integral_constant<Format, kNative>{});
}

template <Format format>
FA_INLINE Vector load_as(const char* data, int64_t index) {
  const char* from = data + index * element_bytes(format);
  if constexpr (format == kNative) return read<Vector>(from);
#ifndef FA_FLOAT64
  else if constexpr (format == kHalf)
    return from_half(read<HalfU16>(from));
  else
    return from_brain(read<HalfU16>(from));
#endif
}

template <Format format>
FA_INLINE void store_as(char* data, int64_t index, Vector value) {
  char* to = data + index * element_bytes(format);
  if constexpr (format == kNative) write(to, value);
#ifndef FA_FLOAT64
  if constexpr (format == kHalf) write(to, to_half(value));
  if constexpr (format == kBrain) write(to, to_brain(value));
#ifdef __AVX512F__
  if constexpr (format == kBrainHardware) {
    // As assembly, so that one build serves processors with and without the instruction.
    HalfU16 rounded;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(value));
    write(to, rounded);
  }
#endif
#endif
}

// In this format, two vectors are converted for about the price of one.
#if defined(__AVX512F__) && !defined(FA_FLOAT64)
#define FA_BRAIN_PAIRS
constexpr Format kBestBrain = kBrainHardware;

FA_INLINE U32 to_brain_pair(F32 first, F32 second) {
  U32 rounded;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(first), "v"(second));
  return rounded;
}
#elif defined(__AVX2__) && !defined(FA_FLOAT64)
#define FA_BRAIN_PAIRS
constexpr Format kBestBrain = kBrain;

// Rounds sixteen floats, given as their high and low halves, to the nearest even.
FA_INLINE __m256i round_halves(__m256i high, __m256i low) {
  const __m256i even = _mm256_andnot_si256(high, _mm256_set1_epi16(1));
  const __m256i carry = _mm256_srli_epi16(_mm256_subs_epu16(low, even), 15);
  // Neither 0x7fff nor 0xffff wraps around, so a NaN stays one.
  return _mm256_max_epu16(_mm256_adds_epi16(high, carry), high);
}

FA_INLINE U32 to_brain_pair(F32 first, F32 second) {
  constexpr uint64_t kHigh = 0x0f0e0b0a07060302, kLow = 0x0d0c090805040100;
  const auto order = __m256i(U64{kHigh, kLow, kHigh, kLow});
  const __m256i a = _mm256_shuffle_epi8(__m256i(first), order);
  const __m256i b = _mm256_shuffle_epi8(__m256i(second), order);
  const __m256i rounded = round_halves(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
  return U32(_mm256_permute4x64_epi64(rounded, 0xd8));
}

// Sixteen adjacent elements as those at even places and those at odd ones, which takes no shuffle.
#define FA_BRAIN_BY_PARITY
FA_INLINE F32 from_brain_by_parity(U32 pair, bool odd) {
  return F32(odd ? pair & 0xffff0000 : pair << 16);
}

FA_INLINE __m256i to_brain_by_parity(F32 even, F32 odd) {
  return round_halves(_mm256_blend_epi16(__m256i(U32(even) >> 16), __m256i(odd), 0xaa),
                      _mm256_blend_epi16(__m256i(even), __m256i(U32(odd) << 16), 0xaa));
}
#else
constexpr Format kBestBrain = kBrain;
#endif

#ifdef FA_BRAIN_PAIRS
template <int Which>
FA_INLINE HalfU16 half_of(U32 pair) {
#ifdef __AVX512F__
  return HalfU16(_mm512_extracti64x4_epi64(__m512i(pair), Which));
#else
  return HalfU16(_mm256_extracti128_si256(__m256i(pair), Which));
#endif
}
#endif

// Up to a vector's worth of bytes.
FA_INLINE void copy_bytes(void* to, const void* from, int count) {
#if defined(__AVX512F__) && !defined(FA_FLOAT64)
  const __mmask64 mask = count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  memcpy(to, from, count);
#endif
}

// Elements of one format, in rows that are `gap` elements apart. Null when the call has none.
struct Operand {
  char* data;
  int64_t gap;
  Format format;
  // Its elements alternate with another operand's, and `gap` counts only its own. Only `at` heeds
  // this.
  bool interleaved = false;

  explicit operator bool() const { return data; }

  Operand at(int64_t index) const {
    const int step = element_bytes(format) << interleaved;
    return {data ? data + index * step : nullptr, gap, format, interleaved};
  }

  // The first `count` lanes from `index` on, and zero in the rest.
  FA_INLINE Vector load(int64_t index, int count = kLanes) const {
    Vector value{};
    const char* from = data + index * element_bytes(format);
    if (count < kLanes) {
      copy_bytes(&value, from, count * element_bytes(format));
      from = reinterpret_cast<const char*>(&value);
    }
    with_format(format, [&](auto as) { value = load_as<as>(from, 0); });
    return value;
  }

  FA_INLINE void store(int64_t index, Vector value, int count = kLanes) const {
    char staged[sizeof(Vector)];
    char* to = data + index * element_bytes(format);
    with_format(format, [&](auto as) { store_as<as>(count < kLanes ? staged : to, 0, value); });
    if (count < kLanes) copy_bytes(to, staged, count * element_bytes(format));
  }
};

FA_INLINE Operand native(const void* data, int64_t gap = kLanes) {
  return {static_cast<char*>(const_cast<void*>(data)), gap, kNative};
}

}  // namespace
}  // namespace fa
