// Pack: the value type of every functor. It is a few lanes that move through a formula in step,
// which hides the latency of each operation. A lane is a float, a double or, on CPU, a vector.
#pragma once
#include <math.h>
#include <stdint.h>

#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define FA_INLINE __device__ __forceinline__
#define FA_INLINE_LAMBDA
#define FA_UNROLL _Pragma("unroll")
#else
#define FA_INLINE inline __attribute__((always_inline))
#define FA_INLINE_LAMBDA __attribute__((always_inline))
#define FA_UNROLL _Pragma("GCC unroll 6")
#endif

// Each instruction set compiles these headers anew. The unnamed namespace keeps the linker from
// giving one of them another's copy of a function.
namespace fa {
namespace {

// What a lane is made of, and its twins of other element types. cpu/lanes.h adds the vectors.
template <class Lane>
struct LaneTraits {
  using Scalar = Lane;
  using Bits = std::conditional_t<sizeof(Lane) == 8, uint64_t, uint32_t>;
  using Wide = double;
  using Narrow = float;

  template <class To>
  FA_INLINE static To convert(Lane lane) {
    return To(lane);
  }
  template <class Function>
  FA_INLINE static Lane each(Lane lane, Function function) {
    return function(lane);
  }
  // Both give `x` when it is NaN.
  FA_INLINE static Lane at_least(Lane x, Lane floor) { return x < floor ? floor : x; }
  FA_INLINE static Lane at_most(Lane x, Lane ceiling) { return x > ceiling ? ceiling : x; }
  FA_INLINE static Lane abs(Lane x) { return ::fabs(x); }
  FA_INLINE static Lane sqrt(Lane x) { return ::sqrt(x); }
};

template <class Lane, int... I>
struct Mask {
  mutable decltype(Lane{} < Lane{}) lanes[sizeof...(I)];

  FA_INLINE friend Mask operator&(const Mask& a, const Mask& b) {
    return {{(a.lanes[I] && b.lanes[I])...}};
  }
  FA_INLINE friend Mask operator|(const Mask& a, const Mask& b) {
    return {{(a.lanes[I] || b.lanes[I])...}};
  }
};

template <class LaneType, int... I>
struct Pack {
  using Lane = LaneType;
  using Traits = LaneTraits<Lane>;
  using Scalar = typename Traits::Scalar;
  using Condition = Mask<Lane, I...>;
  template <class Other>
  using Of = Pack<Other, I...>;
  static constexpr int size = sizeof...(I);

  // GCC keeps a const aggregate in memory, unless a member of it is mutable.
  mutable Lane lanes[size];

  Pack() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  FA_INLINE Pack(Number number) : lanes{((void)I, Scalar(number) - Lane{})...} {}

  struct Each {};
  template <class... Lanes>
  FA_INLINE Pack(Each, Lanes... each) : lanes{each...} {}

  FA_INLINE static Pack repeat(Lane lane) { return {Each{}, ((void)I, lane)...}; }

#define FA_ARITHMETIC(op)                                           \
  FA_INLINE friend Pack operator op(const Pack& a, const Pack& b) { \
    return {Each{}, (a.lanes[I] op b.lanes[I])...};                 \
  }
#define FA_COMPARISON(op)                                                \
  FA_INLINE friend Condition operator op(const Pack& a, const Pack& b) { \
    return {{(a.lanes[I] op b.lanes[I])...}};                            \
  }
  FA_ARITHMETIC(+)
  FA_ARITHMETIC(-)
  FA_ARITHMETIC(*) FA_ARITHMETIC(/) FA_COMPARISON(<) FA_COMPARISON(<=) FA_COMPARISON(>)
      FA_COMPARISON(>=) FA_COMPARISON(==)
#undef FA_ARITHMETIC
#undef FA_COMPARISON

          FA_INLINE Pack
          operator-() const {
    return {Each{}, (-lanes[I])...};
  }

  FA_INLINE static Pack select(const Condition& mask, const Pack& a, const Pack& b) {
    return {Each{}, (mask.lanes[I] ? a.lanes[I] : b.lanes[I])...};
  }
  FA_INLINE static bool any(const Condition& mask) { return Traits::any((mask.lanes[I] | ...)); }

  FA_INLINE Pack at_least(const Pack& floor) const {
    return {Each{}, Traits::at_least(lanes[I], floor.lanes[I])...};
  }
  FA_INLINE Pack at_most(const Pack& ceiling) const {
    return {Each{}, Traits::at_most(lanes[I], ceiling.lanes[I])...};
  }
  FA_INLINE Pack abs() const { return {Each{}, Traits::abs(lanes[I])...}; }
  FA_INLINE Pack sqrt() const { return {Each{}, Traits::sqrt(lanes[I])...}; }

  // `function` of each scalar.
  template <class Function>
  FA_INLINE Pack each(Function function) const {
    return {Each{}, Traits::each(lanes[I], function)...};
  }

  // The same values in another element type.
  template <class To>
  FA_INLINE Of<To> convert() const {
    return {typename Of<To>::Each{}, Traits::template convert<To>(lanes[I])...};
  }

  // The same bits in another element type.
  template <class To>
  FA_INLINE Of<To> reinterpret() const {
    return {typename Of<To>::Each{}, __builtin_bit_cast(To, lanes[I])...};
  }

  // For lanes of Bits.
  FA_INLINE Pack operator<<(int count) const { return {Each{}, (lanes[I] << count)...}; }
  FA_INLINE Pack operator>>(int count) const { return {Each{}, (lanes[I] >> count)...}; }
  FA_INLINE Pack operator&(const Pack& b) const { return {Each{}, (lanes[I] & b.lanes[I])...}; }
  FA_INLINE Pack operator^(const Pack& b) const { return {Each{}, (lanes[I] ^ b.lanes[I])...}; }

  // start + the sum over the lanes of this * b.
  FA_INLINE Lane dot(const Pack& b, Lane start) const {
    return (start + ... + (lanes[I] * b.lanes[I]));
  }
};

template <class Lane, int... I>
Pack<Lane, I...> pack_of(std::integer_sequence<int, I...>);

template <class Lane, int Size>
using PackOf = decltype(pack_of<Lane>(std::make_integer_sequence<int, Size>{}));

template <class V>
constexpr bool kIsDouble = std::is_same_v<typename V::Scalar, double>;

template <class V>
FA_INLINE V where(const typename V::Condition& mask, const V& a, const V& b) {
  return V::select(mask, a, b);
}

template <class V>
FA_INLINE auto to_bits(const V& x) {
  return x.template reinterpret<typename V::Traits::Bits>();
}

template <class V, class Bits>
FA_INLINE V from_bits(const Bits& bits) {
  return bits.template reinterpret<typename V::Lane>();
}

template <class V>
FA_INLINE auto widen(const V& x) {
  return x.template convert<typename V::Traits::Wide>();
}

template <class V, class Wide>
FA_INLINE V narrow(const Wide& x) {
  return x.template convert<typename V::Lane>();
}

}  // namespace
}  // namespace fa
