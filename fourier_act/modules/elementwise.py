"""The base of each definition's class."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourier_act.catalogue.definition import Definition
from fourier_act.contract.arguments import checked_argument, checked_flag, checked_integer
from fourier_act.contract.op import ROWS_CENTERED, Op
from fourier_act.contract.private import exporting
from fourier_act.modules.base import Activation, check_shape, parameter
from fourier_act.modules.builtin import Builtin
from fourier_act.modules.tables import table_of
from fourier_act.ops.distributed import uniform


def op_of(definition: Definition, values: dict[str, Any], axis: int, training: bool) -> Op:
    name = (definition.training_functor if training else definition.functor).name
    constants = tuple([values[n] for n in definition.constants]) if definition.constants else ()
    if definition.centering:
        return Op(name, (), constants, axis, ROWS_CENTERED, values[definition.centering])
    return Op(name, (), constants, axis)


def check_shared(definition: Definition, name: str) -> None:
    if definition.centering:
        raise ValueError(f"{name}: {definition.name} centres rows, so its parameters are shared")


class Elementwise(Activation):
    """An activation that a definition gives."""

    definition: ClassVar[Definition]
    # The Op if only the channels' axis can change it, and all of `bind` if nothing can.
    _constant_op: ClassVar[Op | None] = None
    _constant_binding: ClassVar[tuple[Op, None] | None] = None
    channels: int | None = None
    axis = -1
    _placed: Tensor

    def __init_subclass__(cls) -> None:
        definition = getattr(cls, "definition", None)
        if definition is not None:
            varies = definition.constants or definition.centering or definition.noisy
            cls._constant_op = op = None if varies else Op(definition.functor.name)
            cls._constant_binding = (op, None) if op and not definition.learnable else None

    def _set_up(
        self,
        values: dict[str, float],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        channels: int | None = None,
        axis: int = -1,
        trainable: bool = True,
    ) -> None:
        Activation.__init__(self)
        definition = self.definition
        if channels is not None:
            check_shared(definition, "channels")
            self.channels = checked_integer("channels", channels, low=1)
        self.axis = checked_integer("axis", axis)
        self.trainable = checked_flag("trainable", trainable)
        self._start: dict[str, float] = {}
        for name, value in values.items():
            value = checked_argument(name, value, definition.arguments[name])
            if name in definition.learnable:
                self._start[name] = value
                self._add_state(name, (self.channels or 1,), trainable, device, dtype)
            else:
                setattr(self, name, value)
        if definition.noisy and not definition.learnable:
            # Follows .to(), and so tells on which device to draw.
            self.register_buffer("_placed", torch.empty(0, device=device), persistent=False)
        Elementwise.reset_parameters(self)

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for name, start in self._start.items():
                getattr(self, name).fill_(start)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Other libraries store a parameter in a shape that broadcasts, as DAC does (1, C, 1)."""
        for key in (prefix + name for name in self._start):
            stored: Any = state_dict.get(key)
            is_shaped = isinstance(stored, Tensor) and stored.dim() != 1
            if is_shaped and sum(size != 1 for size in stored.shape) <= 1:
                state_dict[key] = stored.flatten()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def bind(self) -> tuple[Op, Tensor | None]:
        if binding := self._constant_binding:
            return binding
        definition, op = self.definition, self._constant_op
        learnable, noisy = definition.learnable, definition.noisy and self.training
        if op is None or (learnable and self.axis != -1):
            op = op_of(definition, self.__dict__, self.axis, noisy)
        if not (learnable or noisy):
            return op, None
        channels = self.channels
        columns, shape = [], (channels or 1,)
        for name in learnable:
            columns.append(column := parameter(self, name))
            check_shape(name, column, shape)
        if noisy:
            draw = uniform(1, columns[0] if columns else self._placed)
            columns.append(draw.expand(shape))
        return op, table_of(columns, channels is not None)

    def extra_repr(self) -> str:
        shown: dict[str, object] = {}
        if self.channels is not None:
            shown = {"channels": self.channels, "axis": self.axis}
        fixed = [name for name in self.definition.arguments if name not in self._start]
        shown.update({name: getattr(self, name) for name in fixed})
        if not self.trainable:
            shown["trainable"] = False
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class WithBuiltin(Elementwise):
    """Alone, it may call PyTorch's operator. In a gate or a block it is fused like the others."""

    builtin: ClassVar[Builtin]
    _takes_only_x: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._takes_only_x = not cls.definition.arguments

    def forward(self, x: Tensor = ..., inplace: bool = False) -> Tensor:  # type: ignore[assignment]
        if is_dynamo_compiling() and not exporting():  # The router chooses, and with fewer guards.
            return Activation.forward(self, x, False)
        builtin = self.builtin
        if builtin.serves(x):
            if self._takes_only_x:
                return builtin.operator(x)
            arguments = self._builtin_arguments()
            if arguments and (not builtin.takes or builtin.takes(x, self.axis, *arguments)):
                return builtin.operator(x, *arguments)
        return Activation.forward(self, x)

    def _builtin_arguments(self) -> list[Any]:
        """Empty if they are not what they should be, which `bind` then reports."""
        return [self.__dict__[name] for name in self.definition.constants]
