// The four dtypes, and how a thread's lanes move between memory and a Pack.
#pragma once
#include "cuda/primitives.h"
#include "cuda/shared.h"

namespace fa::gpu {
namespace {

// Bits is an element in memory, and Scalar is what it is computed in.
struct Float16 {
  using Bits = uint16_t;
  using Scalar = float;
  static constexpr int lanes = 8;

  FA_INLINE static float get(const uint32_t* words, int i) {
    return from_float16(uint16_t(words[i / 2] >> i % 2 * 16));
  }
  FA_INLINE static uint32_t word(const float* lanes, int w) {
    return to_float16_pair(lanes[2 * w], lanes[2 * w + 1]);
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  using Scalar = float;
  static constexpr int lanes = 8;

  FA_INLINE static float get(const uint32_t* words, int i) {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
  }
  FA_INLINE static uint32_t word(const float* lanes, int w) {
    return to_bfloat16_pair(lanes[2 * w], lanes[2 * w + 1]);
  }
};

struct Float32 {
  using Bits = uint32_t;
  using Scalar = float;
  static constexpr int lanes = 4;

  FA_INLINE static float get(const uint32_t* words, int i) { return __uint_as_float(words[i]); }
  FA_INLINE static uint32_t word(const float* lanes, int w) { return __float_as_uint(lanes[w]); }
};

// One lane, because the C library's functions are long and each lane would repeat them.
struct Float64 {
  using Bits = uint64_t;
  using Scalar = double;
  static constexpr int lanes = 1;

  FA_INLINE static double get(const uint32_t* words, int) {
    return __hiloint2double(words[1], words[0]);
  }
  FA_INLINE static uint32_t word(const double* lanes, int w) {
    return w ? __double2hiint(lanes[0]) : __double2loint(lanes[0]);
  }
};

// What the lanes past the end of a row hold. A gradient of zero leaves every sum as it is, since
// each functor that is built in has finite derivatives at 0. A row's extremes need a real element.
enum Padding { kPadWithFirst, kPadWithZero };

// A thread's adjacent elements as they lie in memory. One access moves them when they are all there
// and aligned. `count` of them exist, which may be 0 or less, or more than all. The other cases are
// not inlined, since a copy for each operand of each kernel would take much of the build's time.
template <class T>
struct alignas(T::lanes * sizeof(typename T::Bits)) Vector {
  using Bits = typename T::Bits;
  static constexpr int N = T::lanes, kBytes = N * sizeof(Bits), kWords = kBytes / 4;
  using V = PackOf<typename T::Scalar, N>;
  using Access = std::conditional_t<kBytes == 16, uint4, uint2>;

  uint32_t words[kWords];

  FA_INLINE static bool whole(uintptr_t address, int count) {
    return (count >= N) & (N == 1 || uint32_t(address) % kBytes == 0);
  }

  FA_INLINE static Vector load(const Bits* from, int count, Padding padding) {
    if (whole(uintptr_t(from), count)) {
      return __builtin_bit_cast(Vector, __ldg(reinterpret_cast<const Access*>(from)));
    }
    return load_singly(from, count, padding);
  }

  // To an address in shared memory. It has arrived once the thread has waited for its copies.
  __device__ __noinline__ static void start_ragged_load(uint32_t address, const void* from,
                                                        int count, Padding padding) {
    Vector* const to = shared_at<Vector>(address);
    if (whole(uintptr_t(from), count)) {
      start_copy(to, from, true);
    } else {
      *to = count > 0 ? load_singly(static_cast<const Bits*>(from), count, padding) : Vector{};
    }
  }

  FA_INLINE V unpack() const {
    V values;
#pragma unroll
    for (int i = 0; i < N; ++i) values.lanes[i] = T::get(words, i);
    return values;
  }

  FA_INLINE static Vector pack(const V& values) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) vector.words[w] = T::word(values.lanes, w);
    return vector;
  }

  // `ragged` is as kRagged.
  FA_INLINE static void store(Bits* to, const Vector& vector, int count, bool ragged) {
    if (N > 1 && ragged) {
      store_ragged(to, vector, count);
    } else if (count > 0) {
      store_whole(to, vector);
    }
  }

 private:
  // Where element i starts in its word.
  FA_INLINE static int shift(int i) { return i * sizeof(Bits) % 4 * 8; }

  FA_INLINE static Vector load_singly(const Bits* from, int count, Padding padding) {
    const uint32_t first = __ldg(from), pad = padding == kPadWithFirst ? first : 0;
    Vector vector = {{first}};
#pragma unroll
    for (int i = 1; i < N; ++i) {
      vector.words[i * kWords / N] |= (i < count ? __ldg(from + i) : pad) << shift(i);
    }
    return vector;
  }

  FA_INLINE static void store_whole(Bits* to, const Vector& vector) {
    *reinterpret_cast<Access*>(to) = __builtin_bit_cast(Access, vector);
  }

  __device__ __noinline__ static void store_ragged(Bits* to, Vector vector, int count) {
    __builtin_assume(__isGlobal(to));
    if (whole(uintptr_t(to), count)) return store_whole(to, vector);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i] = Bits(vector.words[i * kWords / N] >> shift(i));
    }
  }
};

template <class T>
struct Pair {
  Vector<T> first, second;
};

// From two adjacent vectors to their even and their odd elements, or with Back the other way.
template <bool Back, class T>
__device__ __noinline__ Pair<T> unzip(Pair<T> pair) {
  constexpr int N = T::lanes;
  struct Elements {
    typename T::Bits at[2 * N];
  };
  const Elements given = __builtin_bit_cast(Elements, pair);
  Elements moved;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    const int apart = i % 2 * N + i / 2;
    moved.at[Back ? i : apart] = given.at[Back ? apart : i];
  }
  return __builtin_bit_cast(Pair<T>, moved);
}

// How many of `left` things to take, as an int.
FA_INLINE int up_to(int most, int64_t left) {
  return left < most ? int(left < 0 ? 0 : left) : most;
}

}  // namespace
}  // namespace fa::gpu
