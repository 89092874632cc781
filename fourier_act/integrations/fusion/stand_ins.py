"""Runs a method's own code, with stand-ins for the layers of its MLPs.

This serves an MLP that is written among other code, or is split over submodules as BERT's is. The
stand-ins compute nothing: each adds its name to a route such as "fc2(act(fc1(x)))", and when a
route is complete, the whole MLP runs at once. Code that goes any other way gets the real values.
"""

import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fourier_act.contract import private
from fourier_act.integrations.fusion.shapes import Mlp
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.integrations.inspection.traits import is_function

# Each route that ends an MLP has that MLP, and each route on the way to one has None.
Routes = dict[str, Mlp | None]
# The attribute that lists, for each call of an activation function in a module's forward, the
# submodule that takes its place, or None.
REDIRECTS = "_redirected_calls"


def route(step: str, *operands: str) -> str:
    return f"{step}({', '.join(operands) or 'x'})"


def function_step(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """The name in a route of a dropout or an activation function, with its settings."""
    if function is F.dropout:
        return f"dropout[{rate_of(*arguments, **keywords)}]"
    settings = [*arguments, *[keywords[name] for name in keywords if name != "inplace"]]
    return f"{function.__name__}[{' '.join([str(each) for each in settings])}]"


def rate_of(p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    """Of F.dropout with these arguments."""
    return p if training and p else 0.0


class OwnCode:
    """One call of a method. `paths` are those of the stand-ins, and of the modules above them."""

    def __init__(self, module: nn.Module, routes: Routes, paths: dict[Path, bool]) -> None:
        self.module, self.routes, self.paths = module, routes, paths
        self.depth = 0  # how many calls of layers are under way
        self.redirecting = False

    def run(self, view: "View", method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = view.viewed_module
        function = getattr(unfused(type(module)), method)
        names = module.__dict__.get(REDIRECTS) if method == "forward" else None
        if names is None:
            return function(view, *args, **kwargs)
        self.redirecting = True
        redirect = _Redirect(self, view, names)
        with redirect:
            output = function(view, *args, **kwargs)
        if redirect.count != len(names):
            raise RuntimeError(
                f"{type(module).__name__}.forward called {redirect.count} activation functions, "
                f"and {len(names)} when it was patched, so its new activations would not be in "
                "their places: make those functions submodules, and patch again"
            )
        return output

    def step(self, name: str, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """function(*operands), now or when its value is needed."""
        waiting = [each for each in operands if type(each) is Deferred and each.result is None]
        x = waiting[0].x if waiting else value_of(operands[0])
        here = route(name, *[each.route for each in waiting])
        is_known = here in self.routes and (not waiting or waiting[-1].x is x)
        mlp = self.routes[here] if is_known else None
        if is_known and mlp is None:
            return Deferred(self, here, x, function, operands)
        if mlp is None:
            return self.call(function, operands, {})
        return self.call(mlp.forward, (self.module, x), {})

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.depth += 1
        try:
            return function(*map(value_of, args), **{k: value_of(v) for k, v in kwargs.items()})
        finally:
            self.depth -= 1


class View:
    """Stands for `self` in the method, and for the submodules on the way to an MLP's layers."""

    viewed_module: Any = None
    viewed_from: Any = None  # the call, and the path from its module

    def __init__(self, code: OwnCode, module: Any, path: Path = ()) -> None:
        object.__setattr__(self, "viewed_module", module)
        object.__setattr__(self, "viewed_from", (code, path))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance and super
        return type(self.viewed_module)

    def __getattr__(self, name: str) -> Any:
        module, (code, path) = self.viewed_module, self.viewed_from
        value, path = getattr(module, name), (*path, name)
        if path in code.paths or (code.redirecting and isinstance(value, nn.Module)):
            return View(code, value, path) if callable(value) else value
        if callable(value) and name not in module.__dict__ and not hasattr(nn.Module, name):
            method = getattr(unfused(type(module)), name, None)
            if isinstance(method, FunctionType) and getattr(value, "__self__", None) is module:
                return partial(method, self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed_module, name, value_of(value))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        code, path = self.viewed_from
        if code.paths.get(path):  # It holds some of an MLP's layers, so its own code runs too.
            code.depth += 1
            output = code.run(self, "forward", args, kwargs)
            code.depth -= 1
            return output
        if len(args) == 1 and not kwargs:
            return code.step(".".join(path), self.viewed_module, args)
        return code.call(self.viewed_module, args, kwargs)

    def __iter__(self) -> Any:
        code, path = self.viewed_from
        if not isinstance(self.viewed_module, nn.Sequential | nn.ModuleList):
            return iter(self.viewed_module)
        children = private.children(self.viewed_module).items()
        return iter([View(code, child, (*path, name)) for name, child in children])

    def __getitem__(self, index: Any) -> Any:
        return self.__getattr__(index) if isinstance(index, str) else list(self)[index]

    def __len__(self) -> int:
        return len(self.viewed_module)

    def __bool__(self) -> bool:
        return bool(self.viewed_module)


def view_class(kind: Any) -> type[View]:
    """For one class's modules. transformers' layers compare `type(self).forward` with their own."""
    return type(kind.__name__, (View,), {"forward": kind.forward})


class Deferred:
    """A value inside an MLP, which is computed only if something other than the MLP needs it."""

    def __init__(self, code: OwnCode, route: str, x: Tensor, function: Any, operands: Any) -> None:
        self.code, self.route, self.x = code, route, x
        self.function, self.operands, self.result = function, operands, None

    def value(self) -> Any:
        if self.result is None:
            self.result = self.code.call(self.function, self.operands, {})
        return self.result

    @property
    def device(self) -> torch.device:
        return self.x.device

    def __mul__(self, other: Any) -> Any:
        return self.code.step("mul", operator.mul, (self, other))

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        if (chunks, dim) != (2, -1):
            return self.value().chunk(chunks, dim)
        return tuple([self.code.step(f"half{i}", partial(_half, i), (self,)) for i in (0, 1)])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is Deferred:
            x, rest = args[0], args[1:]
            if function is torch.chunk:
                return x.chunk(*rest, **kwargs)
            if function is F.dropout or is_function(function):
                step = function_step(function, rest, kwargs)
                return x.code.step(step, lambda value: function(value, *rest, **kwargs), (x,))
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), value_of)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value(), name)


def _half(index: int, x: Tensor) -> Tensor:
    return x.chunk(2, -1)[index]


def value_of(value: Any) -> Any:
    return value.value() if type(value) is Deferred else value


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.value(), name)(*map(value_of, others))


# Python looks for operators on the class, where __getattr__ does not reach.
_ARITHMETIC = ("add", "radd", "sub", "rsub", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg")
for _name in (*_ARITHMETIC, "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "len"):
    setattr(Deferred, f"__{_name}__", _on_the_value(f"__{_name}__"))


class _Redirect(TorchFunctionMode):
    """Sends a forward's own calls of activation functions to the submodules that replace them."""

    def __init__(self, code: OwnCode, view: View, names: tuple[str | None, ...]) -> None:
        super().__init__()
        self.code, self.depth, self.view = code, code.depth, view
        self.names, self.count = names, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.code.depth == self.depth and args and is_function(func):
            self.count += 1
            if self.count <= len(self.names) and (name := self.names[self.count - 1]):
                return getattr(self.view, name)(args[0])
        return func(*args, **(kwargs or {}))
