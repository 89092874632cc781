// The 16-bit draws of a thread's lanes.
#pragma once
#include "call.h"
#include "cuda/intrinsics.h"
#include "math/philox.h"

namespace fa::gpu {
namespace {

// Eight draws, lowest first.
struct Draws {
  uint64_t low, high;

  FA_INLINE uint32_t operator[](int i) const {
    return uint32_t((i < 4 ? low : high) >> i % 4 * 16) & 0xffff;
  }
};

FA_INLINE Draws draws_of_counter(uint64_t seed, uint32_t stream, uint64_t counter) {
  uint64_t words[4] = {counter, counter >> 32, stream, 0};
  philox(words, seed,
         [](uint64_t word, uint32_t factor) { return wide_product(uint32_t(word), factor); });
  return {uint32_t(words[0]) | words[1] << 32, uint32_t(words[2]) | words[3] << 32};
}

// For the N elements from `index` on. An aligned vector takes one turn of the loop.
template <int N>
__device__ __noinline__ Draws draw(const int64_t* key, uint32_t stream, uint64_t index) {
  const uint64_t seed = __ldg(key);
  const int slot = index % 8;
  Draws first = {}, last = {};
#pragma unroll 1
  for (int counter = 0; counter * 8 < slot + N; ++counter) {
    last = draws_of_counter(seed, stream, index / 8 + counter);
    if (!counter) first = last;
  }
  if (!slot) return first;
  if (slot >= 4) first = {first.high, last.low}, last.low = last.high;
  const int bits = slot % 4 * 16;
  const auto shifted = [&](uint64_t low, uint64_t high) {
    return low >> bits | high << 1 << (63 - bits);
  };
  return {shifted(first.low, first.high), shifted(first.high, last.low)};
}

// A bit for each of those elements that dropout keeps.
template <int N>
__device__ __noinline__ uint32_t draw_kept(const int64_t* key, uint64_t index, uint32_t threshold) {
  const Draws draws = draw<N>(key, kDropoutStream, index);
  uint32_t kept = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) kept |= uint32_t(draws[i] >= threshold) << i;
  return kept;
}

}  // namespace
}  // namespace fa::gpu
