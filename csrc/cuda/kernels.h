// Every kernel of one dtype, and the choice among them. The gate, dropout and the wanted results
// are branches at run time: a template for each would make the build many times longer.
#pragma once
#include <string.h>

#include "cuda/elementwise.h"
#include "cuda/maxout.h"
#include "cuda/rows.h"
#include "functors/all.h"

namespace fa::gpu {
namespace {

template <class Functor, class Scalar>
void prepare_numbers(Plan& plan) {
  const Clamp& clamp = plan.clamp;
  const auto limit = [](double given) { return Scalar(given < INFINITY ? given : NAN); };
  const Scalar cap = limit(clamp.up_softcap);
  Numbers<Scalar> numbers = {{},
                             Scalar(plan.keep_scale),
                             limit(clamp.gate_max),
                             limit(clamp.activation_max),
                             {limit(clamp.up_limit), cap, 1 / cap, Scalar(clamp.up_offset)}};
  Functor::prepare(plan.constants, numbers.constants);
  if constexpr (std::is_same_v<Scalar, double>) {
    plan.in_float64 = numbers;
  } else {
    plan.in_float32 = numbers;
  }
}

template <class Functor, class T>
Kernel functor_kernel(const Call& call) {
  const auto prepare = prepare_numbers<Functor, typename T::Scalar>;
  if (Functor::fixed_loops ? call.width != Functor::max_width : call.width > Functor::max_width) {
    return {nullptr, prepare};
  }
  if (call.rows == kRowsUnchanged) {
    return {call.grad ? elementwise<Functor, T, true> : elementwise<Functor, T, false>, prepare,
            Skeleton::kElementwise, T::lanes, Functor::fixed_loops};
  }
  if constexpr (Functor::rows != kRowsUnchanged) {
    if (call.rows == Functor::rows && !call.per_channel && !call.clamped && !call.packed) {
      return {call.grad ? rows<Functor, T, true> : rows<Functor, T, false>, prepare,
              Skeleton::kRows, T::lanes, false};
    }
  }
  return {};
}

template <class T, class... Functors>
bool find_kernel(FunctorList<Functors...>, const Call& call, Kernel& kernel) {
  return ((!strcmp(call.functor, Functors::name) && Functors::accepts(call.sizes) &&
           (kernel = functor_kernel<Functors, T>(call), true)) ||
          ...);
}

template <class T>
Kernel kernel_for(const Call& call) {
  if (!strcmp(call.functor, "maxout")) {
    return {call.grad ? maxout<T, true> : maxout<T, false>, [](Plan&) {}, Skeleton::kMaxout,
            T::lanes, false};
  }
  Kernel kernel = {};
  if (!find_kernel<T>(HandWrittenFunctors{}, call, kernel)) {
    find_kernel<T>(GeneratedFunctors{}, call, kernel);
  }
  return kernel;
}

}  // namespace
}  // namespace fa::gpu
