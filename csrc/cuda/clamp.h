// The limits of a clamped gate. Nothing here is inlined, so a plain gate only steps over the calls.
#pragma once
#include "cuda/plan.h"
#include "cuda/vectors.h"
#include "functors/functor.h"

namespace fa::gpu {
namespace {

template <class V>
__device__ __noinline__ V limited(V x, typename V::Scalar limit) {
  return where<V>(x >= limit, limit, x);
}

// A bit for each lane that has reached the limit.
template <class V>
__device__ __noinline__ uint32_t lanes_at_limit(V x, typename V::Scalar limit) {
  uint32_t lanes = 0;
#pragma unroll
  for (int i = 0; i < V::size; ++i) lanes |= uint32_t(x.lanes[i] >= limit) << i;
  return lanes;
}

template <class Functor, class V, class Arguments>
__device__ __noinline__ uint32_t values_at_limit(V x, Arguments arguments,
                                                 typename V::Scalar limit) {
  return lanes_at_limit(Functor::value(point_of<Functor>(x, arguments), arguments), limit);
}

template <class V>
__device__ __noinline__ V zeroed(V grad, uint32_t lanes) {
#pragma unroll
  for (int i = 0; i < V::size; ++i) grad.lanes[i] = lanes >> i & 1 ? 0 : grad.lanes[i];
  return grad;
}

// What the activation is multiplied by.
template <class T, class V = typename Vector<T>::V>
__device__ __noinline__ V clamped_up(Vector<T> raw, UpLimits<typename T::Scalar> limits) {
  V up = raw.unpack();
  up = where<V>(abs(up) >= limits.limit, with_sign_of(up, V(limits.limit)), up);
  if (limits.softcap > 0) up = tanh(up * limits.inverse_softcap) * limits.softcap;
  return up + limits.offset;
}

// The gradient of `up`, from that of what `clamped_up` gave.
template <class T, class V>
__device__ __noinline__ V through_clamped_up(V grad, Vector<T> raw,
                                             UpLimits<typename T::Scalar> limits) {
  const V up = raw.unpack();
  if (limits.softcap > 0) grad = grad * tanh_slope(up * limits.inverse_softcap);
  return where<V>(abs(up) >= limits.limit, 0, grad);
}

}  // namespace
}  // namespace fa::gpu
