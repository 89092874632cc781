"""Whether a layer is an activation, found by calling it on a few numbers, and which one it is.

Which one it is comes from the tape of `fuse` alone.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourier_act.fuser import CannotFuse, Findings, examine
from fourier_act.integrations.inspection.copies import quietly
from fourier_act.modules.layers import has_another_forward
from fourier_act.modules.lookup import ENTRIES
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.twins import own_class, twin_of
from fourier_act.ops.router import activate

_IN_F = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish")
FUNCTIONS = (
    *(getattr(F, name) for name in (*_IN_F, "hardswish", "softplus")),
    *(torch.relu, torch.tanh, torch.sigmoid),
)
FUNCTION_NAMES = frozenset(function.__name__ for function in FUNCTIONS)
# A class of these reads nothing but its own settings, so one look at its code is enough.
_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations", "timm.layers.activations")
_NAMED_LIKE_ONE = re.compile(r"(ELU|eLU|iLU|Swish|Activation)$")
_ANY_VALUE = 0.7  # for a parameter whose values are elsewhere, or not made yet
_LIMITING = ("tanh", "sigmoid", "hardsigmoid", "softplus", "softsign")


class Formula(NamedTuple):
    """An activation of the catalogue that has no parameters."""

    name: str
    arguments: tuple[tuple[str, float], ...] = ()

    def module(self) -> nn.Module:
        return ENTRIES[self.name].module(**dict(self.arguments))


class Traits(NamedTuple):
    limiting: bool = False  # of the kind that keeps a value in a range, as tanh and softplus do
    inplace: bool = False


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
        return Traits(getattr(getattr(layer, "definition", None), "name", None) in _LIMITING)
    if isinstance(layer, WrittenOut):
        return Traits()
    if not isinstance(layer, nn.Module):
        return _probed(layer, layer)
    home = type(layer).__module__
    if home.startswith("torch.") and home not in _LIBRARIES:
        return None
    # One that is built of others, as x * self.sigmoid(x) is, counts as a whole.
    if not all(map(_is_small, layer.parameters())) or not all(map(traits_of, layer.children())):
        return None
    traits = _probed(*(as_function(layer, training, _ANY_VALUE) for training in (False, True)))
    if not (layer.state_dict() or list(layer.children())):
        return traits
    if _NAMED_LIKE_ONE.search(type(layer).__name__):
        return (traits or Traits())._replace(limiting=False)
    # A learnable tanh stands in for a norm layer, and a bounded staircase is a quantiser.
    return traits if traits and not (traits.limiting and layer.state_dict()) else None


def formula_of(layer: Any) -> Formula | None:
    """The one of the catalogue that the layer computes now, if that has no parameters."""
    if isinstance(layer, WrittenOut):
        return layer.formula
    if is_ours(layer):
        name = getattr(getattr(layer, "definition", None), "name", None)
        is_bare = name in ENTRIES and not (layer.extra_repr() or layer.state_dict())
        return Formula(str(name)) if is_bare else None
    findings = _findings(layer)
    if findings is None or findings.built_in not in ENTRIES or findings.arguments is None:
        return None
    formula = Formula(findings.built_in, tuple(findings.arguments.items()))
    return None if formula.module().state_dict() else formula


def known_formula(layer: Any) -> Formula | None:
    """Its formula, if nothing but a change of `settings_of` it could make that another."""
    is_known = _is_a_librarys(layer) if isinstance(layer, nn.Module) else callable(layer)
    return formula_of(layer) if is_known else None


def operators_in(layer: Any) -> int:
    """How many of PyTorch's it runs on tensors of the input's size. 0 if that is not known."""
    findings = None if is_ours(layer) or isinstance(layer, WrittenOut) else _findings(layer)
    return findings.operators if findings else 0


def works_in_place(layer: Any) -> bool:
    return (traits_of(layer) or Traits()).inplace


def settings_of(layer: nn.Module) -> tuple[tuple[str, Any], ...]:
    """Its own public attributes, which could change what it computes."""
    common = {*vars(nn.Module()), "forward"}
    return tuple(
        (n, v) for n, v in vars(layer).items() if n not in common and not n.startswith("_")
    )


def comparable(setting: Any) -> Any:
    """A copy of a module has other objects for its partial functions and bound methods."""
    if isinstance(setting, partial):
        return setting.func, setting.args, setting.keywords
    return setting.__func__ if isinstance(setting, MethodType) else setting


def _is_a_librarys(layer: nn.Module) -> bool:
    is_bare = not (layer.state_dict() or list(layer.children()))
    return is_bare and own_class(type(layer)).__module__ in _LIBRARIES


class _Called(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward_of = function

    def forward(self, x: Tensor) -> Any:
        return self.forward_of(x)


# For a model has the same few in every block. By their code, and the text of their settings.
_examined: dict[tuple[Any, str], Findings | None] = {}


def _findings(layer: Any) -> Findings | None:
    key = None
    if is_function(layer):
        key = getattr(layer, "func", layer), repr(getattr(layer, "keywords", {}))
    elif isinstance(layer, nn.Module) and _is_a_librarys(layer) and not has_another_forward(layer):
        key = own_class(type(layer)).forward, repr((type(layer), settings_of(layer)))
    if key is not None and key in _examined:
        return _examined[key]
    try:
        findings = examine(layer if isinstance(layer, nn.Module) else _Called(layer))
    except CannotFuse:
        findings = None
    return findings if key is None else _examined.setdefault(key, findings)


def has_settings(layer: nn.Module) -> bool:
    """Whether it has attributes or submodules of its own, which could change what it computes."""
    return bool(settings_of(layer) or layer.state_dict() or list(layer.children()))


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
        twin = twin_of(layer, typical).train(training)

    @cache
    def at_full_width() -> tuple[nn.Module, tuple[int, ...]]:
        shape = examine(layer).shape  # It raises unless the layer is elementwise.
        wide = twin_of(layer, lambda state: typical(state).expand(state.shape).clone())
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


def _agree(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-8, atol=1e-8, equal_nan=True)


def _probed(f: Callable[[Tensor], Tensor], in_training: Any) -> Traits | None:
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
            in_training(points.clone().requires_grad_().clone())
            limiting = max(abs(at(1e4)), abs(at(-1e4))) < 2 or bool((y[0, 60:] > 0).all())
        except Exception:  # Any module may come here, and most take other input.
            return None
        return Traits(limiting, inplace=not _agree(x, points))


def _value_at(f: Callable[[Tensor], Tensor], x: float) -> float:
    return float(f(torch.full((1, 1), x, dtype=torch.float64)))
