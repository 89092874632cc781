"""The C++ functors of definitions, for the CPU and CUDA kernels."""

import re
from collections.abc import Iterable

from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.derive import Program, derive

FUNCTOR = """\
struct {name}_functor : FixedForm<{width}, {constants}, {noisy}, {centered}> {{
  static constexpr const char* name = "{name}";

  template <class V, class Arguments>
  FA_INLINE static V value(V x, const Arguments& arguments) {{
{value}
  }}

  template <class V, class Arguments, class Sums>
  FA_INLINE static V backward(V x, V grad, const Arguments& arguments, Sums& sums) {{
{backward}
  }}
}};
"""

HEADER = """\
// Generated from the activations' definitions. Edit those, not this file.
#pragma once
#include "functors/functor.h"

namespace fa {{
namespace {{

{functors}
using GeneratedFunctors = FunctorList<{names}>;

}}  // namespace
}}  // namespace fa
"""

# An argument of these may be a number, which does not tell the compiler the value type.
TAKES_NUMBERS = re.compile(r"\b(where|maximum|minimum|by_precision)\(")


def _body(functor: Functor, program: Program, ending: list[str]) -> str:
    lines = [f"const V p{j} = arguments.parameter({j});" for j in range(functor.width)]
    for j in range(len(functor.definition.constants)):
        lines.append(f"const V c{j} = arguments.constant({j});")
    if functor.noisy:
        lines.append("const V noise = arguments.noise();")
    lines += [f"const auto {name} = {step};" for name, step in program.steps]
    return TAKES_NUMBERS.sub(r"\1<V>(", "\n".join(f"    {line}" for line in lines + ending))


def _functor(functor: Functor) -> str:
    value, derivatives = derive(functor)
    slope, *terms = derivatives.results
    sums = [f"  sums.add({j}, grad, {term});" for j, term in enumerate(terms)]
    if sums:
        sums = ["if (sums.wanted()) {", *sums, "}"]
    # dx comes first, which frees registers for the sums.
    ending = [f"const V dx = grad * ({slope});", *sums, "return dx;"]
    return FUNCTOR.format(
        name=functor.name,
        width=functor.width,
        constants=len(functor.definition.constants),
        noisy=str(functor.noisy).lower(),
        centered=str(functor.definition.centering is not None).lower(),
        value=_body(functor, value, [f"return {value.results[0]};"]),
        backward=_body(functor, derivatives, ending),
    )


def functors_header(functors: Iterable[Functor]) -> str:
    """The text of generated_functors.h."""
    functors = list(functors)
    return HEADER.format(
        functors="\n".join(map(_functor, functors)),
        names=",".join(f"\n    {functor.name}_functor" for functor in functors),
    )
