"""Runs a method's own code, with stand-ins for the layers of its MLPs.

This serves an MLP that is written among other code, or is split over submodules as BERT's is. The
stand-ins compute nothing: each adds its name to a route such as "fc2(act(fc1(x)))", and when a
route is complete, the whole MLP runs at once. Code that goes any other way gets the real values.
"""

import operator
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fourier_act.contract import private
from fourier_act.integrations.fusion.shapes import Mlp
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.tracing import DEVICES, Path
from fourier_act.integrations.inspection.traits import is_function
from fourier_act.modules.layers import dropout_rate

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


def _context() -> tuple[Any, ...]:
    """Whether gradients are recorded, and each device's autocast dtype or None."""
    casts = [torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in DEVICES]
    return (torch.is_grad_enabled(), *casts)


class OwnCode:
    """One call of a method. `paths` are those of the stand-ins, and of the modules above them."""

    def __init__(self, module: nn.Module, routes: Routes, paths: dict[Path, bool]) -> None:
        self.module, self.routes, self.paths = module, routes, paths
        self.depth = 0  # how many calls of layers are under way
        self.redirecting = False
        self.pending: list[Deferred] = []  # in the order of their calls
        self.passed: list[weakref.ref[Deferred]] = []  # those that a fused MLP has run without

    def catch_up(self) -> None:
        """Make the calls that were put off, before the code does something that they could see."""
        pending, self.pending = self.pending, []
        for each in pending:
            each.compute()

    def finish(self, output: Any) -> Any:
        """A value that outlives the method is computed now, while the weights are the same."""
        self.catch_up()
        for reference in self.passed:
            if (each := reference()) is not None:
                each.compute()
        return values_in(output)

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
        context = _context()
        if self.pending and self.pending[-1].context != context:
            self.catch_up()
        waiting = [each for each in operands if type(each) is Deferred and each.is_pending]
        x = waiting[0].x if waiting else value_of(operands[0])
        here = route(name, *[each.route for each in waiting])
        is_known = here in self.routes and (not waiting or waiting[-1].x is x)
        # A call is put off only if a later change of its input can be noticed.
        may_wait = is_dynamo_compiling() or private.version(x) is not None
        if not is_known or not (may_wait or self.routes[here]):
            self.catch_up()
            return self.call(function, operands, {})
        mlp = self.routes[here]
        if mlp is None:
            self.pending.append(Deferred(self, here, x, function, operands, context))
            return self.pending[-1]
        for each in waiting:
            each.check_input()
            each.pass_over()
        self.pending = [each for each in self.pending if each.is_pending]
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
        # A layer may store something as it runs, or be about to change.
        if path in code.paths and any(each.function is module for each in code.pending):
            code.catch_up()
        value, path = getattr(module, name), (*path, name)
        if path in code.paths or (code.redirecting and isinstance(value, nn.Module)):
            return View(code, value, path) if callable(value) else value
        if callable(value) and name not in module.__dict__ and not hasattr(nn.Module, name):
            method = getattr(unfused(type(module)), name, None)
            if isinstance(method, FunctionType) and getattr(value, "__self__", None) is module:
                return partial(method, self)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self.viewed_from[0].catch_up()
        setattr(self.viewed_module, name, value_of(value))

    def __eq__(self, other: object) -> bool:
        return self.viewed_module is getattr(other, "viewed_module", other)

    def __hash__(self) -> int:
        return hash(self.viewed_module)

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
        if isinstance(index, slice) and isinstance(self.viewed_module, nn.Sequential):
            return View(self.viewed_from[0], self.viewed_module[index], ("[:]",))  # on no route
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

    def __init__(
        self, code: OwnCode, route: str, x: Tensor, function: Any, operands: Any, context: Any
    ) -> None:
        self.code, self.route, self.x, self.context = code, route, x, context
        self.function, self.operands, self.result = function, operands, None
        self.is_pending, self.is_passed = True, False
        self.version = None if is_dynamo_compiling() else private.version(x)
        if type(first := operands[0]) is Deferred and first.is_pending:
            self.version = first.version

    def check_input(self) -> None:
        if self.version is not None and private.version(self.x) != self.version:
            raise self._too_late("changed the input in place")

    def value(self) -> Any:
        self.code.catch_up()  # The reader may change it in place.
        self.compute()
        return self.result

    def compute(self) -> None:
        """As the call would have been made at the time."""
        if self.result is not None:
            return
        if self.is_passed and self._drops():
            raise self._too_late("read the values that dropout left")
        if self.operands[0] is self.x:
            self.check_input()
        self.is_pending = False
        if (now := _context()) == self.context:
            self.result = self.code.call(self.function, self.operands, {})
            return
        with ExitStack() as stack:
            if self.context[0]:
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self.context[0]))
            for device, dtype, other in zip(DEVICES, self.context[1:], now[1:], strict=True):
                if dtype != other:
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            self.result = self.code.call(self.function, self.operands, {})

    def pass_over(self) -> None:
        """The fused MLP runs without this value, and those that lead to it."""
        self.is_pending, self.is_passed = False, True
        for each in self.operands:
            if type(each) is Deferred and each.is_pending:
                each.pass_over()
        if not is_dynamo_compiling():
            self.code.passed.append(weakref.ref(self))

    def _drops(self) -> bool:
        if isinstance(self.function, nn.Dropout):
            return self.function.training and dropout_rate(self.function) != 0
        return self.route.startswith("dropout[") and not self.route.startswith("dropout[0.0]")

    def _too_late(self, what: str) -> RuntimeError:
        name = type(self.code.module).__name__
        return RuntimeError(
            f"{name} {what} inside its fused MLP, which it did not do when it was patched: call "
            f"fourier_act.unpatch(model), and patch with exclude={name}"
        )

    @property
    def device(self) -> torch.device:
        return self.x.device

    def __mul__(self, other: Any) -> Any:
        return self.code.step("mul", operator.mul, (self, other))

    def __imul__(self, other: Any) -> Any:
        is_gate = type(other) is Deferred and other.is_pending and self.is_pending
        return self * other if is_gate else self.value().mul_(value_of(other))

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
        if self.is_passed and name in ("register_hook", "retain_grad"):
            raise self._too_late("asked for the gradient of a value")
        return getattr(self.value(), name)


def _half(index: int, x: Tensor) -> Tensor:
    return x.chunk(2, -1)[index]


def value_of(value: Any) -> Any:
    return value.value() if type(value) is Deferred else value


def values_in(value: Any) -> Any:
    """Also in tuples, lists and dicts. The last two stay the same objects."""
    if type(value) is tuple:
        return tuple([values_in(each) for each in value])
    if type(value) in (list, dict):
        for key, each in list(value.items() if type(value) is dict else enumerate(value)):
            if type(each) is Deferred:
                value[key] = each.value()
            elif type(each) is list:
                values_in(each)
    return value_of(value)


def _on_the_value(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.value(), name)(*map(value_of, others))


# Python looks for operators on the class, where __getattr__ does not reach.
_ARITHMETIC = ("add", "radd", "sub", "rsub", "rmul", "truediv", "rtruediv", "pow", "matmul", "neg")
_IN_PLACE = ("iadd", "isub", "itruediv", "ipow", "setitem")
_OTHERS = ("abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "len", "bool")
for _name in (*_ARITHMETIC, *_IN_PLACE, *_OTHERS):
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
