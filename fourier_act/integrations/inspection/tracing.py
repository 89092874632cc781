"""Follows a method's data flow, by running it on placeholders in a throwaway copy of its module.

Unlike `torch.fx.symbolic_trace` this changes no global state, fires no hook, and gets through
branches on tensors by guessing. A trace says whether it had to guess.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

from fourier_act.contract import private
from fourier_act.integrations.inspection.copies import quietly, with_scratch_globals
from fourier_act.integrations.inspection.formulas import FORMULA as FORMULA
from fourier_act.integrations.inspection.formulas import join_formulas
from fourier_act.integrations.inspection.traits import is_function
from fourier_act.modules.twins import own_class, twin_of

Path = tuple[str, ...]
# The name of the submodule that takes the place of a function call in a forward.
INLINE = "fused_activation"
MOST_GUESSES = 10_000


class LayerCall(NamedTuple):
    """What a `call_module` node calls: the attribute `path[-1]` of `owner`."""

    owner: nn.Module
    path: Path  # from the traced module
    layer: Any
    inline: bool = False  # a function call, for which the attribute need not exist

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.path[-1]

    @property
    def current(self) -> Any:
        """What runs there today: an earlier patch may have replaced a function call."""
        return getattr(self.owner, self.path[-1], self.layer) if self.inline else self.layer


class Trace(NamedTuple):
    nodes: list[fx.Node]
    exact: bool  # nothing was guessed or stored, no other tensor was read, and nothing failed

    @property
    def calls(self) -> list[LayerCall]:
        return [call for call in map(call_of, self.nodes) if call is not None]


def call_of(node: Any) -> LayerCall | None:
    return node.meta.get("call") if isinstance(node, fx.Node) else None


def layer_of(node: Any) -> Any:
    call = call_of(node)
    return None if call is None else call.layer


def inline_name(number: int) -> str:
    """For a forward's first, second... call of an activation function."""
    return f"{INLINE}_{number}" if number else INLINE


def with_settings(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The function of x alone. Most hand their settings over by name, but softplus is built in."""
    names = ("beta", "threshold") if function is nn.functional.softplus else ()
    return partial(function, **dict(zip(names, arguments, strict=False)), **keywords)


def chunked(node: fx.Node) -> tuple[Any, Any] | None:
    """The number of chunks and the axis, if the node is a call of `chunk`."""
    if node.target not in ("chunk", torch.chunk):
        return None
    given = {"dim": 0, **dict(zip(("chunks", "dim"), node.args[1:], strict=False)), **node.kwargs}
    return given.get("chunks"), given["dim"]


def attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The submodules, and the functions that may be activations, as the module's code sees them."""
    own, children = vars(module), private.children(module)
    for name, child in children.items():
        if child is not None and name not in own:
            yield name, child
    for name, value in own.items():
        named_so = isinstance(value, FunctionType | partial) and name.lstrip("_").startswith("act")
        if is_function(value) or named_so or (name in children and value is not None):
            yield name, value


def names_in(function: Any) -> set[str]:
    """The attributes and globals that a function mentions, also in its lambdas."""
    codes = [getattr(inspect.unwrap(function), "__code__", None)]
    for code in codes:
        codes += [each for each in getattr(code, "co_consts", ()) if isinstance(each, CodeType)]
    return {name for code in codes for name in getattr(code, "co_names", ())}


def methods_using(module: nn.Module, *names: str) -> list[str]:
    """The methods that mention one of these names."""
    found: dict[str, Any] = {}
    for kind in reversed(own_class(type(module)).__mro__):
        if kind not in (nn.Module, object):
            found.update(vars(kind))
    return [
        method
        for method, function in found.items()
        if isinstance(function, FunctionType)
        and not method.startswith("__")
        and not names_in(function).isdisjoint(names)
    ]


def flags_in_a_trace(training: bool) -> dict[str, bool]:
    return {"training": training, "gradient_checkpointing": False}


def trace(
    module: nn.Module,
    method: str,
    enters: Callable[[LayerCall], bool] = lambda call: False,
    training: bool = False,
    contrary: bool = False,
    inputs: list[Any] | None = None,
) -> Trace:
    """`enters` picks the submodules whose forward to follow, and `contrary` reverses the guesses.

    Without `inputs`, it gets a placeholder for each argument that it requires.
    A node's `meta` has `stored` if its value went into an attribute, `in_place` for an operator
    such as `+=`, and `joined` for the operators of a formula that has become one call.
    """
    tracer = _Tracer(enters, training, contrary)
    with quietly(), torch.enable_grad():
        twin = tracer.twin(module, ())
        try:
            function = getattr(type(twin), method)
            inputs = inputs or [tracer.make("placeholder", name) for name in _inputs(function)]
            tracer.make("output", "output", tracer.run(module, (), function, twin, *inputs))
        except Exception:  # Placeholders are not tensors. What was seen until then still holds.
            tracer.exact = False
    for now, before in tracer.states:
        for value in (value for name, value in now.items() if value is not before.get(name, ...)):
            tracer.exact = False
            if isinstance(value, fx.Proxy):
                value.node.meta["stored"] = True
    join_formulas(tracer.graph)
    return Trace(list(tracer.graph.nodes), tracer.exact)


def _inputs(function: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [each.name for each in positional if each.default is each.empty] or ["x"]


class _Placeholder(fx.Proxy):
    @property
    def device(self) -> torch.device:
        """A guess, so that asking for it does not count as reading the value."""
        tracer: Any = self.tracer
        # These ask only in order to get round a fault of PyTorch 1 on Apple's GPUs.
        tracer.exact &= type(tracer.running[-1][0]).__module__ == "diffusers.models.activations"
        return torch.device("cpu")

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})
        raise TypeError("a trace cannot follow a change to a part of a tensor")

    def _in_place(self, name: str, other: Any) -> Any:
        """torch.fx would take `+=` for `+`."""
        result = getattr(operator, name)(self, other)
        result.node.meta["in_place"] = getattr(operator, f"i{name}")
        return result


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(_Placeholder, f"__i{_name}__", partialmethod(_Placeholder._in_place, _name))


class _Tracer(GraphAppendingTracer):
    def __init__(self, enters: Callable[[LayerCall], bool], training: bool, contrary: bool) -> None:
        super().__init__(fx.Graph())
        self.enters, self.training, self.contrary = enters, training, contrary
        self.exact, self.guesses = True, 0
        self.running: list[tuple[nn.Module, Path, list[fx.Node]]] = []
        # Each twin's attributes, and what they were before the method ran.
        self.states: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def make(self, kind: str, target: str, *arguments: Any) -> fx.Proxy:
        result: fx.Proxy = self.create_proxy(kind, target, arguments, {}, name="node")
        return result

    def twin(self, module: nn.Module, path: Path, call: LayerCall | None = None) -> nn.Module:
        twin = twin_of(module, _without_values, is_shared=lambda submodule: True)
        if call is not None:
            twin.forward = partial(self.called, call, twin)
        vars(twin).update(flags_in_a_trace(self.training))
        for name, layer in attributes(module):
            call = LayerCall(module, (*path, name), layer)
            if isinstance(layer, nn.Module) and not isinstance(layer, torch.jit.ScriptModule):
                stand_in: Any = self.twin(layer, call.path, call)
            else:
                stand_in = partial(self.called, call, None)
            (vars(twin) if name in vars(twin) else private.children(twin))[name] = stand_in
        self.states.append((vars(twin), dict(vars(twin))))
        return twin

    def run(self, module: nn.Module, path: Path, f: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append((module, path, []))
        try:
            return with_scratch_globals(f, names_in(f))(*args, **kwargs)
        finally:
            self.running.pop()

    def called(self, call: LayerCall, twin: Any, /, *args: Any, **kwargs: Any) -> Any:
        if twin is not None and self.enters(call):
            try:
                return self.run(call.layer, call.path, type(twin).forward, twin, *args, **kwargs)
            except Exception:
                self.exact = False
        result = self.create_proxy("call_module", "layer", args, kwargs)
        result.node.meta["call"] = call
        return result

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any) -> fx.Node:
        if is_function(target) and args and not _holds_node((args[1:], kwargs)):
            owner, path, earlier = self.running[-1]
            function = with_settings(target, args[1:], kwargs)
            node = self.graph.create_node("call_module", "layer", args[:1])
            node.meta["call"] = LayerCall(owner, (*path, inline_name(len(earlier))), function, True)
            earlier.append(node)
        else:
            node = self.graph.create_node(kind, target, args, kwargs, "node")
        return node

    def proxy(self, node: fx.Node) -> Any:
        proxy = _Placeholder(node, self)
        count = (chunked(node) or [None])[0]
        return tuple(proxy[index] for index in range(count)) if isinstance(count, int) else proxy  # type: ignore[index]

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            self.exact = False
            return self.make("get_attr", "state").node
        try:
            return super().create_arg(a)
        except Exception:  # a cache or a config
            self.exact = False
            return None

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.exact, self.guesses = False, self.guesses + 1
        if self.guesses > MOST_GUESSES:
            raise RuntimeError("a loop on a tensor's value")
        # This gets past both `assert a == b` and `if a != b: raise`.
        return (obj.node.target is operator.eq) != self.contrary

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        self.exact = False
        return iter([obj[0]])  # type: ignore[index]


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    shape = () if nn.parameter.is_lazy(tensor) else tensor.shape
    return torch.empty(shape, dtype=None if tensor.is_quantized else tensor.dtype, device="meta")


def _holds_node(arguments: Any) -> bool:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return bool(nodes)
