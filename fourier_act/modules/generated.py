"""The class and the function that each definition gets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fourier_act.catalogue.definition import Definition
from fourier_act.codegen import signatures
from fourier_act.contract.arguments import checked_argument, checked_flag, checked_integer
from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.contract.private import exporting
from fourier_act.modules.builtin import BUILTIN
from fourier_act.modules.elementwise import Elementwise, WithBuiltin, check_shared, op_of
from fourier_act.modules.tables import spread, table_of
from fourier_act.ops import proxies
from fourier_act.ops.distributed import uniform
from fourier_act.ops.router import activate


def _has_builtin(definition: Definition) -> bool:
    return definition.built_in and definition.name in BUILTIN


def _column(definition: Definition, name: str, value: object, x: Tensor, axis: int) -> Tensor:
    dtype = COMPUTE_DTYPE[x.dtype]
    if not isinstance(value, Tensor):
        number = checked_argument(name, value, definition.arguments[name])
        return torch.full((1,), number, dtype=dtype, device=x.device)
    if value.dtype is not dtype:
        check_floating(name, value)
        value = value.to(dtype)
    if value.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {value.device}")
    if value.dim() == 0:
        return value.unsqueeze(0)
    if value.shape != (1,):
        check_shared(definition, name)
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
    if proxies.is_proxy(x):
        return proxies.record(function, x, **values, **options)
    check_floating("x", x)
    axis = options.get("axis", -1)
    training = definition.noisy and checked_flag("training", options["training"])
    for name, argument in definition.arguments.items():
        if name not in definition.learnable:
            values[name] = checked_argument(name, values[name], argument)
    if (not is_dynamo_compiling() or exporting()) and _has_builtin(definition):
        builtin = BUILTIN[definition.name]
        if builtin.serves(x) and (not builtin.takes or builtin.takes(x, axis, *values.values())):
            return builtin.operator(x, *values.values())
    columns, channels = [], None
    for name in definition.learnable:
        columns.append(_column(definition, name, values[name], x, axis))
        if columns[-1].shape[0] != 1:
            channels = columns[-1].shape[0]
    if training:
        dtype = COMPUTE_DTYPE[x.dtype]
        like = columns[0] if columns else torch.empty(0, dtype=dtype, device=x.device)
        columns.append(uniform(1, like))
    if channels is not None and len(columns) > 1:
        columns = [each if len(each) == channels else spread(each, channels) for each in columns]
    table = table_of(columns, channels is not None)
    return activate(op_of(definition, values, axis, training), x, table)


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
    if _has_builtin(definition):
        members["builtin"] = BUILTIN[definition.name]
    base = WithBuiltin if "builtin" in members else Elementwise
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
