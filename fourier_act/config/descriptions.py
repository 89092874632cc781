"""What each name stands for, for the reference page and `fourier-act list`."""

import inspect
from typing import NamedTuple

from fourier_act.catalogue import CATALOGUE
from fourier_act.modules.blocks import GatedFFN
from fourier_act.modules.lookup import ALL_ACTIVATIONS, GATES, entry_for, key_defaults


class Description(NamedTuple):
    name: str
    class_name: str
    formula: str
    source: str
    learnable: dict[str, float | str]  # each parameter's start: a number, or in words
    constants: dict[str, object]  # each other argument's default
    keys: tuple[str, ...]


# The formula, source and parameters of the activations that have no definition.
_HAND_WRITTEN: dict[str, tuple[str, str, dict[str, float | str]]] = {
    "sine": ("sin(omega x)", "SIREN (Sitzmann et al., 2020), with omega 30", {}),
    "maxout": (
        "the largest of `pieces` affine maps of x",
        "Maxout (Goodfellow et al., 2013)",
        {"proj": "random"},
    ),
    "raf": (
        "P(x) / Q(x)",
        "Rational activation (Fang et al., 2022)",
        {"numerator": "fitted", "denominator": "fitted"},
    ),
    "fourier": (
        "a0 + sum over k = 1..K of a_k cos(k w x) + b_k sin(k w x)",
        "Fourier activation (Arun Prakash A, 2026)",
        {"coefficients": "fitted"},
    ),
}


def _formula_and_source(docstring: str) -> tuple[str, str]:
    """A definition's docstring is "formula. Source.", and then any more about the formula."""
    summary, _, more = inspect.cleandoc(docstring).partition("\n\n")
    formula, _, source = " ".join(summary.split()).partition(". ")
    if more:
        formula = f"{formula}. {' '.join(more.split())}"
    return formula.removesuffix("."), source.removesuffix(".")


def _description(name: str) -> Description:
    if name in GATES:
        formula = f"down_proj({GATES[name]}(gate_proj(x)) * up_proj(x))"
        source = "Gated linear unit variant (Shazeer, 2020)"
        return Description(name, GatedFFN.__name__, formula, source, {}, {}, ())
    entry = entry_for(name)
    defaults = {entry.keys[key]: default for key, default in key_defaults(name).items()}
    if name in CATALOGUE:
        definition = CATALOGUE[name]
        formula, source = _formula_and_source(definition.__doc__ or "")
        learnable: dict[str, float | str] = {
            argument: definition.arguments[argument].default for argument in definition.learnable
        }
    else:
        formula, source, learnable = _HAND_WRITTEN[name]
    constants = {
        argument: value for argument, value in defaults.items() if argument not in learnable
    }
    class_name = entry.module.__name__
    return Description(
        name, class_name, formula, source, dict(learnable), constants, (*entry.keys,)
    )


def describe() -> list[Description]:
    """A description of every name in ALL_ACTIVATIONS, in that order."""
    return [_description(name) for name in ALL_ACTIVATIONS]
