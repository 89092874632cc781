// Dropout factors and uniform noise for a range of elements.
#pragma once
#include "cpu/formats.h"
#include "math/philox.h"

namespace fa {
namespace {

// The most elements that one request may ask for.
constexpr int kMaxDraws = 1024;

using Words = PackOf<U64, 4>;
constexpr int kCountersPerVector = kVectorBytes / 8;
constexpr int kDrawsPerBatch = 8 * kCountersPerVector * Words::size;

// The counters are spread over a vector so that pairing the words within each 128 bits, which is
// the cheap shuffle, leaves the draws in order.
#if defined(__AVX512F__)
constexpr U64 kCounterOrder = {0, 4, 1, 5, 2, 6, 3, 7};
#elif defined(__AVX2__)
constexpr U64 kCounterOrder = {0, 2, 1, 3};
#else
constexpr U64 kCounterOrder = {0, 1};
#endif

typedef long long X86Integers __attribute__((vector_size(kVectorBytes)));

FA_INLINE U64 multiply_low(U64 a, uint32_t factor) {
#ifdef FA_X86
  return U64(FA_X86(mul_epu32)(X86Integers(a), X86Integers(U64{} + factor)));
#else
  return (a & 0xffffffff) * factor;
#endif
}

FA_INLINE void write_interleaved(uint16_t* to, U64 front, U64 back) {
#ifdef FA_X86
  write(to, FA_X86(unpacklo_epi64)(X86Integers(front), X86Integers(back)));
  write(to + kVectorBytes / 2, FA_X86(unpackhi_epi64)(X86Integers(front), X86Integers(back)));
#else
  write(to, U64{front[0], back[0]});
  write(to + kVectorBytes / 2, U64{front[1], back[1]});
#endif
}

template <int... I>
FA_INLINE void draw_batch(uint64_t seed, Stream stream, uint64_t counter, uint16_t* draws,
                          const Pack<U64, I...>*) {
  const Words counters{Words::Each{}, (kCounterOrder + (counter + I * kCountersPerVector))...};
  Words words[4] = {counters, counters >> 32, uint64_t{stream}, 0};
  philox(words, seed, [](const Words& a, uint32_t factor) FA_INLINE_LAMBDA {
    return Words{Words::Each{}, multiply_low(a.lanes[I], factor)...};
  });
  const Words front = (words[0] & 0xffffffff) ^ (words[1] << 32);
  const Words back = (words[2] & 0xffffffff) ^ (words[3] << 32);
  (write_interleaved(draws + I * kVectorBytes, front.lanes[I], back.lanes[I]), ...);
}

// Writes the stream's values for `count` elements from `first` on, rounded up to whole vectors.
void fill_noise(const Call& call, Stream stream, int64_t first, int64_t count, Vector* values) {
  alignas(64) uint16_t draws[kMaxDraws + 2 * kDrawsPerBatch];
  const uint64_t seed = *call.seed;
  first += call.first;
  const int skipped = first % 8;
  for (int done = 0; done < skipped + count; done += kDrawsPerBatch) {
    draw_batch(seed, stream, (first + done) / 8, draws + done, static_cast<Words*>(nullptr));
  }
  const Vector threshold = broadcast(call.drop_threshold), scale = broadcast(call.keep_scale);
  for (int64_t i = 0; i < count; i += kLanes) {
#ifdef FA_FLOAT64
    Vector draw;
    for (int lane = 0; lane < kLanes; ++lane) draw[lane] = draws[skipped + i + lane];
#else
    const Vector draw = F32(extend(read<HalfU16>(draws + skipped + i)) | 0x4b000000) - 0x1p23f;
#endif
    values[i / kLanes] = stream == kDropoutStream ? (draw >= threshold ? scale : Vector{})
                                                  : (draw + Scalar(0.5)) * Scalar(0x1p-16);
  }
}

}  // namespace
}  // namespace fa
