"""A stand-in for x, and the record of the elementwise operators that are called on it."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from fourier_act.contract import private
from fourier_act.fuser.errors import CannotFuse, Misfit, no_kernel_has
from fourier_act.fuser.operators import ARITHMETIC, LOGIC, name_of
from fourier_act.fuser.programs import Column, Step, StepResult
from fourier_act.fuser.threads import on_a_new_thread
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


class Call(NamedTuple):
    name: str
    inplace: bool
    function: Any
    arguments: Sequence[Any]
    keywords: dict[str, Any]


@dataclass(slots=True)
class Held:
    """What a tensor shares with its views, and an operator changes in place."""

    value: StepResult
    dtype: torch.dtype


class StandIn(Tensor):
    """A tensor that is computed from x, element by element. It is on the meta device."""

    tape: "Tape"
    held: Held
    # Its shape, with the strides that it would have as a view of a contiguous x.
    places: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name, inplace = name_of(function)
        for each in (*arguments, *keywords.values()):
            if type(each) is StandIn:
                return each.tape.handle(Call(name, inplace, function, arguments, keywords))
        raise no_kernel_has(name)  # It takes a list of tensors.


class Tape:
    """The steps so far, and the tensors that they have combined with x."""

    def __init__(self, x: Input) -> None:
        self.x, self.places = x, torch.empty(x.shape, device="meta")
        self.steps: list[Step] = []
        self.columns: list[Tensor] = []
        self.versions: list[int | None] = []  # of the columns, when they were used
        self.axis: int | None = None  # of x, along which the columns change
        self.widest = x.dtype
        self.stand_ins: list[ref[StandIn]] = []
        self._device_type, self._is_grad_enabled = x.device.type, torch.is_grad_enabled()

    def handle(self, call: Call) -> Any:
        """Each call on one of its stand-ins."""
        raise NotImplementedError

    def add(self, step: Step) -> StepResult:
        self.steps.append(step)
        return StepResult(len(self.steps) - 1)

    def stand_in(self, held: Held, places: Tensor) -> StandIn:
        made = places.as_subclass(StandIn)
        made.tape, made.held, made.places = self, held, places
        self.stand_ins.append(ref(made))
        return made

    def record(self, call: Call, places: Tensor | None = None) -> StandIn:
        name, inplace, function, arguments, keywords = call
        if name not in ARITHMETIC and name not in LOGIC:
            raise no_kernel_has(name)
        self.check_grad_mode(name)
        if keywords:
            inplace = inplace or bool(keywords.get("inplace"))
            if keywords.get("out") is not None or "memory_format" in keywords:
                raise CannotFuse(f"it calls {name} with out= or memory_format=")
            keywords = {key: v for key, v in keywords.items() if key not in ("inplace", "out")}
        given = (*arguments, *keywords.values())
        if inplace and type(given[0]) is not StandIn:
            raise CannotFuse(f"it writes into a tensor of its own, with {name}_")
        places = self._common_places(name, given) if places is None else places
        operands = tuple([self._operand(name, each, places) for each in given])
        step = Step(name, function, operands, tuple(keywords), inplace)
        kinds = [_kind_of(each) for each in given]
        dtype = _result_dtype(function, step.keywords, self.x.device, self.autocast(), *kinds)
        if dtype is not self.x.dtype and dtype.is_floating_point:
            self.allow(name, dtype)
        result = self.add(step)
        if not inplace:
            return self.stand_in(Held(result, dtype), places)
        target: StandIn = given[0]
        if dtype is not target.held.dtype or places.shape != target.places.shape:
            raise Misfit(f"the result of {name} does not fit in place")
        target.held.value = result
        return target

    def check_grad_mode(self, name: str) -> None:
        if torch.is_grad_enabled() is not self._is_grad_enabled:
            raise CannotFuse(f"it calls {name} under no_grad, or in an autograd Function")

    def autocast(self) -> torch.dtype | None:
        kind = self._device_type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def allow(self, name: str, dtype: torch.dtype) -> None:
        """Computing in more bits than the forward does is no change. Rounding x is one."""
        if torch.promote_types(dtype, self.x.dtype) is not dtype:
            raise Misfit(f"it rounds {self.x.dtype} to {dtype}, with {name}")
        self.widest = torch.promote_types(self.widest, dtype)

    def _common_places(self, name: str, given: Sequence[Any]) -> Tensor:
        places, rank = None, 0
        for each in given:
            if type(each) is StandIn:
                places = each.places if places is None else places
                if each.tape is not self or not are_aligned(each.places, places):
                    raise CannotFuse(f"it combines different elements of its input, with {name}")
            elif isinstance(each, Tensor):
                rank = max(rank, each.dim())
        assert places is not None
        return places[(None,) * (rank - places.dim())] if rank > places.dim() else places

    def _operand(self, name: str, value: Any, places: Tensor) -> Any:
        if type(value) is StandIn:
            return value.held.value
        if isinstance(value, _PYTHON_VALUES):
            return value
        if isinstance(value, numbers.Real):  # NumPy's
            return float(value)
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
            self.versions.append(private.version(value))
        if value.dtype is not torch.bool:
            return Column(index)
        return self.add(Step("gt", torch.gt, (Column(index), 0), ()))

    def _follow_channels(self, name: str, shape: torch.Size, places: Tensor) -> None:
        axes = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
        if len(axes) > 1:
            raise CannotFuse(
                f"it gives {name} a tensor of shape {tuple(shape)}, and a kernel takes one value "
                "or one for each channel"
            )
        wanted, x = (shape[axes[0]], places.stride(axes[0])), self.places
        found = list(zip(x.shape, x.stride(), strict=True))
        if places.shape[axes[0]] != wanted[0] or wanted not in found:
            raise Misfit(f"it gives {name} a tensor of shape {tuple(shape)}, which fits no axis")
        axis = found.index(wanted) - len(found)
        if self.axis not in (None, axis):
            raise Misfit("its parameters change along more than one axis of its input")
        self.axis = axis


def are_aligned(a: Tensor, b: Tensor) -> bool:
    """Whether each index has the same element of x in both."""
    if a is b:
        return True
    strides = zip(a.shape, a.stride(), b.stride(), strict=False)
    return a.shape == b.shape and all(size == 1 or p == q for size, p, q in strides)


def _kind_of(operand: Any) -> Any:
    """All that type promotion reads of it."""
    if type(operand) is StandIn:
        return operand.held.dtype, min(operand.places.dim(), 1)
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

    return on_a_new_thread(call)
