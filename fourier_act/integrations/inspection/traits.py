"""Whether a layer is an activation and what it computes, found by calling it on a few numbers."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourier_act.backends import use_backend
from fourier_act.integrations.inspection.copies import numeric_copy, quietly
from fourier_act.modules.fuse import CannotFuse, Fused, examine
from fourier_act.modules.lookup import ENTRIES
from fourier_act.modules.parameters import is_ours
from fourier_act.ops.router import activate

_IN_F = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish")
FUNCTIONS = (
    *(getattr(F, name) for name in (*_IN_F, "hardswish", "softplus")),
    *(torch.relu, torch.tanh, torch.sigmoid),
)
FUNCTION_NAMES = frozenset(function.__name__ for function in FUNCTIONS)
# Samples cannot show what arbitrary code does elsewhere, so only these classes get an equivalent.
_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations", "timm.layers.activations")
_NAMED_LIKE_ONE = re.compile(r"(ELU|eLU|iLU|Swish|Activation)$")
_FIXED = (
    "gelu",
    "gelu_tanh",
    "silu",
    "relu",
    "relu6",
    "selu",
    "mish",
    "hardswish",
    "relu2",
    "quick_gelu",
)
_ANY_VALUE = 0.7  # for a parameter whose values are elsewhere, or not made yet
_LIMITING = ("tanh", "sigmoid", "hardsigmoid", "softplus", "softsign")


class Formula(NamedTuple):
    """An activation of the catalogue that has no parameters."""

    name: str
    arguments: tuple[tuple[str, float], ...] = ()

    def module(self) -> nn.Module:
        return ENTRIES[self.name].module(**dict(self.arguments))


class Traits(NamedTuple):
    formula: Formula | None = None  # the one that it agrees with
    exact: bool = False  # whether that formula can stand in for it
    limiting: bool = False  # of the kind that keeps a value in a range, as tanh and softplus do
    composite: bool = False  # several PyTorch operators, each of which keeps its operands
    inplace: bool = False
    traced: bool = False  # whether `fuse` can run it, though it is not known to be that formula


class WrittenOut:
    """A formula that a method spells out, as a function."""

    def __init__(self, formula: Formula) -> None:
        self.formula, self.__name__ = formula, formula.name
        self.op, _ = formula.module().bind()  # type: ignore[operator]

    def __call__(self, x: Tensor) -> Tensor:
        return activate(self.op, x)


def name_of(function: Any) -> str:
    """Of a module, that of its class."""
    inner = function.func if isinstance(function, partial) else function
    return inner if isinstance(inner, str) else getattr(inner, "__name__", type(inner).__name__)


def is_function(value: object) -> bool:
    function = value.func if isinstance(value, partial) else value
    return isinstance(function, WrittenOut) or any(function is known for known in FUNCTIONS)


def traits_of(layer: Any) -> Traits | None:
    """None if the module or function is not an activation."""
    if is_ours(layer):
        name = getattr(getattr(layer, "definition", None), "name", None)
        is_fixed = name in _FIXED + _LIMITING and not layer.extra_repr()
        return Traits(Formula(str(name)) if is_fixed else None, limiting=name in _LIMITING)
    if isinstance(layer, WrittenOut):
        return Traits(layer.formula, exact=True, composite=True)
    if not isinstance(layer, nn.Module):
        return _probed(layer, layer, is_function(layer))
    home = type(layer).__module__
    if home.startswith("torch.") and home not in _LIBRARIES:
        return None
    # One that is built of others, as x * self.sigmoid(x) is, counts as a whole.
    if not all(map(_is_small, layer.parameters())) or not all(map(traits_of, layer.children())):
        return None
    modes = [as_function(layer, training, _ANY_VALUE) for training in (False, True)]
    if not (layer.state_dict() or list(layer.children())):
        return _probed(modes[0], modes[1], home in _LIBRARIES)
    traits = _probed(modes[0], modes[1], False)
    if _NAMED_LIKE_ONE.search(type(layer).__name__):
        return (traits or Traits())._replace(formula=None, limiting=False)
    # A learnable tanh stands in for a norm layer, and a bounded staircase is a quantiser.
    return traits if traits and not (traits.limiting and layer.state_dict()) else None


def examined(layer: Any, traits: Traits) -> Traits:
    """With whether `fuse` can run a module that no formula is known to equal."""
    if traits.exact or is_ours(layer) or not isinstance(layer, nn.Module):
        return traits
    if isinstance(layer, Fused):
        return traits._replace(traced=True, composite=False)
    try:
        findings = examine(layer)
    except CannotFuse:
        return traits
    return traits._replace(traced=not findings.inplace, composite=findings.operators > 1)


def traced_formula(layer: nn.Module) -> Formula | None:
    """The one of the catalogue that its code spells out, if that has no parameters."""
    try:
        findings = examine(layer)
    except CannotFuse:
        return None
    if findings.built_in not in ENTRIES or findings.arguments is None:
        return None
    formula = Formula(findings.built_in, tuple(findings.arguments.items()))
    return None if formula.module().state_dict() else formula


def has_settings(layer: nn.Module) -> bool:
    """Whether it has attributes or submodules of its own, which could change what it computes."""
    own = {name for name in vars(layer).keys() - vars(nn.Module()) if not name.startswith("_")}
    return bool(own - {"forward"} or layer.state_dict() or list(layer.children()))


def as_function(
    layer: Any, training: bool = False, if_unknown: float | None = None
) -> Callable[[Tensor], Tensor]:
    """Another library's activation in float64 on the CPU. Per-channel values give their mean.

    `if_unknown` stands for values that are sharded or on the meta device. Without it, a call fails.
    """
    if not isinstance(layer, nn.Module):
        return lambda x: layer(x)
    typical = partial(_typical, if_unknown=if_unknown)
    with torch.inference_mode(False):
        twin = numeric_copy(layer, typical).train(training)

    @cache
    def at_full_width() -> tuple[nn.Module, tuple[int, ...]]:
        shape = examine(layer).shape  # It raises unless the layer is elementwise.
        wide = numeric_copy(layer, lambda state: typical(state).expand(state.shape).clone())
        return wide.train(training), shape[1:]

    def function(x: Tensor) -> Tensor:
        try:
            values: Tensor = twin(x)
        except Exception:
            if not layer.state_dict():
                raise
            # It insists on its own axes or number of channels, so each x fills one example.
            wide, shape = at_full_width()
            examples = x.reshape(-1, *[1] * len(shape)).repeat(1, *shape)
            values = wide(examples).flatten(1)[:, 0]
        # A needless view would count as a second operator.
        return values if values.shape == x.shape else values.reshape(x.shape)

    return function


def _is_small(state: Tensor) -> bool:
    """Whether it has at most one value for each channel."""
    return not nn.parameter.is_lazy(state) and sum(size > 1 for size in state.shape) <= 1


def _typical(state: Tensor, if_unknown: float | None) -> Tensor:
    is_known = not state.is_meta and type(state.detach()) is Tensor
    if not _is_small(state) or (if_unknown is None and not is_known):
        return torch.empty(0, device="meta")  # on which the call fails
    values = state.detach() if is_known else torch.tensor(if_unknown, device="cpu")
    mean = values.to("cpu", torch.float64).mean()
    return mean.reshape([1] * state.dim())


@cache
def _points() -> Tensor:
    far = torch.logspace(-6, 30, 19, dtype=torch.float64)
    near = torch.arange(-100, 100, dtype=torch.float64) / 8
    return torch.cat([near, far, -far]).view(2, -1)


@cache
def _values(formula: Formula) -> Tensor:
    with use_backend("reference"):
        values: Tensor = formula.module()(_points())
    return values


def _agree(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-8, atol=1e-8, equal_nan=True)


def _probed(f: Callable[[Tensor], Tensor], in_training: Any, known: bool) -> Traits | None:
    with quietly(), torch.inference_mode(False), torch.enable_grad():
        points = _points()
        x = points.clone().requires_grad_().clone()
        try:
            y = f(x)
            slopes = y[0, :100].diff()
            at = partial(_value_at, f)
            linear = _agree(slopes, torch.full_like(slopes, (at(2.0) - at(1.0)) / 8))
            elementwise = y.shape == x.shape and _agree(f(points[:1, 5:90].clone()), y[:1, 5:90])
            if linear or not elementwise:
                return None
            trained = in_training(leaf := points.clone().requires_grad_().clone())
            candidates = [
                *map(Formula, _FIXED + _LIMITING),
                Formula("leaky_relu", (("slope", -at(-1.0)),)),
                *(Formula(name, (("alpha", -at(-1e30)),)) for name in ("elu", "celu")),
            ]
            limiting = max(abs(at(1e4)), abs(at(-1e4))) < 2 or bool((y[0, 60:] > 0).all())
        except Exception:  # Any module may come here, and most take other input.
            return None
        formula = next((each for each in candidates if _computes(each, y)), None)
        before = [node for node, _ in trained.grad_fn.next_functions] if trained.grad_fn else []
        composite = any(node not in (leaf.grad_fn, None) for node in before)
        exact = known and formula is not None and _agree(trained, y)
        return Traits(formula, exact, limiting, composite, inplace=not _agree(x, points))


def _value_at(f: Callable[[Tensor], Tensor], x: float) -> float:
    return float(f(torch.full((1, 1), x, dtype=torch.float64)))


def _computes(formula: Formula, y: Tensor) -> bool:
    try:
        return _agree(y, _values(formula))
    except ValueError:  # an argument out of the formula's range
        return False
