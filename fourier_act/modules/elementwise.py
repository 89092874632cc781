"""The class and the function that each definition gets."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from fourier_act.catalogue.definition import Definition
from fourier_act.codegen import signatures
from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import COMPUTE_DTYPE, ROWS_CENTERED, Op
from fourier_act.modules.base import Activation, check_shape, checked_flag, checked_integer
from fourier_act.modules.builtin import BUILTIN, stands_in
from fourier_act.ops.distributed import uniform
from fourier_act.ops.router import activate


def _op(definition: Definition, values: dict[str, Any], axis: int, training: bool) -> Op:
    name = (definition.training_functor if training else definition.functor).name
    constants = tuple([values[n] for n in definition.constants]) if definition.constants else ()
    if definition.centering:
        return Op(name, (), constants, axis, ROWS_CENTERED, values[definition.centering])
    return Op(name, (), constants, axis)


def _table(columns: list[Tensor], per_channel: bool) -> Tensor | None:
    """The table of these columns, all of shape (1,) or, per channel, (channels,)."""
    if not columns:
        return None
    if len(columns) == 1:
        return columns[0].unsqueeze(-1) if per_channel else columns[0]
    # Not axis -1, for which torch 2.11 misplaces the shards of DTensors.
    return torch.stack(columns, 1) if per_channel else torch.cat(columns)


def _check_shared(definition: Definition, name: str) -> None:
    if definition.centering:
        raise ValueError(f"{name}: {definition.name} centres rows, so its parameters are shared")


class Elementwise(Activation):
    """The base of each definition's class."""

    definition: ClassVar[Definition]
    channels: int | None = None
    axis = -1
    _placed: Tensor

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
            _check_shared(definition, "channels")
            self.channels = checked_integer("channels", channels, low=1)
        self.axis = checked_integer("axis", axis)
        self.trainable = checked_flag("trainable", trainable)
        self._start: dict[str, float] = {}
        for name, value in values.items():
            value = definition.arguments[name].checked(name, value)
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

    def bind(self) -> tuple[Op, Tensor | None]:
        definition = self.definition
        noisy = definition.noisy and self.training
        op = _op(definition, self.__dict__, self.axis, noisy)
        if not (definition.learnable or noisy):
            return op, None
        columns = []
        for name in definition.learnable:
            columns.append(getattr(self, name))
            check_shape(name, columns[-1], (self.channels or 1,))
        if noisy:
            like = columns[0] if columns else self._placed
            draw = uniform(1, like)
            columns.append(draw.expand(self.channels or 1))
        return op, _table(columns, self.channels is not None)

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
    """Alone, it calls PyTorch's operator. In a gate or a block it is fused like the others."""

    def forward(self, x: Tensor = ..., inplace: bool = False) -> Tensor:  # type: ignore[assignment]
        definition = self.definition
        if stands_in(definition.name, x):
            builtin = BUILTIN[definition.name][1]
            return builtin(x, *[self.__dict__[name] for name in definition.constants])
        return super().forward(x)


def _has_builtin(definition: Definition) -> bool:
    return definition.built_in and definition.name in BUILTIN


def _column(definition: Definition, name: str, value: object, x: Tensor, axis: int) -> Tensor:
    dtype = COMPUTE_DTYPE[x.dtype]
    if not isinstance(value, Tensor):
        number = definition.arguments[name].checked(name, value)
        return torch.full((1,), number, dtype=dtype, device=x.device)
    if value.dtype is not dtype:
        check_floating(name, value)
        value = value.to(dtype)
    if value.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {value.device}")
    if value.dim() == 0:
        return value.unsqueeze(0)
    if value.shape != (1,):
        _check_shared(definition, name)
        if not -x.dim() <= checked_integer("axis", axis) < x.dim():
            raise ValueError(f"axis {axis} is out of range for x of shape {tuple(x.shape)}")
        if value.shape != (x.shape[axis],):
            raise ValueError(
                f"{name} must hold one value, or one for each of the {x.shape[axis]} channels on "
                f"axis {axis} of x, got shape {tuple(value.shape)}"
            )
    return value


def _evaluate(
    function: Callable[..., Tensor],
    definition: Definition,
    x: Tensor,
    values: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in COMPUTE_DTYPE:
        if not isinstance(x, Tensor) and hasattr(x, "__torch_function__"):  # a torch.fx proxy
            return handle_torch_function(function, (x,), x, **values, **options)
        check_floating("x", x)
    axis = options.get("axis", -1)
    training = definition.noisy and checked_flag("training", options["training"])
    for name, argument in definition.arguments.items():
        if name not in definition.learnable:
            values[name] = argument.checked(name, values[name])
    if _has_builtin(definition) and stands_in(definition.name, x):
        return BUILTIN[definition.name][1](x, *values.values())
    columns, per_channel = [], False
    for name in definition.learnable:
        column = _column(definition, name, values[name], x, axis)
        columns.append(column)
        per_channel = per_channel or column.shape[0] != 1
    if training:
        dtype = COMPUTE_DTYPE[x.dtype]
        like = columns[0] if columns else torch.empty(0, dtype=dtype, device=x.device)
        columns.append(uniform(1, like))
    if per_channel and len(columns) > 1:
        columns = [column.expand(x.shape[axis]) for column in columns]
    return activate(_op(definition, values, axis, training), x, _table(columns, per_channel))


def _compile(definition: Definition, parameters: str, returns: str, body: str) -> Any:
    """A function with a real signature, so that Python binds its arguments at no cost."""
    source = (
        "def close_over(_definition, _fixed_op):\n"
        f"    def _function({parameters}) -> {returns}:\n"
        f"        return {body}\n"
        "    return _function"
    )
    made: dict[str, Any] = {}
    exec(compile(source, f"<activation {definition.name}>", "exec"), globals(), made)
    return made["close_over"](definition, Op(definition.functor.name))


def _dict_source(names: Sequence[str]) -> str:
    return "{" + ", ".join(f"{name!r}: {name}" for name in names) + "}"


def make_class(definition: Definition) -> type[Elementwise]:
    for name in definition.arguments:
        if hasattr(Elementwise, name):
            raise ValueError(f"{definition.name} may not name an argument {name}: modules use it")
    values = _dict_source(list(definition.arguments))
    layout = ", channels, axis, trainable" if definition.learnable else ""
    constructor = _compile(
        definition,
        signatures.constructor_parameters(definition),
        "None",
        f"self._set_up({values}, device, dtype{layout})",
    )
    constructor.__name__ = "__init__"
    constructor.__qualname__ = f"{definition.class_name}.__init__"
    # Pickle finds a class again by these two names.
    home, path = "fourier_act.modules.catalogue", definition.class_name
    if not definition.built_in:
        home, path = definition.formula.__module__, f"{definition.formula.__qualname__}.module"
    members = {
        "__module__": home,
        "__qualname__": path,
        "__doc__": signatures.class_docstring(definition),
        "__init__": constructor,
        "definition": definition,
    }
    base = WithBuiltin if _has_builtin(definition) else Elementwise
    return type(definition.class_name, (base,), members)


def make_function(definition: Definition) -> Callable[..., Tensor]:
    body = "activate(_fixed_op, x)"
    if definition.arguments or definition.noisy or _has_builtin(definition):
        values = _dict_source(list(definition.arguments))
        options = ["axis"] * bool(definition.learnable) + ["training"] * definition.noisy
        body = f"_evaluate(_function, _definition, x, {values}, {_dict_source(options)})"
    function: Callable[..., Tensor] = _compile(
        definition, signatures.function_parameters(definition), "torch.Tensor", body
    )
    function.__name__ = function.__qualname__ = definition.name
    function.__module__ = (
        "fourier_act.functional" if definition.built_in else definition.formula.__module__
    )
    function.__doc__ = signatures.function_docstring(definition)
    return function
