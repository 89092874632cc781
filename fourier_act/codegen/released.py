"""The name that release 0.1 gave a user's activation, which a traced and pickled model holds.

It is a hash of the code that that release generated. So this file repeats how it did that, shares
nothing with today's generator, and must not follow its changes.
"""

import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import sympy
from sympy.core.parameters import distribute
from sympy.printing.str import StrPrinter

from fourier_act.catalogue.definition import Definition, Functor

_OPERATORS = {"Below": "<", "AtMost": "<=", "Above": ">", "AtLeast": ">="}
_OPERATORS |= {"Both": "&", "Either": "|"}
_MOST_CLIPS = 6


class Where(sympy.Function):  # type: ignore[misc]
    @classmethod
    def eval(cls, mask: Any, then: Any, otherwise: Any) -> Any:
        branches = then, otherwise

        def is_same_choice(node: Any) -> bool:
            return isinstance(node, Where) and node.args[0] == mask

        then = then.replace(is_same_choice, lambda node: node.args[1])
        otherwise = otherwise.replace(is_same_choice, lambda node: node.args[2])
        if then == otherwise:
            return then
        return None if (then, otherwise) == branches else cls(mask, then, otherwise)

    def _eval_derivative(self, symbol: sympy.Symbol) -> Any:
        return Where(self.args[0], *[branch.diff(symbol) for branch in self.args[1:]])


_SLOPES: dict[str, Callable[[Any], Any]] = {
    "abs": lambda x: Where(_call("Above", x, 0), 1, Where(_call("Below", x, 0), -1, 0)),
    "exp": lambda x: _call("exp", x),
    "expm1": lambda x: _call("exp", x),
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "sqrt": lambda x: 0.5 / _call("sqrt", x),
    "sin": lambda x: _call("cos", x),
    "cos": lambda x: -_call("sin", x),
    "atan": lambda x: 1 / (1 + x * x),
    "tanh": lambda x: _call("tanh_slope", x),
    "sigmoid": lambda x: _call("sigmoid_slope", x),
    "normal_cdf": lambda x: _call("normal_pdf", x),
}


@cache
def _function(name: str) -> Any:
    members: dict[str, Any] = {
        "fdiff": lambda self, *_: _SLOPES[name](self.args[0]),
        "_eval_evalf": lambda self, precision: None,
    }
    return type(name, (sympy.Function,), members)


def _call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


def _expression(value: Any) -> Any:
    if isinstance(value, _Symbol):
        return value.expr
    return sympy.Integer(int(value)) if float(value).is_integer() else sympy.Float(float(value))


def _method(combine: Callable[..., Any]) -> Any:
    def method(self: "_Symbol", *other: Any) -> "_Symbol":
        return _Symbol(combine(self.expr, *map(_expression, other)), self.clips)

    return method


class _Symbol:
    def __init__(self, expr: Any, clips: Iterator[bool]) -> None:
        self.expr, self.clips = expr, clips

    __add__ = __radd__ = _method(operator.add)
    __mul__ = __rmul__ = _method(operator.mul)
    __sub__, __rsub__ = _method(operator.sub), _method(lambda a, b: b - a)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(lambda a, b: b / a)
    __pos__, __neg__, __pow__ = _method(operator.pos), _method(operator.neg), _method(operator.pow)
    __lt__, __le__, __gt__, __ge__, __and__, __or__ = map(_method, map(_function, _OPERATORS))
    __abs__ = _method(_function("abs"))

    def __eq__(self, other: Any) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: Any) -> Any:
        return (self < other) | (self > other)

    def __getattr__(self, name: str) -> Any:
        if name not in _SLOPES:
            raise AttributeError(name)
        return lambda: _Symbol(_call(name, self.expr), self.clips)

    def choose(self, then: Any, otherwise: Any) -> "_Symbol":
        ceiling, inner = _expression(then), _expression(otherwise)
        if isinstance(inner, Where) and self.expr == _call("AtLeast", inner, ceiling):
            below, floor, x = inner.args
            if below == _call("AtMost", x, floor) and next(self.clips, True):
                capped = Where(_call("AtLeast", x, ceiling), ceiling, x)
                return _Symbol(Where(below, floor, capped), self.clips)
        return _Symbol(Where(self.expr, ceiling, inner), self.clips)


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Float(self, number: Any) -> str:
        return repr(float(number))

    _print_Integer = _print_Rational = _print_Zero = _print_Float

    def _print_Mul(self, product: Any) -> str:
        sign = "-" if product.could_extract_minus_sign() else ""
        factors = sympy.Mul.make_args(-product if sign else product)
        shown = [f"({self._print(f)})" if f.is_Add else self._print(f) for f in factors]
        return sign + " * ".join(shown)

    def _print_Pow(self, power: Any) -> str:
        base = self._print(power.base)
        if power.exp < 0:
            base = f"reciprocal({base})"
        elif not (power.base.is_Symbol or power.base.is_Function):
            base = f"({base})"
        shown = base
        for bit in f"{abs(int(power.exp)):b}"[1:]:
            shown = f"square({shown}) * {base}" if bit == "1" else f"square({shown})"
        return str(shown)

    def _print_Function(self, call: Any) -> str:
        name, arguments = type(call).__name__, [self._print(each) for each in call.args]
        if name in _OPERATORS:
            return f"({f' {_OPERATORS[name]} '.join(arguments)})"
        return f"{name.lower()}({', '.join(arguments)})"


def _program(results: list[Any]) -> str:
    steps, reduced = sympy.cse(results, symbols=sympy.numbered_symbols("t"))
    show = _Printer().doprint
    shown = [(str(name), show(step)) for name, step in steps]
    return f"Program(steps={shown}, results={[show(each) for each in reduced]})"


def _derived(functor: Functor, clips: Iterator[bool]) -> str:
    def symbol(name: str) -> _Symbol:
        return _Symbol(sympy.Symbol(name), clips)

    definition, x = functor.definition, symbol("x")
    columns = [symbol(f"p{j}") for j in range(functor.width)]
    constants = [symbol(f"c{j}") for j in range(len(definition.constants))]
    keywords = functor.keywords(columns, constants, symbol("noise"))
    value = _expression(definition.formula(x, **keywords))
    given = definition.slope(x, **keywords) if definition.slope else ()
    slopes = [_expression(each) for each in (given if isinstance(given, tuple) else [given])]
    variables = [x, *columns[: len(definition.learnable)]]
    slopes += [value.diff(variable.expr) for variable in variables[len(slopes) :]]
    return f"Derived(value={_program([value])}, derivatives={_program(slopes)})"


@cache
def names_in_first_release(definition: Definition) -> frozenset[str]:
    """A minimum of a maximum may have been written as `clip`, which gave other code then."""
    functors, names = dict.fromkeys((definition.functor, definition.training_functor)), set()
    for choices in itertools.product((True, False), repeat=_MOST_CLIPS):
        clips = reversed(choices)
        try:
            with distribute(False):
                code = ", ".join([_derived(functor, clips) for functor in functors])
        except AttributeError:  # It uses a primitive that came later.
            break
        identity = f"([{code}], {len(definition.constants)})"
        names.add(f"user_{hashlib.sha256(identity.encode()).hexdigest()[:16]}")
        if not any(choices[len(list(clips)) :]):  # All that it asked about have been tried.
            break
    return frozenset(names)
