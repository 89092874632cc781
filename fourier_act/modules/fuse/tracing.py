"""Runs a forward on a stand-in for x, which `__torch_function__` tells of each call on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from fourier_act.contract import private
from fourier_act.modules.fuse.apart import apart
from fourier_act.modules.fuse.errors import CannotFuse, Misfit
from fourier_act.modules.fuse.operators import ALIASES, ARITHMETIC, LOGIC
from fourier_act.modules.fuse.programs import Column, Program, Result, Step, X
from fourier_act.modules.layers import is_ordinary

_PYTHON_VALUES = (int, float, str, torch.dtype, torch.device, type(None))


class Input(NamedTuple):
    """All that a forward may learn of x. A block knows this much before x is made."""

    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool = True

    @classmethod
    def of(cls, x: Tensor) -> "Input":
        return cls(x.shape, x.dtype, x.device, x.is_contiguous())


@dataclass(slots=True)
class Storage:
    """What a tensor shares with its views, and an operator changes in place."""

    value: Result
    dtype: torch.dtype


class StandIn(Tensor):
    """A tensor that is computed from x, element by element. It is on the meta device."""

    trace: "Trace"
    storage_: Storage
    # Its shape, with the strides that it would have as a view of a contiguous x.
    places: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name, inplace = _name_of(function)
        for each in (*arguments, *keywords.values()):
            if type(each) is StandIn:
                return each.trace.handle(name, inplace, function, arguments, keywords)
        raise _no_kernel_has(name)  # It takes a list of tensors.


@cache
def _name_of(function: Any) -> tuple[str, bool]:
    """The operator's name in the tables, and whether this form of it works in place."""
    name: str = function.__name__
    if name == "__get__":  # a property
        return getattr(function.__self__, "fget", function.__self__).__name__, False
    if (getattr(function, "__module__", None) or "").startswith("torch._ops"):
        return f"torch.ops.{function}", False
    bare = name.strip("_").removeprefix("special_")
    return ALIASES.get(bare, bare), name.endswith("_") and not name.endswith("__")


def _no_kernel_has(name: str) -> CannotFuse:
    if name in ("bool", "item", "int", "tolist", "numpy", "array"):
        return CannotFuse(f"it reads its input's values into Python, with {name}")
    return CannotFuse(f"it calls {name}, which is not among the operators that kernels have")


class Trace:
    """One run of a forward."""

    def __init__(self, forward: Callable[[Tensor], Any], x: Input) -> None:
        self.x = x
        self.steps: list[Step] = []
        self.columns: list[Tensor] = []
        self.axis: int | None = None  # of x, along which the columns change
        self.widest = x.dtype
        self._versions: list[int | None] = []
        self._made: list[ref[StandIn]] = []
        self._failure: Exception | None = None
        self._device_type, self._is_grad_enabled = x.device.type, torch.is_grad_enabled()
        self._places = torch.empty(x.shape, device="meta")

        given = Storage(X, x.dtype)
        output = self._checked(forward(self._stand_in(given, self._places)))
        self._failure = CannotFuse("it keeps a tensor from its forward")
        self.dtype, self.is_input = output.dtype, output is given
        self.program = Program(tuple(self.steps), output.value)
        # What x holds afterwards, if the forward changes it in place.
        self.overwrites = None if given.value == X else Program(self.program.steps, given.value)
        if any(each() is not None for each in self._made):
            raise self._failure

    def _checked(self, output: object) -> Storage:
        if self._failure is not None:  # which the forward has caught
            raise self._failure
        if type(output) is not StandIn or output.trace is not self:
            raise CannotFuse(
                "it does not return one tensor that PyTorch's operators compute from its input"
            )
        if not _are_aligned(output.places, self._places):
            raise Misfit("its output has another shape or order than its input")
        if not output.storage_.dtype.is_floating_point:
            raise CannotFuse(f"its output is {output.storage_.dtype}")
        if [private.version(each) for each in self.columns] != self._versions:
            raise CannotFuse("it changes a tensor in place after using it")
        return output.storage_

    def _stand_in(self, storage: Storage, places: Tensor) -> StandIn:
        made = places.as_subclass(StandIn)
        made.trace, made.storage_, made.places = self, storage, places
        self._made.append(ref(made))
        return made

    def handle(
        self, name: str, inplace: bool, function: Any, arguments: Any, keywords: dict[str, Any]
    ) -> Any:
        if self._failure is not None:
            raise self._failure
        try:
            if name in _SPECIAL and not inplace:
                return _SPECIAL[name](self, name, function, arguments, keywords)
            return self._record(name, function, arguments, keywords, inplace)
        except Exception as error:
            self._failure = error
            raise

    def _record(
        self,
        name: str,
        function: Callable[..., Tensor],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        inplace: bool = False,
        places: Tensor | None = None,
    ) -> StandIn:
        if name not in ARITHMETIC and name not in LOGIC:
            raise _no_kernel_has(name)
        self._check_grad_mode(name)
        if keywords:
            inplace = inplace or bool(keywords.get("inplace"))
            if keywords.get("out") is not None:
                raise CannotFuse(f"it calls {name} with out=")
            keywords = {key: v for key, v in keywords.items() if key not in ("inplace", "out")}
        given = (*arguments, *keywords.values())
        if inplace and type(given[0]) is not StandIn:
            raise CannotFuse(f"it writes into a tensor of its own, with {name}_")
        places = self._common_places(name, given) if places is None else places
        operands = tuple([self._operand(name, each, places) for each in given])
        step = Step(name, function, operands, tuple(keywords), inplace)
        kinds = [_kind_of(each) for each in given]
        dtype = _result_dtype(function, step.keywords, self.x.device, self._autocast(), *kinds)
        if dtype is not self.x.dtype and dtype.is_floating_point:
            self._allow(name, dtype)
        self.steps.append(step)
        result = Result(len(self.steps) - 1)
        if not inplace:
            return self._stand_in(Storage(result, dtype), places)
        target: StandIn = given[0]
        if dtype is not target.storage_.dtype or places.shape != target.places.shape:
            raise Misfit(f"the result of {name} does not fit in place")
        target.storage_.value = result
        return target

    def _check_grad_mode(self, name: str) -> None:
        if torch.is_grad_enabled() is not self._is_grad_enabled:
            raise CannotFuse(f"it calls {name} under no_grad, or in an autograd Function")

    def _autocast(self) -> torch.dtype | None:
        kind = self._device_type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _allow(self, name: str, dtype: torch.dtype) -> None:
        """Computing in more bits than the forward does is no change. Rounding x is one."""
        if torch.promote_types(dtype, self.x.dtype) is not dtype:
            raise Misfit(f"it rounds {self.x.dtype} to {dtype}, with {name}")
        self.widest = torch.promote_types(self.widest, dtype)

    def _common_places(self, name: str, given: Sequence[Any]) -> Tensor:
        places, rank = None, 0
        for each in given:
            if type(each) is StandIn:
                places = each.places if places is None else places
                if each.trace is not self or not _are_aligned(each.places, places):
                    raise CannotFuse(f"it combines different elements of its input, with {name}")
            elif isinstance(each, Tensor):
                rank = max(rank, each.dim())
        assert places is not None
        return places[(None,) * (rank - places.dim())] if rank > places.dim() else places

    def _operand(self, name: str, value: Any, places: Tensor) -> Any:
        if type(value) is StandIn:
            return value.storage_.value
        if isinstance(value, _PYTHON_VALUES):
            return value
        if not isinstance(value, Tensor) or not is_ordinary(value) or value.is_complex():
            raise CannotFuse(f"it gives {name} a {type(value).__name__}, which no kernel takes")
        if value.device != self.x.device and not (value.is_cpu and value.dim() == 0):
            raise CannotFuse(f"it gives {name} a tensor on {value.device}")
        if value.numel() != 1:
            self._follow_channels(name, value.shape, places)
        index = next((j for j, each in enumerate(self.columns) if each is value), None)
        if index is None:
            index = len(self.columns)
            self.columns.append(value)
            self._versions.append(private.version(value))
        if value.dtype is not torch.bool:
            return Column(index)
        self.steps.append(Step("gt", torch.gt, (Column(index), 0), ()))
        return Result(len(self.steps) - 1)

    def _follow_channels(self, name: str, shape: torch.Size, places: Tensor) -> None:
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
        if len(axes) > 1:
            raise CannotFuse(
                f"it gives {name} a tensor of shape {tuple(shape)}, and a kernel takes one value "
                "or one for each channel"
            )
        wanted, x = (shape[axes[0]], places.stride(axes[0])), self._places
        found = list(zip(x.shape, x.stride(), strict=True))
        if places.shape[axes[0]] != wanted[0] or wanted not in found:
            raise Misfit(f"it gives {name} a tensor of shape {tuple(shape)}, which fits no axis")
        axis = found.index(wanted) - len(found)
        if self.axis not in (None, axis):
            raise Misfit("its parameters change along more than one axis of its input")
        self.axis = axis

    # Calls that are not a step of the formula, or that are one under another name.

    def _ask_shape(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        arguments = [each.places if type(each) is StandIn else each for each in arguments]
        return function(*arguments, **keywords)

    def _ask_type(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        return function(*map(self._emptied, arguments), **keywords)

    def _emptied(self, value: Any) -> Any:
        if type(value) is not StandIn:
            return value
        return torch.empty(0, dtype=value.storage_.dtype, device=self.x.device)

    def _rearrange(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        source, places = arguments[0], self._ask_shape(name, function, arguments, keywords)
        if type(source) is not StandIn:
            return places
        self._check_grad_mode(name)
        if any(isinstance(each, torch.dtype) for each in (*arguments, *keywords.values())):
            raise CannotFuse("it reads its input's bits, with view")
        if name not in _PERMUTING and places.shape != source.places.shape:
            # A copy would decide the output's layout, and hide where each element came from.
            if not (self.x.is_contiguous and source.places.is_contiguous()):
                raise Misfit(f"it calls {name} on a tensor that is not contiguous")
        elif name not in _PERMUTING:
            places = source.places
        return self._stand_in(source.storage_, places)

    def _contiguous(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        source = arguments[0]
        if keywords or not self.x.is_contiguous:
            raise Misfit("it changes its input's layout, with contiguous")
        return source if source.places.is_contiguous() else source.clone()

    def _cast(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        source, cast = arguments[0], self._ask_type(name, function, arguments, keywords)
        if type(source) is not StandIn:
            return cast
        self._check_grad_mode(name)
        storage = source.storage_
        if not isinstance(cast, Tensor) or cast.device != self.x.device:
            raise _no_kernel_has(name)
        if {"copy", "memory_format"} & keywords.keys():
            raise CannotFuse(f"it copies its input, with {name}")
        if cast.dtype is storage.dtype:
            return source
        if not cast.is_floating_point():
            raise CannotFuse(f"it casts to {cast.dtype}, with {name}")
        if storage.dtype.is_floating_point:
            self._allow(name, cast.dtype)
            return self._stand_in(Storage(storage.value, cast.dtype), source.places)
        self.steps.append(Step("positive", Tensor.float, (storage.value,), ()))
        return self._stand_in(Storage(Result(len(self.steps) - 1), cast.dtype), source.places)

    def _extreme(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        if not isinstance(keywords.get("other", arguments[-1] if arguments[1:] else None), Tensor):
            raise _no_kernel_has(f"{name} over an axis")
        return self._record(f"{name}imum", function, arguments, keywords)

    def _clamp(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        by_tensors = any(isinstance(each, Tensor) for each in (*arguments[1:], *keywords.values()))
        return self._record(name + " by tensors" * by_tensors, function, arguments, keywords)

    def _where(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        if function is not torch.where:  # The method takes the condition second.
            arguments = (*arguments[1:2], arguments[0], *arguments[2:])
        return self._record(name, torch.where, arguments, keywords)

    def _prelu(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        x, weight = (*arguments, *keywords.values())
        shape = [-1, *[1] * (x.dim() - 2)] if x.dim() > 1 else []
        if self._autocast() is not None or weight.dtype is not x.dtype:
            raise Misfit("it calls prelu on mixed dtypes")
        return self._record(name, _broadcast_prelu, (x, weight.reshape(shape)), {})

    def _expand_as(self, name: str, function: Any, arguments: Any, keywords: Any) -> Any:
        value, like = arguments
        if type(value) is StandIn or not 0 < value.dim() <= like.dim():
            raise _no_kernel_has(name)
        return self._record("positive", torch.positive, (value,), {}, places=like.places)


_PERMUTING = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT")
_RESHAPING = ("reshape", "reshape_as", "view", "view_as", "flatten", "unflatten")
_OF_TYPE = ("dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_floating_point")
_SPECIAL: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("shape", "size", "dim", "ndim", "numel", "len"), Trace._ask_shape),
    **dict.fromkeys((*_OF_TYPE, "is_complex", "is_nested", "is_sparse"), Trace._ask_type),
    **dict.fromkeys(("new_tensor", "new_zeros", "new_ones", "new_full"), Trace._ask_type),
    **dict.fromkeys((*_PERMUTING, *_RESHAPING, "squeeze", "unsqueeze"), Trace._rearrange),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "bfloat16"), Trace._cast),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), Trace._clamp),
    **dict.fromkeys(("max", "min"), Trace._extreme),
    "contiguous": Trace._contiguous,
    "expand_as": Trace._expand_as,
    "prelu": Trace._prelu,
    "where": Trace._where,
}


def _broadcast_prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, weight * x)


def _are_aligned(a: Tensor, b: Tensor) -> bool:
    """Whether each index has the same element of x in both."""
    if a is b:
        return True
    strides = zip(a.shape, a.stride(), b.stride(), strict=False)
    return a.shape == b.shape and all(size == 1 or p == q for size, p, q in strides)


def _kind_of(operand: Any) -> Any:
    """All that type promotion reads of it."""
    if type(operand) is StandIn:
        return operand.storage_.dtype, min(operand.places.dim(), 1)
    return (operand.dtype, min(operand.dim(), 1)) if isinstance(operand, Tensor) else operand


@lru_cache(4096, typed=True)
def _result_dtype(
    function: Callable[..., Tensor],
    keywords: tuple[str, ...],
    device: torch.device,
    autocast: torch.dtype | None,
    *kinds: Any,
) -> torch.dtype:
    """PyTorch is asked, and so also raises its own errors for what it does not take."""

    def call() -> torch.dtype:
        operands = [
            torch.zeros([0] * each[1], dtype=each[0], device=device)
            if type(each) is tuple
            else each
            for each in kinds
        ]
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            result: Tensor = Step("", function, (), keywords).call(function, operands)
        return result.dtype

    return apart(call)
