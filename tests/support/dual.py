"""Forward differentiation in NumPy, so that oracles owe nothing to autograd or to SymPy."""

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.special import expit, ndtr

# Each ufunc's partial derivatives, in forms that do not cancel.
PARTIALS = {
    np.add: lambda a, b: (None, None),  # None is 1, and saves the product
    np.subtract: lambda a, b: (None, -1),
    np.multiply: lambda a, b: (b, a),
    np.divide: lambda a, b: (1 / b, -(a / b) / b),
    np.power: lambda a, n: (n * a ** (n - 1), 0),
    np.negative: lambda a: (-1,),
    np.absolute: lambda a: (np.sign(a),),
    np.exp: lambda a: (np.exp(a),),
    np.expm1: lambda a: (np.exp(a),),
    np.log: lambda a: (1 / a,),
    np.log1p: lambda a: (1 / (1 + a),),
    np.logaddexp: lambda a, b: (expit(a - b), expit(b - a)),
    np.tanh: lambda a: (4 * expit(2 * a) * expit(-2 * a),),
    np.sin: lambda a: (np.cos(a),),
    np.arctan: lambda a: (1 / (1 + a * a),),
    expit: lambda a: (expit(a) * expit(-a),),
    ndtr: lambda a: (np.exp(-a * a / 2) / np.sqrt(2 * np.pi),),
}
COMPARISONS = (np.greater, np.greater_equal, np.less, np.less_equal)


class Dual(NDArrayOperatorsMixin):
    """An array, and the derivative of each element in each of several named variables."""

    def __init__(self, value, slopes):
        self.value, self.slopes = value, slopes

    def __array_ufunc__(self, ufunc, method, *operands):
        operands = [lift(operand) for operand in operands]
        values = [operand.value for operand in operands]
        if ufunc in COMPARISONS:
            return ufunc(*values)
        slopes = {}
        for operand, partial in zip(operands, PARTIALS[ufunc](*values), strict=True):
            for name, slope in operand.slopes.items():
                part = slope if partial is None else partial * slope
                slopes[name] = slopes[name] + part if name in slopes else part
        return Dual(ufunc(*values), slopes)

    def map(self, linear):
        return Dual(linear(self.value), {name: linear(s) for name, s in self.slopes.items()})


def lift(operand):
    return operand if isinstance(operand, Dual) else Dual(operand, {})


def where(condition, then, otherwise):
    """Selects the derivatives too, so nothing leaks from the branch not taken."""
    then, otherwise = lift(then), lift(otherwise)
    slopes = {
        name: np.where(condition, then.slopes.get(name, 0), otherwise.slopes.get(name, 0))
        for name in then.slopes.keys() | otherwise.slopes.keys()
    }
    return Dual(np.where(condition, then.value, otherwise.value), slopes)
