"""The C++ functors of definitions, for the CPU and CUDA kernels."""

import re
from collections.abc import Iterable

from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.derive import Program, derive

FUNCTOR = """\
struct {name}_functor : FixedForm<{width}, {constants}, {noisy}, {centered}> {{
  static constexpr const char* name = "{name}";
{terms}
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

TERMS = """\
  static constexpr int term_count = {count};

  template <class V, class Arguments>
  FA_INLINE static Terms<V, term_count> terms(const Arguments& arguments) {{
{body}
  }}
"""

HEADER = """\
// Generated from the activations' definitions. Edit those, not this file.
#pragma once
#include "functors/functor.h"
#include "functors/terms.h"

namespace fa {{
namespace {{

{functors}
using GeneratedFunctors = FunctorList<{names}>;

}}  // namespace
}}  // namespace fa
"""

# An argument of these may be a number, which does not tell the compiler the value type.
TAKES_NUMBERS = re.compile(r"\b(where|maximum|minimum|by_precision)\(")


def _body(functor: Functor, inputs: list[str], program: Program, ending: list[str]) -> str:
    lines = [f"const V p{j} = arguments.parameter({j});" for j in range(functor.width)]
    for j in range(len(functor.definition.constants)):
        lines.append(f"const V c{j} = arguments.constant({j});")
    lines += inputs + [f"const auto {name} = {step};" for name, step in program.steps]
    return TAKES_NUMBERS.sub(r"\1<V>(", "\n".join(f"    {line}" for line in lines + ending))


def _terms(functor: Functor, terms: Program) -> str:
    body = _body(functor, [], terms, ["return {{" + ", ".join(terms.results) + "}};"])
    return TERMS.format(count=len(terms.results), body=body) if terms.results else ""


def _functor(functor: Functor) -> str:
    value, derivatives, terms = derive(functor)
    inputs = ["const V noise = arguments.noise();"] if functor.noisy else []
    if terms.results:
        inputs.append(f"const auto held = terms_of<{functor.name}_functor, V>(arguments);")
        inputs += [f"const V h{j} = held.at[{j}];" for j in range(len(terms.results))]
    slope, *by_parameter = derivatives.results
    sums = [f"  sums.add({j}, grad, {each});" for j, each in enumerate(by_parameter)]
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
        terms=_terms(functor, terms),
        value=_body(functor, inputs, value, [f"return {value.results[0]};"]),
        backward=_body(functor, inputs, derivatives, ending),
    )


def functors_header(functors: Iterable[Functor]) -> str:
    """The text of generated_functors.h."""
    functors = list(functors)
    return HEADER.format(
        functors="\n".join(map(_functor, functors)),
        names=",".join(f"\n    {functor.name}_functor" for functor in functors),
    )
