"""What a call must give, and how far from that it may be: the bounds of docs/reference.md."""

from typing import NamedTuple

import numpy as np
import torch

import fourier_act as fa
from support.dual import Dual
from support.oracles import raf_denominator

VALUE_ERROR = 2e-6
FOURIER_ERROR = 1e-6
SIXTEEN_BIT_TERM_ERROR = 1e-4
SUMMING_ERROR = 1e-5
# float64 is held to this fraction of each float32 bound.
FLOAT64_FACTOR = 1e-6
# Past degrees (5, 4) RAF promises no bound. This many times the usual one shows a wrong formula.
HIGH_DEGREE_FACTOR = 50
# A growing exponential can overflow before a small factor brings it back.
EARLY_OVERFLOW = 1e34
ORACLE_LIMIT = 1e260
SERIES = ("coefficients", "residual_coefficients")
VECTORS = (*SERIES, "numerator", "denominator")
NOISE_SEED = 7


class Bound(NamedTuple):
    exact: np.ndarray
    error: np.ndarray  # infinite where nothing is promised


def array(tensor):
    return tensor.detach().to("cpu", torch.float64).numpy()


def run(module, x, grad):
    """The output ("value"), and the gradients of "x" and of each parameter."""
    leaves = {"x": x.detach().requires_grad_(), **dict(module.named_parameters())}
    torch.manual_seed(NOISE_SEED)
    value = module(leaves["x"])
    gradients = torch.autograd.grad(value, list(leaves.values()), grad)
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def run_plain(module, x, grad):
    """As `run`, by the plain formula in the input's own precision."""

    def call(x, parameters):
        return torch.func.functional_call(module, parameters, x)

    torch.manual_seed(NOISE_SEED)
    value, pull_back = torch.func.vjp(call, x, dict(module.named_parameters()))
    dx, gradients = pull_back(grad)
    return {"value": value, "x": dx, **gradients}


def check(case, module, x, grad, **options):
    found = run(module, x, grad)
    assert_within(found, expect(case, module, x, grad, **options), x)
    return found


def tamed(case, module, x):
    """x with 0 in place of each element near a pole or an overflow, which leaves a sum no bound."""
    exact, error = expect(case, module, x, torch.ones_like(x))["value"]
    return torch.where(x.new_tensor(abs(exact) + error < 1e30, dtype=torch.bool), x, 0)


def promised_elements(name, bound, dtype):
    """Where a result has a bound and fits its dtype. An oracle cannot pass by saying nothing."""
    exact, error = bound
    unknown = (np.isnan(exact) | np.isnan(error)) & (error != np.inf)
    assert not unknown.any(), f"{name}: the oracle is NaN for {unknown.sum()} of {exact.size}"
    with np.errstate(all="ignore"):
        promised = np.abs(exact) + error <= torch.finfo(dtype).max
    assert promised.any() or not exact.size, f"{name}: nothing is promised, so nothing is checked"
    return promised


def assert_within(found, bounds, x=None, may_overflow_above=np.inf):
    assert found.keys() == bounds.keys()
    for name, (exact, error) in bounds.items():
        assert found[name].shape == exact.shape, name
        got = array(found[name])
        promised = promised_elements(name, bounds[name], found[name].dtype)
        with np.errstate(all="ignore"):
            wrong = promised & ~(np.abs(got - exact) <= error)
            wrong &= ~((abs(exact) > may_overflow_above) & (got == exact * np.inf))
            excess = np.nan_to_num(np.abs(got - exact) / error, nan=np.inf)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(np.where(wrong, excess, 0).argmax(), got.shape)))
            by_element = x is not None and x.numel() and got.shape[: x.dim()] == x.shape
            where = f", where x = {x[at[: x.dim()]].item()!r}" if by_element else ""
            raise AssertionError(
                f"{name}: {wrong.sum()} of {wrong.size} are out of bounds. The worst, at {at}"
                f"{where}, is {got[at]} for {exact[at]} ± {error[at]:.3g}"
            )


@np.errstate(all="ignore")
def expect(case, module, x, grad, repeats=1, at_kinks=False):
    """A Bound for each result of `run`.

    Parameter gradients count each element `repeats` times. `at_kinks` takes away the allowance for
    two ulps of x, which would admit the slope of either side.
    """
    formula = _Formula(case, module, x)
    rows = _rows(case, x)
    exact = formula(rows.seen)
    errors = formula.errors(rows.seen, exact)
    shares = (0,) if at_kinks else (-1, -0.5, 0.5, 1)
    nearby = [formula(rows.seen + share * rows.doubt) for share in shares]
    # Past float64's own range the oracle's slopes are inf - inf, and nothing is promised.
    beyond = np.any([abs(near["value"]) > ORACLE_LIMIT for near in (exact, *nearby)], 0)
    for key in exact:
        moved = np.max([abs(near[key] - exact[key]) for near in nearby], 0)
        errors[key] = np.where(beyond, np.inf, errors[key] + moved)

    g = array(grad)
    bounds = {
        "value": Bound(exact["value"], errors["value"]),
        "x": Bound(rows.back(g * exact["x"]), rows.back(abs(g) * errors["x"], magnitudes=True)),
    }
    bounds = {name: _rounded(bound, x.dtype) for name, bound in bounds.items()}
    for name, parameter in module.named_parameters():
        keys = [key for key in exact if key[0] == name]
        terms = np.stack([repeats * g * exact[key] for key in keys], -1)
        allowed = np.stack([repeats * abs(g) * errors[key] for key in keys], -1)
        if repeats * terms.size > parameter.numel():
            allowed = allowed + formula.scale * SUMMING_ERROR * abs(terms)
        total, error, magnitude = (formula.sum(t, parameter) for t in (terms, allowed, abs(terms)))
        fits = magnitude <= torch.finfo(parameter.dtype).max
        rounding = _spacing(total, parameter.dtype) / 2
        bounds[name] = Bound(total, np.where(fits, error + rounding, np.inf))
    return bounds


def _spacing(values, dtype):
    limits = torch.finfo(dtype)
    return limits.eps * 2.0 ** np.floor(np.log2(np.maximum(abs(values), limits.tiny)))


def _rounded(bound, dtype):
    ulp = _spacing(np.nan_to_num(bound.exact), dtype) if dtype.itemsize == 2 else 0
    return Bound(np.asarray(bound.exact), np.asarray(bound.error + ulp))


class _Formula:
    """A case's oracle at a module's parameters."""

    def __init__(self, case, module, x):
        self.case, self.dtype, self.ndim = case, x.dtype, x.dim()
        self.scale = FLOAT64_FACTOR if x.dtype == torch.float64 else 1
        self.axis = getattr(module, "axis", -1) % max(x.dim(), 1)
        self.arguments = dict(case.constants)
        self.columns = {}
        for name in case.learnable:
            values = array(getattr(module, name))
            columns = np.moveaxis(values, -1, 0) if name in VECTORS else [values]
            duals = [Dual(self._along_axis(c), {(name, j): 1.0}) for j, c in enumerate(columns)]
            self.arguments[name] = duals if name in VECTORS else duals[0]
            self.columns.update({(name, j): dual.value for j, dual in enumerate(duals)})
        if case.name == "eelu":
            self.arguments["gain"] = _gain(module, x) if case.training else 1

    def _along_axis(self, column):
        trailing = [1] * (self.ndim - 1 - self.axis)
        return column.reshape(()) if column.size == 1 else column.reshape(-1, *trailing)

    def __call__(self, x):
        """For each element: the "value", the slope in "x", and the slope in each column."""
        result = self.case.oracle.formula(Dual(x, {"x": 1.0}), **self.arguments)
        slopes = {key: result.slopes[key] for key in ("x", *self.columns)}
        return {key: v + np.zeros_like(x) for key, v in {"value": result.value, **slopes}.items()}

    def sum(self, terms, parameter):
        shared = parameter.numel() == terms.shape[-1]
        axes = tuple(axis for axis in range(self.ndim) if shared or axis != self.axis)
        return terms.sum(axes).reshape(parameter.shape)

    def errors(self, x, exact):
        errors = {key: 2 * VALUE_ERROR * (1 + abs(values)) for key, values in exact.items()}
        errors["value"] = errors["value"] / 2
        if self.case.name == "fourier":
            errors.update(self._fourier_errors(x))
        if self.case.training:  # a kernel draws eelu's gain in its own precision
            errors["value"] = errors["value"] + VALUE_ERROR * np.maximum(x, 0)
        if self.dtype.itemsize == 2:
            for key in self.columns:
                size = 1 if key[0] in SERIES else 1 + abs(exact[key])
                errors[key] = np.maximum(errors[key], SIXTEEN_BIT_TERM_ERROR * size)
        factor = self.scale * (self._raf_factor(x) if self.case.name == "raf" else 1)
        return {key: factor * error for key, error in errors.items()}

    def _fourier_errors(self, x):
        name = self.case.learnable[0]
        sizes = [abs(column.value) for column in self.arguments[name]]
        omega = self.columns.get(("omega", 0), self.arguments["omega"])
        orders = [*range(1, len(sizes) // 2 + 1)] * 2
        weighted = list(zip(orders, sizes[1:], strict=True))
        errors = {
            "value": sizes[0] + sum(k * size for k, size in weighted),
            "x": sizes[0] + sum(omega * k * k * size for k, size in weighted),
            **{(name, j): k for j, k in enumerate([0, *orders])},
        }
        errors["omega", 0] = errors["x"] * abs(x) / omega  # the slope in x, times x / omega
        errors = {key: FOURIER_ERROR * error for key, error in errors.items()}
        if base := self.case.base:  # The two bounds add up.
            exact = base.oracle.formula(Dual(x, {"x": 1.0}), **base.constants)
            errors["value"] = errors["value"] + VALUE_ERROR * (1 + abs(exact.value))
            errors["x"] = errors["x"] + 2 * VALUE_ERROR * (1 + abs(exact.slopes["x"]))
        return errors

    def _raf_factor(self, x):
        numerator, d = self.arguments["numerator"], self.arguments["denominator"]
        m, n = len(numerator) - 1, len(d) - (self.arguments["version"] == "C")
        factor = 1 if m <= 5 and n <= 4 else HIGH_DEGREE_FACTOR
        if self.arguments["version"] != "N":
            return factor
        signed, unsigned = (raf_denominator(x, d, version).value for version in "NA")
        return np.where(abs(signed) < unsigned / 10, np.inf, factor)  # near a pole


def _gain(module, x):
    """eelu's k for each element, which is its output at 1 from the same seed."""
    ones = torch.ones(x.untyped_storage().nbytes(), dtype=torch.float64, device=x.device)
    torch.manual_seed(NOISE_SEED)
    with fa.use_backend("reference"):
        return array(module(ones.as_strided(x.shape, x.stride())))


class _Rows(NamedTuple):
    """x after its row statistics, where the activation takes any."""

    seen: np.ndarray
    doubt: np.ndarray  # how far `seen` moves within two ulps of x
    own: np.ndarray | float = 1.0  # the slope of `seen` in the same element of x
    statistics: tuple = ()  # for each: the slope of `seen` in it, and its slope in x

    def back(self, grad, magnitudes=False):
        size = abs if magnitudes else np.asarray
        through = [(grad * size(s)).sum(-1, keepdims=True) * share for s, share in self.statistics]
        return grad * self.own + sum(through)


def _rows(case, tensor):
    x, double = array(tensor), tensor.dtype == torch.float64
    doubt = 2 * _spacing(x, torch.float64 if double else torch.float32)
    if not case.has_rows or not x.size:
        return _Rows(x, doubt)
    if case.name == "abs_relu":
        alpha = case.constants["alpha"]
        doubt += VALUE_ERROR * (FLOAT64_FACTOR if double else 1) * abs(x).mean(-1, keepdims=True)
        return _Rows(
            x - alpha * x.mean(-1, keepdims=True), doubt, 1.0, ((-alpha, 1 / x.shape[-1]),)
        )
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    flat = high - low < 2.0**-63  # Such a row maps to 0, and gets no gradient.
    position = np.where(flat, 0.5, (x - low) / (high - low))
    stretch = np.where(flat, 0, 6 / (high - low))
    statistics, moved = [], doubt
    for extreme, weight in ((low, 1 - position), (high, position)):
        share = (x == extreme) / (x == extreme).sum(-1, keepdims=True)
        statistics.append((-stretch * weight, share))
        moved = moved + weight * (share * doubt).sum(-1, keepdims=True)
    return _Rows(6 * position - 3, stretch * moved, stretch, tuple(statistics))
