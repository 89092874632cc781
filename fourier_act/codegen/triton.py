"""The Triton functor of a definition."""

import re

from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.derive import Program, derive

MODULE = '''\
"""Generated from the definition of {name}. Edit that, not this file."""

import triton.language as tl

{imports}from fourier_act_triton.runtime import device_function
from fourier_act_triton.sums import add


@device_function
def value(x, arguments, PLAN: tl.constexpr):
{value}


@device_function
def backward(x, grad, arguments, sums, PLAN: tl.constexpr):
{backward}
'''

# As `repr` writes a float.
NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d+(?:e[+-]\d+)?|e[+-]\d+)")
CALLED = re.compile(r"(\w+)\(")


def _body(functor: Functor, program: Program, ending: list[str]) -> str:
    lines = [f"p{j} = arguments[0][{j}]" for j in range(functor.width)]
    lines += [f"c{j} = arguments[1][{j}]" for j in range(len(functor.definition.constants))]
    if functor.noisy:
        lines.append("noise = arguments[2]")
    # In a comparison or a choice Triton rounds a bare number to float32, so each gets x's dtype.
    names: dict[str, str] = {}
    steps = [
        NUMBER.sub(lambda number: names.setdefault(number[0], f"n{len(names)}"), line)
        for line in [f"{name} = {step}" for name, step in program.steps] + ending
    ]
    lines += [f"{name} = tl.full((), {number}, x.dtype)" for number, name in names.items()]
    return "\n".join(f"    {line}" for line in lines + steps)


def functor_module(functor: Functor) -> str:
    """The text of a module with the two device functions of `fourier_act_triton.call.Functor`."""
    derived = derive(functor)
    # The terms have the parameters' shape and not the tile's, and Triton moves them out of a loop.
    value, derivatives = derived.with_terms(derived.value), derived.with_terms(derived.derivatives)
    slope, *terms = derivatives.results
    terms = [f"grad * ({term})" for term in terms] + ["0.0"] * functor.noisy
    sums = [f"    sums = add(sums, {j}, {term}, PLAN)" for j, term in enumerate(terms)]
    if sums:
        sums = ["if len(sums) > 0:", *sums]
    expressions = [step for _, step in value.steps + derivatives.steps]
    called = sorted(
        set(CALLED.findall(" ".join(expressions + value.results + derivatives.results)))
    )
    return MODULE.format(
        name=functor.definition.name,
        imports=f"from fourier_act_triton.primitives import {', '.join(called)}\n" * bool(called),
        value=_body(functor, value, [f"return {value.results[0]}"]),
        backward=_body(functor, derivatives, [*sums, f"return grad * ({slope}), sums"]),
    )
