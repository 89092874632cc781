"""Symbols to run a formula on, and the derivative of each primitive.

The primitives are opaque to SymPy: it would rewrite its own functions into less accurate forms.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import sympy


class Primitive(sympy.Function):  # type: ignore[misc]
    """A function of one argument that every kernel language provides under the class's name."""

    derivative: ClassVar[Callable[[sympy.Expr], sympy.Expr]]

    @classmethod
    def eval(cls, *arguments: sympy.Expr) -> sympy.Expr | None:
        """A kernel's primitives take no plain number, which is what x - x + 2 comes to."""
        (argument,) = arguments  # With a fixed count, SymPy would put terms in another order.
        if not argument.is_Number:
            return None
        try:
            return expression(_ON_NUMBERS[cls.__name__](float(argument)))
        except (ArithmeticError, ValueError) as error:
            raise TypeError(f"a formula takes {cls.__name__} of {argument}") from error

    def _eval_evalf(self, precision: int) -> None:
        return None


class Comparison(sympy.Function):  # type: ignore[misc]
    """An infix operator that gives a mask."""

    operator: ClassVar[str]


class Where(sympy.Function):  # type: ignore[misc]
    @classmethod
    def eval(cls, mask: sympy.Expr, then: sympy.Expr, otherwise: sympy.Expr) -> sympy.Expr | None:
        if not mask.free_symbols:
            return then if _holds(mask) else otherwise
        # Inside a branch the mask is known, which removes the guards that autograd needs.
        known = [_assuming(mask, then, 1), _assuming(mask, otherwise, 2)]
        if known[0] == known[1]:
            return known[0]
        return None if known == [then, otherwise] else cls(mask, *known)


class Grouped(sympy.Function):  # type: ignore[misc]
    """A product in parentheses. SymPy would reorder its factors, and their order may overflow."""


class ByPrecision(sympy.Function):  # type: ignore[misc]
    """Its first argument in float32, and its second in float64."""


def _holds(mask: sympy.Expr) -> bool:
    """Of a comparison of numbers."""
    if mask.operator in "&|":
        return (all if mask.operator == "&" else any)(map(_holds, mask.args))
    left, right = mask.args
    return bool(sympy.Rel(left, right, mask.operator))


def _assuming(mask: sympy.Expr, branch: sympy.Expr, taken: int) -> sympy.Expr:
    return branch.replace(
        lambda node: isinstance(node, Where) and node.args[0] == mask, lambda node: node.args[taken]
    )


def _primitive(name: str, derivative: Callable[[sympy.Expr], sympy.Expr] | None = None) -> Any:
    return type(name, (Primitive,), {"derivative": derivative})


COMPARISONS = {
    operator: type(name, (Comparison,), {"operator": operator})
    for name, operator in [
        ("Below", "<"),
        ("AtMost", "<="),
        ("Above", ">"),
        ("AtLeast", ">="),
        ("Both", "&"),
        ("Either", "|"),
    ]
}

_ON_NUMBERS: dict[str, Callable[[float], float]] = {
    **{
        name: getattr(math, name) for name in ("log", "log1p", "sqrt", "sin", "cos", "atan", "tanh")
    },
    **dict.fromkeys(("exp", "precise_exp", "low_exp"), math.exp),
    **dict.fromkeys(("expm1", "low_expm1"), math.expm1),
    "abs": abs,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "sigmoid_slope": lambda x: 0.25 / math.cosh(x / 2) ** 2,
    "tanh_slope": lambda x: 1 / math.cosh(x) ** 2,
    "normal_cdf": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "normal_pdf": lambda x: math.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}

tanh_slope = _primitive("tanh_slope")
normal_pdf = _primitive("normal_pdf")

DERIVATIVES: dict[str, Callable[[sympy.Expr], sympy.Expr]] = {
    "abs": lambda x: Where(COMPARISONS[">"](x, 0), 1, Where(COMPARISONS["<"](x, 0), -1, 0)),
    "exp": lambda x: PRIMITIVES["exp"](x),
    "precise_exp": lambda x: PRIMITIVES["precise_exp"](x),
    "expm1": lambda x: PRIMITIVES["exp"](x),
    "low_exp": lambda x: PRIMITIVES["low_exp"](x),
    "low_expm1": lambda x: PRIMITIVES["low_exp"](x),
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "sqrt": lambda x: Where(COMPARISONS["<="](x, 0), 0, 0.5 / PRIMITIVES["sqrt"](x)),
    "sin": lambda x: PRIMITIVES["cos"](x),
    "cos": lambda x: -PRIMITIVES["sin"](x),
    "atan": lambda x: 1 / (1 + x * x),
    "tanh": tanh_slope,
    "sigmoid": lambda x: PRIMITIVES["sigmoid_slope"](x),
    "sigmoid_slope": lambda x: -PRIMITIVES["sigmoid_slope"](x) * PRIMITIVES["tanh"](x / 2),
    "normal_cdf": normal_pdf,
}
PRIMITIVES: dict[str, Any] = {name: _primitive(name, slope) for name, slope in DERIVATIVES.items()}


def _product(left: sympy.Expr, right: sympy.Expr) -> sympy.Expr:
    return _grouped(left) * _grouped(right)


def _grouped(factor: sympy.Expr) -> sympy.Expr:
    number, rest = factor.as_coeff_Mul()
    return number * Grouped(rest) if rest.is_Mul else factor


def expression(value: Any) -> sympy.Expr:
    if isinstance(value, Symbolic):
        if isinstance(value.expr, Comparison):
            raise TypeError("a comparison is not a number; use where(condition, a, b)")
        return value.expr
    if isinstance(value, numbers.Real) and math.isfinite(number := float(value)):
        return sympy.Integer(int(number)) if number.is_integer() else sympy.Float(number)
    raise TypeError(f"a formula may use only its arguments and finite numbers, got {value!r}")


def _mask(value: Any) -> sympy.Expr:
    if not (isinstance(value, Symbolic) and isinstance(value.expr, Comparison)):
        raise TypeError("a condition must be a comparison, such as x > 0")
    return value.expr


def _binary(
    combine: Callable[[Any, Any], Any], operand: Callable[[Any], sympy.Expr] = expression
) -> Callable[["Symbolic", Any], "Symbolic"]:
    return lambda self, other: Symbolic(combine(operand(self), operand(other)))


class Symbolic:
    """Stands in for a tensor, and records what a formula does with it."""

    def __init__(self, expr: sympy.Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _binary(lambda a, b: a + b)
    __mul__ = __rmul__ = _binary(_product)
    __sub__ = _binary(lambda a, b: a - b)
    __rsub__ = _binary(lambda a, b: b - a)
    __truediv__ = _binary(lambda a, b: _product(a, 1 / _grouped(b)))
    __rtruediv__ = _binary(lambda a, b: _product(b, 1 / _grouped(a)))
    __lt__ = _binary(COMPARISONS["<"])
    __le__ = _binary(COMPARISONS["<="])
    __gt__ = _binary(COMPARISONS[">"])
    __ge__ = _binary(COMPARISONS[">="])
    __and__ = _binary(COMPARISONS["&"], _mask)
    __or__ = _binary(COMPARISONS["|"], _mask)

    def __pos__(self) -> "Symbolic":
        return Symbolic(expression(self))

    def __neg__(self) -> "Symbolic":
        return Symbolic(-expression(self))

    def __abs__(self) -> "Symbolic":
        return Symbolic(PRIMITIVES["abs"](expression(self)))

    def __pow__(self, power: Any) -> "Symbolic":
        if not expression(power).is_Integer:
            raise TypeError("a formula takes only whole powers; use sqrt, or exp and log")
        return Symbolic(_grouped(expression(self)) ** expression(power))

    def __eq__(self, other: Any) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: Any) -> Any:
        return (self < other) | (self > other)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch with if, and, or, min or max; use where")

    def __getattr__(self, name: str) -> Callable[[], "Symbolic"]:
        if name not in PRIMITIVES:
            raise AttributeError(f"a formula cannot use {name}; it has {', '.join(PRIMITIVES)}")
        return lambda: Symbolic(PRIMITIVES[name](expression(self)))

    def choose(self, then: Any, otherwise: Any) -> "Symbolic":
        return Symbolic(Where(_mask(self), expression(then), expression(otherwise)))

    def in_float32(self, instead: Any) -> "Symbolic":
        return Symbolic(ByPrecision(expression(instead), expression(self)))
