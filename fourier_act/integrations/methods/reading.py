"""Reads a method, by running it once on stand-ins for its input, for `self` and for its globals.

The stand-ins allow only what an MLP does. So the method can change nothing, and all that decides
its course is noted: while those facts hold, another call would do the same.
"""

import builtins
import dis
import math
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial, partialmethod
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn

from fourier_act.contract import private
from fourier_act.integrations.inspection.projections import mixing_of
from fourier_act.integrations.inspection.tracing import Path, inline_name
from fourier_act.integrations.inspection.traits import FUNCTIONS, comparable, is_function
from fourier_act.modules.base import parameter
from fourier_act.modules.layers import is_intercepted

# The function that a module's method of this name runs now, or None if that is not known.
CodeOf = Callable[[nn.Module, str], Any]

_BINARY = ("add", "sub", "mul", "truediv", "pow")
ARITHMETIC = (
    *(getattr(operator, name) for name in (*_BINARY, "neg")),
    *(torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.neg, torch.square),
)
_ALLOWED = (*FUNCTIONS, *ARITHMETIC, F.dropout, torch.chunk, torch.clamp, torch.clip)
_PURE = (math, len, range, enumerate, zip, reversed, getattr, hasattr)
# It depends only on what is installed. diffusers' gate asks it.
_CONSTANT_HELPER = "diffusers.utils.import_utils", "is_torch_npu_available"
_CATCHING = ("PUSH_EXC_INFO", "SETUP_FINALLY")  # the second in Python 3.10
_SCALARS = (bool, int, float, str, type(None))
_INTERLEAVED = ((..., slice(None, None, 2)), (..., slice(1, None, 2)))
ABSENT = object()


class NotAnMlp(Exception):
    """Its text is a clause about the method, such as "it reads the tensor weight"."""


def refuse(reason: str) -> NoReturn:
    raise NotAnMlp(reason)


def find(module: Any, path: Path) -> Any:
    for name in path:
        state = module.__dict__
        module = state[name] if name in state else parameter(module, name)
    return module


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) is tuple else type(value) in _SCALARS


def _summary(value: Any) -> Any:
    """All that a method can learn of a value without going through a stand-in."""
    is_given = type(value) in _SCALARS or value is ABSENT or is_plain(value) or is_function(value)
    return type(value), comparable(value) if is_given else None


def _layer_names(container: nn.Module) -> list[str]:
    return list(private.children(container))


@dataclass
class Facts:
    """What a method read. Paths start at its module."""

    probes: list[tuple[Path, Callable[[Any], Any], Any]] = field(default_factory=list)
    globals: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    device: str | None = None  # the type of the input's, if it asked
    are_read_late: bool = False  # whether a layer ran before a value was read, and could change it

    def note(self, path: Path, probe: Callable[[Any], Any], value: Any) -> Any:
        if (fact := (path, probe, probe(value))) not in self.probes:
            self.probes.append(fact)
        return fact[-1]

    def hold(self, module: nn.Module, x: torch.Tensor) -> bool:
        for path, probe, expected in self.probes:
            try:
                value = find(module, path)
            except AttributeError:
                value = ABSENT
            if probe(value) != expected:
                return False
        for scope, name, value in self.globals:
            if scope.get(name, ABSENT) is not value:
                return False
        return self.device is None or self.device == x.device.type


def half(whole: Any, index: int, is_interleaved: bool) -> NoReturn:
    """Marks a half of a packed gate. It is never called."""
    raise NotImplementedError


class Value:
    """Stands for a tensor: the input, or the result of a layer or a function."""

    def __init__(self, reader: "Reader", source: Any, *args: Any, **kwargs: Any) -> None:
        self.reader, self.args, self.kwargs = reader, args, kwargs
        self.source = source  # a layer's path or a function; None for the input
        self.place: Path = source if type(source) is tuple else ()  # if it may be an activation
        self.operands = [each for each in (*args, *kwargs.values()) if type(each) is Value]
        reader.values.append(self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        reader, kwargs = next(each for each in args if type(each) is Value).reader, kwargs or {}
        if function is torch.chunk:
            return args[0].chunk(*args[1:], **kwargs)
        if not all(type(each) is Value or is_plain(each) for each in (*args, *kwargs.values())):
            refuse(f"it gives {function.__name__} something other than numbers")
        value = cls(reader, torch.clamp if function is torch.clip else function, *args, **kwargs)
        value.place = reader.place_of(function) if is_function(function) else ()
        return value

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(function, (), (self, *args), kwargs)

    def _apply_reflected(self, function: Any, other: Any) -> Any:
        return self.__torch_function__(function, (), (other, self))

    def _refuse(self, reason: str, *_: Any) -> NoReturn:
        refuse(reason)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Value", ...]:
        if (chunks, dim) != (2, -1):
            refuse("it splits a tensor in another way than a gate does")
        return tuple(Value(self.reader, half, self, index, False) for index in (0, 1))

    def __getitem__(self, index: Any) -> "Value":
        if index not in _INTERLEAVED:
            refuse("it takes a part of a tensor")
        return Value(self.reader, half, self, _INTERLEAVED.index(index), True)

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            self.reader.facts.device = self.reader.device
            return SimpleNamespace(type=self.reader.device)
        if getattr(torch, name, None) not in (*ARITHMETIC, torch.clamp, torch.clip):
            refuse(f"it uses a tensor's {name}")
        return partial(self._apply, getattr(torch, name))

    __neg__ = partialmethod(_apply, operator.neg)
    __bool__ = __eq__ = __ne__ = partialmethod(_refuse, "it branches on a tensor")
    __hash__ = object.__hash__


for _name in _BINARY:
    _function = getattr(operator, _name)
    setattr(Value, f"__{_name}__", partialmethod(Value._apply, _function))
    setattr(Value, f"__r{_name}__", partialmethod(Value._apply_reflected, _function))
    setattr(Value, f"__i{_name}__", partialmethod(Value._refuse, "it changes a tensor in place"))


class _Owned:
    """Stands for the module, or for an object that it holds. Each use goes to the reader."""

    def __init__(self, reader: "Reader", path: Path) -> None:
        object.__setattr__(self, "state", (reader, path))

    def __getattribute__(self, name: str) -> Any:
        reader, path = _state(self)
        return reader.attribute(path, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse(f"it stores {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reader, path = _state(self)
        return reader.call(path, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        reader, path = _state(self)
        return iter([reader.attribute(path, name) for name in reader.layers_in(path)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, index: Any) -> Any:
        return list(iter(self))[operator.index(index)]

    def __bool__(self) -> bool:
        reader, path = _state(self)
        return bool(reader.facts.note(path, bool, find(reader.module, path)))

    def __eq__(self, other: object) -> NoReturn:
        refuse("it compares an object of its own")


def _state(owned: _Owned) -> tuple["Reader", Path]:
    state: tuple[Reader, Path] = object.__getattribute__(owned, "state")
    return state


class _Torch:
    """Stands for torch or one of its submodules."""

    def __init__(self, reader: "Reader", module: ModuleType) -> None:
        self.__reader, self.__module = reader, module

    def __getattr__(self, name: str) -> Any:
        return self.__reader.allowed(name, getattr(self.__module, name, ABSENT))


class _Globals(dict[str, Any]):
    """It stays empty, so each name that the code looks up comes here."""

    def __init__(self, reader: "Reader", scope: dict[str, Any]) -> None:
        super().__init__(__builtins__={})  # which leaves it no way to import
        self.reader, self.scope = reader, scope

    def __missing__(self, name: str) -> Any:
        value = self.scope.get(name, ABSENT)
        self.reader.facts.globals.append((self.scope, name, value))
        return self.reader.allowed(
            name, getattr(builtins, name, value) if value is ABSENT else value
        )


class Reader:
    """One reading. It enters the submodules that hold `places`, and those that take two values."""

    def __init__(
        self, module: nn.Module, places: Collection[Path], device: str, code_of: CodeOf
    ) -> None:
        self.module, self.places, self.device, self.code_of = module, places, device, code_of
        self.facts, self.values = Facts(), list[Value]()
        self.objects: dict[Path, _Owned] = {}
        self._instructions: set[str] = set()  # the kinds that its code has
        self._functions: dict[Any, Path] = {}  # the activation functions that attributes hold
        self._running: list[tuple[Path, list[Any]]] = []  # each forward, and its function calls

    def read(self, code: Any) -> Value:
        """The method's result."""
        try:
            result = self._forward((), code, Value(self, None))
        except NotAnMlp:
            raise
        except Exception as error:
            raise NotAnMlp("it does more than call layers on one input") from error
        # `is` cannot be intercepted, and each name has a stand-in of its own.
        has_aliases = len({id(find(self.module, each)) for each in self.objects}) < len(
            self.objects
        )
        if has_aliases and "IS_OP" in self._instructions:
            refuse("it may ask whether two of its layers are one")
        used = {operand for value in self.values for operand in value.operands}
        if type(result) is not Value or len(used | {result}) != len(self.values):
            raise NotAnMlp("it computes something beside one result")
        return result

    def allowed(self, name: str, value: Any) -> Any:
        """What the code gets for a global, or for a name in torch."""
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
            return _Torch(self, value)
        is_constant = (getattr(value, "__module__", None), name) == _CONSTANT_HELPER
        if is_plain(value):
            self._note_a_late_read()
        elif not (is_constant or any(value is each for each in (*_ALLOWED, *_PURE))):
            refuse(f"it uses {name}")
        return value

    def attribute(self, path: Path, name: str) -> Any:
        owner, path = find(self.module, path), (*path, name)
        if name == "__call__":
            return _Owned(self, path[:-1])
        if name.startswith("__") or mixing_of(owner):
            refuse(f"it reads {'.'.join(path)}")
        value = getattr(owner, name, ABSENT)
        if isinstance(value, MethodType) and isinstance(owner, nn.Module):
            return partial(self._run, self._code(path[:-1], name), _Owned(self, path[:-1]))
        if value is not ABSENT and not (is_plain(value) or is_function(value)):
            if isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
                refuse(f"it reads {name}, which is a {type(value).__name__}")
            return self.objects.setdefault(path, _Owned(self, path))
        self.facts.note(path, _summary, value)
        if value is ABSENT:
            raise AttributeError(name)
        if is_function(value):
            self._functions[getattr(value, "func", value)] = path
        elif name != "training":
            self._note_a_late_read()
        return value

    def layers_in(self, path: Path) -> list[str]:
        container = find(self.module, path)
        if type(container).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            refuse(f"it goes through a {type(container).__name__}")
        names: list[str] = self.facts.note(path, _layer_names, container)
        return names

    def place_of(self, function: Any) -> Path:
        """For this call of an activation function, the path that its site has."""
        if function in self._functions:
            return self._functions.pop(function)
        path, calls = self._running[-1]
        calls.append(function)
        return *path, inline_name(len(calls) - 1)

    def call(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = find(self.module, path)
        if not isinstance(layer, nn.Module):
            refuse(f"it calls {'.'.join(path)}, which is no module")
        takes_one_value = len(args) == 1 and type(args[0]) is Value and not kwargs
        holds_a_place = any(each[: len(path)] == path != each for each in self.places)
        if takes_one_value and not holds_a_place:
            return Value(self, path, *args)
        if self.facts.note(path, is_intercepted, layer):
            refuse(f"{'.'.join(path)} has hooks")
        return self._forward(path, self._code(path, "forward"), *args, **kwargs)

    def _code(self, path: Path, name: str) -> Any:
        return self.facts.note(path, _CodeProbe(self.code_of, name), find(self.module, path))

    def _forward(self, path: Path, code: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._running.append((path, []))
        result = self._run(code, _Owned(self, path), *args, **kwargs)
        self._running.pop()
        return result

    def _run(self, code: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not has_no_state(code):
            refuse("its code is decorated, or has state of its own")
        self._instructions.update(each.opname for each in dis.get_instructions(code))
        if not self._instructions.isdisjoint(_CATCHING):
            refuse("it catches exceptions")
        scope = _Globals(self, code.__globals__)
        twin = FunctionType(code.__code__, scope, None, code.__defaults__)
        twin.__kwdefaults__ = code.__kwdefaults__
        result = twin(*args, **kwargs)
        if len(scope) > 1:
            refuse("it stores a global")
        return result

    def _note_a_late_read(self) -> None:
        self.facts.are_read_late |= any(type(each.source) is tuple for each in self.values)


@dataclass(frozen=True)
class _CodeProbe:
    code_of: CodeOf
    name: str

    def __call__(self, module: Any) -> Any:
        return self.code_of(module, self.name) if isinstance(module, nn.Module) else None


def has_no_state(function: Any) -> bool:
    """Whether it is a plain function, with no closure and no default that could change."""
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return all(map(is_plain, defaults))
