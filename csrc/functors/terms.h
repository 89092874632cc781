// A functor's terms are the parts of its formula that depend on its parameters and not on x, such
// as 1 / alpha. A functor that has some provides
//
//   static constexpr int term_count
//   Terms<V, term_count> terms<V>(const Arguments&)   from parameters and constants alone
//
// A skeleton may work them out once for each channel, and offer them as arguments.term(j). If it
// does not, they are computed in place, and the compiler moves them out of a loop where it can.
#pragma once
#include "math/pack.h"

namespace fa {
namespace {

template <class V, int Count>
struct Terms {
  mutable V at[Count];
};

template <class Functor, class = void>
constexpr int kTermCount = 0;
template <class Functor>
constexpr int kTermCount<Functor, decltype(void(Functor::term_count))> = Functor::term_count;

template <class Arguments, class = void>
constexpr bool kOffersTerms = false;
template <class Arguments>
constexpr bool kOffersTerms<Arguments, decltype(void(&Arguments::term))> = true;

template <class V, class Arguments, int... J>
FA_INLINE Terms<V, sizeof...(J)> offered_terms(const Arguments& arguments,
                                               std::integer_sequence<int, J...>) {
  return {{arguments.term(J)...}};
}

template <class Functor, class V, class Arguments>
FA_INLINE auto terms_of(const Arguments& arguments) {
  if constexpr (kOffersTerms<Arguments>) {
    return offered_terms<V>(arguments, std::make_integer_sequence<int, Functor::term_count>{});
  } else {
    return Functor::template terms<V>(arguments);
  }
}

}  // namespace
}  // namespace fa
