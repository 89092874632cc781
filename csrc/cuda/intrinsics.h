// Single GPU instructions.
#pragma once
#include <stdint.h>

namespace fa::gpu {

// Hides where a number came from. The compiler otherwise rebuilds each address of a loop from the
// thread's coordinates, and keeps all of those in registers.
template <class Word>
__device__ __forceinline__ void make_opaque(Word& word) {
  if constexpr (sizeof(Word) == 8) {
    asm volatile("" : "+l"(word));
  } else {
    asm volatile("" : "+r"(word));
  }
}

// Keeps the compiler from holding in registers what the thread has put into memory.
__device__ __forceinline__ void forget_memory() { asm volatile("" ::: "memory"); }

// Starts a copy from device memory to shared memory, which takes no registers while it is under
// way. Unless the item `exists`, zeros arrive. Before sm_80 the thread waits for it here.
template <class Item>
__device__ __forceinline__ void start_copy(Item* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  const uint32_t at = uint32_t(__cvta_generic_to_shared(to)), read = exists ? sizeof(Item) : 0;
  if constexpr (sizeof(Item) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(at), "l"(from), "r"(read)
                 : "memory");
  } else {
    static_assert(sizeof(Item) == 8);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(at), "l"(from), "r"(read)
                 : "memory");
  }
#else
  *to = exists ? *static_cast<const Item*>(from) : Item{};
#endif
}

// Makes a group of the copies that the thread has started since the last group, if any.
__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the thread's groups but the latest few.
template <int Latest>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
#endif
}

__device__ __forceinline__ uint64_t wide_product(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// Within 2 ulps. A subnormal result becomes 0.
__device__ __forceinline__ float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22: absolutely between 1/2 and 2, and relatively elsewhere. A subnormal counts as 0.
__device__ __forceinline__ float approximate_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp. A subnormal argument or result counts as 0.
__device__ __forceinline__ float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Both give NaN when `x` is NaN.
__device__ __forceinline__ float at_least(float x, float floor) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
  return x;
#else
  return x < floor ? floor : x;
#endif
}

__device__ __forceinline__ float at_most(float x, float ceiling) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(ceiling));
  return x;
#else
  return x > ceiling ? ceiling : x;
#endif
}

// These conversions spare the build CUDA's large 16-bit headers. They round to nearest, ties to
// even.
__device__ __forceinline__ float from_float16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ __forceinline__ uint32_t to_float16_pair(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ __forceinline__ uint32_t to_bfloat16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto rounded = [](float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
#endif
}

}  // namespace fa::gpu
