"""Every name that selects an activation, with its class and its configuration keys."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from fourier_act.catalogue import CATALOGUE
from fourier_act.catalogue.definition import Definition
from fourier_act.contract.arguments import canonical, unknown_name
from fourier_act.modules import catalogue
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.rational import RationalActivation
from fourier_act.modules.sine import Sine

# Each gated block's name, and the activation on its gate.
GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
# Not a constructor's argument: `build` turns it into `channels` and `axis`.
PER_CHANNEL = "per_channel"


class Selectable(NamedTuple):
    module: type[nn.Module]
    keys: dict[str, str]  # from a configuration key to the constructor's argument


def _from_definition(definition: Definition) -> Selectable:
    keys = {definition.config_key(argument): argument for argument in definition.arguments}
    return Selectable(getattr(catalogue, definition.class_name), keys)


def _prefixed(name: str, *arguments: str) -> dict[str, str]:
    return {f"{name}_{argument}": argument for argument in arguments}


ENTRIES = {
    **{name: _from_definition(definition) for name, definition in CATALOGUE.items()},
    "sine": Selectable(Sine, _prefixed("sine", "omega")),
    "maxout": Selectable(Maxout, _prefixed("maxout", "pieces")),
    "raf": Selectable(
        RationalActivation,
        _prefixed(
            "raf", "degrees", "version", "approx_func", "trainable", "input_scaling", "groups"
        ),
    ),
    "fourier": Selectable(
        FourierActivation,
        _prefixed(
            "fourier", "harmonics", "omega", "init", "trainable", "base", "learn_omega", PER_CHANNEL
        ),
    ),
}
ALL_KEYS = tuple(dict.fromkeys(key for entry in ENTRIES.values() for key in entry.keys))

ELEMENTWISE_ACTIVATIONS = tuple(ENTRIES)
GLU_VARIANTS = tuple(GATES)
ALL_ACTIVATIONS = ELEMENTWISE_ACTIVATIONS + GLU_VARIANTS


def entry_for(name: str) -> Selectable:
    """The named activation, or the one on the named block's gate."""
    return ENTRIES[GATES.get(name, name)]


def key_defaults(name: str) -> dict[str, object]:
    entry = entry_for(name)
    parameters = inspect.signature(entry.module).parameters
    defaults = {PER_CHANNEL: False, **{each: parameters[each].default for each in parameters}}
    return {key: defaults[argument] for key, argument in entry.keys.items()}


def takes_channels(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether, with these arguments to `build`, its parameters differ from channel to channel."""
    if name in CATALOGUE:
        return bool(CATALOGUE[name].learnable)
    return bool(arguments.get(PER_CHANNEL)) or arguments.get("groups", 1) != 1


def checked_name(name: object, argument: str = "the activation") -> str:
    accepted = "It must be one of silu, gelu, fourier and the rest of fourier_act.ALL_ACTIVATIONS."
    if not isinstance(name, str):
        raise ValueError(f"{argument} is {name!r}, which is not a name. {accepted}")
    if canonical(name) not in ALL_ACTIVATIONS:
        raise ValueError(f"{unknown_name(argument, name, ALL_ACTIVATIONS)} {accepted}")
    return canonical(name)


def build(name: str, dim: int | None = None, axis: int = -1, **arguments: Any) -> nn.Module:
    """The named activation, for `dim` channels on `axis`. `arguments` go to its constructor."""
    name = checked_name(name)
    if name in GATES:
        raise ValueError(f"{name} is a gated block with projections; use get_ffn for it")
    if name == "maxout":
        if axis != -1:
            raise ValueError(f"axis must be -1 for maxout, got {axis}")
        arguments["dim"] = _needed(dim, name)
    elif takes_channels(name, arguments):
        channels = dim if name in CATALOGUE else _needed(dim, f"{name} with more than one curve")
        arguments.update(channels=channels, axis=axis)
    arguments.pop(PER_CHANNEL, None)
    return ENTRIES[name].module(**arguments)


def _needed(dim: int | None, what: str) -> int:
    if dim is None:
        raise ValueError(
            f"{what} needs its channel count: give dim, or ffn_hidden_size in the config"
        )
    return dim
