"""From a definition to straight-line code for its value and its derivatives.

The expressions are valid in both C++ and Triton. They read `x`, `noise`, the parameters `p0`,
`p1`, ..., the constants `c0`, `c1`, ... and the terms `h0`, `h1`, ... A term is a part of the
formula that depends on parameters and not on x, which a kernel keeps out of its loop.
"""

from functools import cache
from typing import NamedTuple

import sympy
from sympy.core.parameters import distribute
from sympy.printing.str import StrPrinter

from fourier_act.catalogue.definition import Functor
from fourier_act.codegen.symbolic import (
    ByPrecision,
    Comparison,
    Grouped,
    Primitive,
    Symbolic,
    Where,
    expression,
)


class Program(NamedTuple):
    steps: list[tuple[str, str]]  # (name, expression), in order
    results: list[str]


class Derived(NamedTuple):
    value: Program  # one result
    derivatives: Program  # in x, then in each learnable parameter
    terms: Program  # which those two read

    def with_terms(self, program: Program) -> Program:
        """The value or the derivatives, after the steps that give the terms."""
        named = [(f"h{j}", term) for j, term in enumerate(self.terms.results)]
        return Program([*self.terms.steps, *named, *program.steps], program.results)


_NAMES = {Where: "where", ByPrecision: "by_precision", Grouped: ""}
_MAXIMUM, _MINIMUM = sympy.Function("maximum"), sympy.Function("minimum")
_CLAMPS = {"<": _MAXIMUM, "<=": _MAXIMUM, ">": _MINIMUM, ">=": _MINIMUM}


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Float(self, number: sympy.Number) -> str:
        return repr(float(number))

    _print_Integer = _print_Rational = _print_Zero = _print_Float

    def _print_Mul(self, product: sympy.Mul) -> str:
        sign = "-" if product.could_extract_minus_sign() else ""
        factors = sympy.Mul.make_args(-product if sign else product)
        return sign + " * ".join(
            f"({self._print(factor)})" if factor.is_Add else self._print(factor)
            for factor in factors
        )

    def _print_Pow(self, power: sympy.Pow) -> str:
        base, exponent = self._print(power.base), int(power.exp)
        if exponent < 0:
            base, exponent = f"reciprocal({base})", -exponent
        elif not (power.base.is_Symbol or power.base.is_Function):
            base = f"({base})"
        return _power(base, exponent)

    def _print_Function(self, call: sympy.Function) -> str:
        arguments = [self._print(argument) for argument in call.args]
        if isinstance(call, Comparison):
            return f"({f' {call.operator} '.join(arguments)})"
        name = _NAMES.get(type(call), type(call).__name__)
        return f"{name}({', '.join(arguments)})"


def _power(base: str, exponent: int) -> str:
    if exponent == 1:
        return base
    even = f"square({_power(base, exponent // 2)})"
    return f"{even} * {base}" if exponent % 2 else even


def _slope(node: sympy.Expr, variable: sympy.Symbol) -> sympy.Expr:
    """The derivative. Where a branch makes an inner slope 0, no outer slope multiplies it."""
    if not node.has(variable):
        return sympy.S.Zero
    if node == variable:
        return sympy.S.One
    if isinstance(node, Where):
        return Where(node.args[0], *[_slope(branch, variable) for branch in node.args[1:]])
    inner = [_slope(argument, variable) for argument in node.args]
    if isinstance(node, ByPrecision):
        return ByPrecision(*inner)
    if isinstance(node, Primitive):
        outer = [type(node).derivative(node.args[0])]
    elif node.is_Pow:
        outer = [node.exp * node.base ** (node.exp - 1), sympy.S.Zero]
    elif node.is_Mul:
        outer = [sympy.Mul(*node.args[:j], *node.args[j + 1 :]) for j in range(len(inner))]
    else:  # a sum, or parentheses
        return sympy.Add(*inner)
    return sympy.Add(*map(_chained, outer, inner))


def _chained(outer: sympy.Expr, inner: sympy.Expr) -> sympy.Expr:
    """outer * inner, taken into inner's branches if one is 0, as outer may be infinite there."""
    if outer.is_Number or inner == 0 or not _may_vanish(inner):
        return outer * inner
    if isinstance(inner, Where):
        return Where(inner.args[0], *[_chained(outer, branch) for branch in inner.args[1:]])
    if inner.is_Add:
        return sympy.Add(*[_chained(outer, term) for term in inner.args])
    factors = list(inner.args)
    gate = factors.pop([*map(_may_vanish, factors)].index(True))
    return _chained(sympy.Mul(outer, *factors), gate)


def _may_vanish(node: sympy.Expr) -> bool:
    """Whether some choice of branches makes it the constant 0."""
    if isinstance(node, Where):
        return any(map(_may_vanish, node.args[1:]))
    if node.is_Add:
        return all(map(_may_vanish, node.args))
    if node.is_Mul or isinstance(node, Grouped):
        return any(map(_may_vanish, node.args))
    return bool(node == 0)


def _clamp_or_choice(mask: sympy.Expr, then: sympy.Expr, otherwise: sympy.Expr) -> sympy.Expr:
    """A maximum or a minimum is one instruction, and a comparison with a choice is two."""
    if mask.operator in _CLAMPS and mask.args == (otherwise, then):
        return _CLAMPS[mask.operator](otherwise, then)
    return Where(mask, then, otherwise)


class _Terms:
    """Takes the terms out of expressions. Constants alone the compiler moves out of any loop."""

    def __init__(self, varying: list[Symbolic], parameters: list[Symbolic]) -> None:
        self.varying = [each.expr for each in varying]
        self.parameters = [each.expr for each in parameters]
        self.names: dict[sympy.Expr, sympy.Symbol] = {}

    def taken_from(self, node: sympy.Expr) -> sympy.Expr:
        if not node.has(*self.parameters) or node.is_Symbol:
            return node
        if node.is_Mul and node.could_extract_minus_sign():
            return -self.taken_from(-node)
        if not (node.has(*self.varying) or isinstance(node, Comparison)):
            return self.names.setdefault(node, sympy.Symbol(f"h{len(self.names)}"))
        operands = node.args
        if node.is_Add or node.is_Mul:
            operands = node.as_independent(*self.varying, as_Add=node.is_Add)
            operands = (operands[0], *type(node).make_args(operands[1]))
        return node.func(*map(self.taken_from, operands))


def _program(results: list[sympy.Expr], prefix: str = "t") -> Program:
    steps, reduced = sympy.cse(results, symbols=sympy.numbered_symbols(prefix))
    show = _Printer().doprint
    return Program([(str(name), show(step)) for name, step in steps], [show(r) for r in reduced])


@cache
def derive(functor: Functor) -> Derived:
    definition = functor.definition
    x, noise = Symbolic(sympy.Symbol("x")), Symbolic(sympy.Symbol("noise"))
    columns = [Symbolic(sympy.Symbol(f"p{j}")) for j in range(functor.width)]
    constants = [Symbolic(sympy.Symbol(f"c{j}")) for j in range(len(definition.constants))]
    keywords = functor.keywords(columns, constants, noise)
    with distribute(False):
        value = expression(definition.formula(x, **keywords))
        if not value.has(x.expr) or value.has(sympy.zoo, sympy.nan):
            raise TypeError("a formula must depend on x, and not divide by zero")
        given = definition.slope(x, **keywords) if definition.slope else ()
        slopes = [expression(slope) for slope in (given if isinstance(given, tuple) else [given])]
        variables = [x, *columns[: len(definition.learnable)]]
        if len(slopes) > len(variables):
            raise TypeError(f"slope_formula may return at most {len(variables)} derivatives")
        slopes += [_slope(value, variable.expr) for variable in variables[len(slopes) :]]
        terms = _Terms([x, noise], columns)
        value, *slopes = [
            terms.taken_from(each.replace(Where, _clamp_or_choice)) for each in (value, *slopes)
        ]
        return Derived(_program([value]), _program(slopes), _program([*terms.names], "u"))
