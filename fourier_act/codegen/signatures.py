"""The signatures and docstrings of a definition's class and function, as source text.

The running classes and their stubs are both made from this text, so they cannot disagree.
"""

import inspect

from fourier_act.catalogue.definition import Definition

INPLACE = "inplace: bool = False"
PLACEMENT = ("device: torch.device | str | None = None", "dtype: torch.dtype | None = None")


def argument_names(definition: Definition) -> list[str]:
    """The declared arguments, in the order in which the formula takes them."""
    order = [*inspect.signature(definition.formula).parameters, *definition.arguments]
    return sorted(definition.arguments, key=order.index)


def _parameters(definition: Definition, learnable_type: str) -> list[str]:
    return [
        f"{name}: {learnable_type if name in definition.learnable else 'float'} = "
        f"{float(definition.arguments[name].default)!r}"
        for name in argument_names(definition)
    ]


def constructor_parameters(definition: Definition) -> str:
    own = _parameters(definition, "float")
    if definition.learnable:
        own = ["channels: int | None = None", "*", *own, "axis: int = -1"]
        own += ["trainable: bool = True", INPLACE]
    else:
        own += [INPLACE, "*"]  # where torch.nn has it
    return ", ".join(["self", *own, *PLACEMENT])


def function_parameters(definition: Definition) -> str:
    options = ["axis: int = -1"] if definition.learnable else []
    if definition.noisy:
        options.append("training: bool = False")
    own = _parameters(definition, "torch.Tensor | float")
    return ", ".join(["x: torch.Tensor", *own, *(["*", *options] if options else [])])


def _docstring(definition: Definition, *notes: str) -> str:
    summary = inspect.cleandoc(definition.__doc__ or f"The {definition.name} activation.")
    return "\n\n".join([summary, *filter(None, notes)])


def _learnable_names(definition: Definition) -> str:
    return ", ".join(f"`{name}`" for name in definition.learnable)


def class_docstring(definition: Definition) -> str:
    names = _learnable_names(definition)
    return _docstring(
        definition,
        names
        and f"Learnable: {names}. There is one value for each of `channels` along `axis`,\n"
        "or one shared value if `channels` is None. With `trainable=False` they are buffers.",
        "`inplace` is accepted and has no effect: the input is never overwritten.",
    )


def function_docstring(definition: Definition) -> str:
    names = _learnable_names(definition)
    return _docstring(
        definition,
        names and f"{names}: a number, or a tensor of one value or one per channel along `axis`.",
    )
