"""Selecting an activation or a block by name or by configuration."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fourier_act.config.descriptions import Description as Description
from fourier_act.config.descriptions import describe as describe
from fourier_act.config.fields import WIDTH
from fourier_act.config.selection import Selection, select, validated
from fourier_act.contract.arguments import checked_integer, suggestion
from fourier_act.modules.blocks import FeedForward, GatedFFN
from fourier_act.modules.lookup import (
    ALL_ACTIVATIONS,
    ALL_KEYS,
    ELEMENTWISE_ACTIVATIONS,
    GATES,
    GLU_VARIANTS,
    build,
    entry_for,
)

__all__ = [
    "ALL_ACTIVATIONS",
    "ELEMENTWISE_ACTIVATIONS",
    "GLU_VARIANTS",
    "config_schema",
    "get_activation",
    "get_ffn",
    "load_config",
]


def _arguments(selection: Selection) -> dict[str, Any]:
    """For the activation's constructor."""
    return {entry_for(selection.name).keys[key]: value for key, value in selection.keys.items()}


def get_activation(
    config_or_name: object,
    dim: int | None = None,
    *,
    axis: int = -1,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    **keys: Any,
) -> nn.Module:
    """The activation that a name, a mapping or a configuration object selects.

    `dim` is the number of channels on `axis`, by default the config's `ffn_hidden_size`. Learnable
    parameters get one value for each; those of raf and fourier are shared unless their keys say
    otherwise. `keys` are those of `ffn_activation_config`, and override it.
    """
    selection = select(config_or_name, keys)
    if dim is not None:
        dim = checked_integer("dim", dim, low=1)
    elif selection.width is not None:
        dim = validated({WIDTH: selection.width})[WIDTH]
    return build(selection.name, dim, axis, **_arguments(selection), device=device, dtype=dtype)


def get_ffn(
    config_or_name: object, hidden_size: int, intermediate_size: int, **block_arguments: Any
) -> FeedForward | GatedFFN:
    """A GatedFFN for a gated name, and otherwise a FeedForward around the selected activation.

    `block_arguments` go to the block, except for configuration keys, which override the config's.
    """
    # A near miss counts as a key, so that its error suggests the right one.
    given = [key for key in block_arguments if suggestion(key.lower(), ALL_KEYS, 0.8)]
    keys = {key: block_arguments.pop(key) for key in given}
    selection = select(config_or_name, keys)
    dim = checked_integer("intermediate_size", intermediate_size, low=1)
    placement: dict[str, Any] = {name: block_arguments.get(name) for name in ("device", "dtype")}
    block = GatedFFN if selection.name in GLU_VARIANTS else FeedForward
    name = GATES.get(selection.name, selection.name)
    activation = build(name, dim, **_arguments(selection), **placement)
    return block(hidden_size, dim, activation, **block_arguments)


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """All fields of a YAML or JSON (.json) file, after checking those that select an activation."""
    from fourier_act.config.files import read

    try:
        config = read(Path(path))
        select(config, {})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return config


def config_schema() -> dict[str, Any]:
    """The JSON Schema of a configuration file."""
    from fourier_act.config.schema import json_schema

    return json_schema()
