"""Stubs through which editors and type checkers see the generated classes and functions."""

import textwrap

from fourier_act.catalogue import CATALOGUE
from fourier_act.catalogue.definition import Definition
from fourier_act.codegen import signatures

HEADER = "# Generated from fourier_act/catalogue/definitions.py. Do not edit.\n\nimport torch\n"
# The classes of modules/namesakes.py, which are written by hand.
NAMESAKES = ("GELU", "Identity", "LeakyReLU", "PReLU", "Softplus")


def _quoted(docstring: str) -> str:
    escaped = docstring.replace("\\", "\\\\").replace('"', '\\"')
    return textwrap.indent(f'"""{escaped}"""', "    ")


def _class(definition: Definition) -> str:
    if definition.class_name in NAMESAKES:
        return f"from fourier_act.modules.namesakes import {definition.class_name}"
    attributes = [
        f"    {name}: {'torch.Tensor' if name in definition.learnable else 'float'}"
        for name in definition.arguments
    ]
    return "\n".join(
        [
            f"class {definition.class_name}(Elementwise):",
            _quoted(signatures.class_docstring(definition)),
            *attributes,
            f"    def __init__({signatures.constructor_parameters(definition)}) -> None: ...",
            "    def __call__(self, x: torch.Tensor) -> torch.Tensor: ...",
        ]
    )


def _function(definition: Definition) -> str:
    return (
        f"def {definition.name}({signatures.function_parameters(definition)}) -> torch.Tensor:\n"
        + _quoted(signatures.function_docstring(definition))
    )


def _module(imports: str, members: dict[str, str]) -> str:
    return "\n\n".join([HEADER + imports, f"__all__ = {list(members)!r}", *members.values()]) + "\n"


def stubs() -> dict[str, str]:
    """The text of each stub, by its path from the folder that holds the package."""
    definitions = CATALOGUE.values()
    return {
        "fourier_act/modules/catalogue.pyi": _module(
            "\nfrom fourier_act.modules.elementwise import Elementwise",
            {definition.class_name: _class(definition) for definition in definitions},
        ),
        "fourier_act/modules/functions.pyi": _module(
            "", {definition.name: _function(definition) for definition in definitions}
        ),
    }
