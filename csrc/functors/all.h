// The functors that the package is built with.
#pragma once
#include "functors/fourier.h"
#include "functors/rational.h"
#include "functors/residual.h"
#include "generated_functors.h"

namespace fa {
namespace {

using HandWrittenFunctors =
    FunctorList<Fourier<2, false>, Fourier<2, true>, Fourier<0>, Residual<Fourier<2, false>>,
                Residual<Fourier<0>>, Rational<5, 4, false, true>, Rational<5, 4, false>,
                Rational<0, 0, false>, Rational<0, 0, true>>;

}  // namespace
}  // namespace fa
