"""Curves in state dicts: ours (coefficients, omega) and the method's author's (a0, a, b, kvec)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fourier_act.contract.arguments import checked_integer
from fourier_act.contract.private import state_metadata
from fourier_act.curves.curve import (
    Array,
    Base,
    Curve,
    checked_omega,
    finite_array,
    join,
    single_number,
)
from fourier_act.curves.limits import brief, check_extent

# A residual curve's coefficients have a name of their own, so nothing reads them as a plain series.
RESIDUAL = "residual_coefficients"
AXIS = "channel_axis"  # in a state dict's metadata
# With these entries, the author's variants weight the harmonics or add a term.
_VARIANTS = ("route_logits", "phi", "phase_eps", "kfact_inv")
_AUTHORS = ("a0", "a", "b", "_a", "_b", "w", "kvec", "progress", *_VARIANTS)
_ENTRIES = ("coefficients", RESIDUAL, "omega", *_AUTHORS)


def take_author_curve(
    state: dict[str, Any], prefix: str, anneal_rate: float | None = None
) -> Curve | None:
    """Remove the author's entries under `prefix`, if they are there, and return their curve."""
    # The author's research code writes _a and _b, and a learned base frequency as w.
    for names in (("a0", "a", "b"), ("a0", "_a", "_b")):
        if all(prefix + name in state for name in names):
            _refuse_further([prefix + name for name in _VARIANTS if prefix + name in state])
            a0, a, b = (state.pop(prefix + name) for name in names)
            coefficients = join(a0, a, b)
            harmonics = coefficients.shape[-1] // 2
            omega = single_number("w", state.pop(prefix + "w", 1.0))
            if prefix + "kvec" in state:
                omega *= _base_frequency(state.pop(prefix + "kvec"), harmonics)
            progress = single_number("progress", state.pop(prefix + "progress", 0.0))
            if progress != 0 and harmonics > 1:
                coefficients *= _fading(harmonics, progress, anneal_rate)
            double = getattr(a, "dtype", None) == torch.float64
            return Curve.of(coefficients, omega, double=double)
    return None


def _refuse_further(keys: list[str]) -> None:
    if keys:
        raise ValueError(f"its activation is not a plain Fourier series: it also has {brief(keys)}")


def _base_frequency(kvec: Any, harmonics: int) -> float:
    """kvec holds the harmonics' multiples of w, which are 1..K in all published checkpoints."""
    found = finite_array("kvec", kvec)
    orders = np.arange(1, harmonics + 1)
    if found.shape != orders.shape or not np.allclose(found, found[0] * orders, 2e-7, 0):
        raise ValueError(
            f"kvec must be 1..{harmonics} or a multiple of it, got {brief(found.tolist())}"
        )
    return checked_omega(found[0], "kvec")


def _fading(harmonics: int, progress: float, rate: float | None) -> Array:
    """The factor on each coefficient. The author's trainer advances `progress` only to anneal."""
    if rate is None:
        raise ValueError(
            f"progress is {progress:g}, so its harmonics were annealed, at a rate that only the "
            "checkpoint's config records. Give FourierActivation.load the checkpoint with its "
            "config, or remove progress to take the coefficients as they are stored"
        )
    factors = np.exp(-rate * progress * np.arange(harmonics))
    return np.concatenate([[1.0], factors, factors])


def _anneal_rate(checkpoint: object) -> float | None:
    config = checkpoint.get("config") if isinstance(checkpoint, Mapping) else None
    if not isinstance(config, Mapping):
        return None
    if config.get("anneal_harmonics") is True and "anneal_rate" in config:
        return single_number("anneal_rate", config["anneal_rate"])
    return 0.0 if config.get("anneal_harmonics") is False else None


def may_be_a_curves(key: str) -> bool:
    """Whether `find_curves` may need this entry of a state dict."""
    return key.rpartition(".")[2] in _ENTRIES


def find_curves(
    checkpoint: object, name: str | None, completed: Callable[[str, Curve], Curve]
) -> dict[str, Curve]:
    """The different curves at any depth of a checkpoint, each under its first module's name.

    `completed` adds to a module's curve what is known of it from elsewhere.
    """
    check_extent(checkpoint, _entries)
    states: dict[str, dict[str, Tensor]] = defaultdict(dict)
    modules = {}  # in order, and each once
    for key, tensor in _tensors(checkpoint, ""):
        module, _, entry = key.rpartition(".")
        states[module][key] = tensor
        if entry in ("coefficients", RESIDUAL, "a0"):
            modules[module] = f"{module}." if module else ""
    if not modules:
        raise ValueError("it holds no Fourier curve: no entry is named coefficients or a0")
    chosen = [module for module in modules if name is None or f".{module}".endswith(f".{name}")]
    if not chosen:
        raise ValueError(f"name must be one of {brief(list(modules))}, got {name!r}")
    different: dict[object, tuple[str, Curve]] = {}
    axes = dict(_axes(checkpoint, ""))
    for module in chosen:
        curve = _curve_under(states[module], modules[module], _anneal_rate(checkpoint))
        curve = completed(module, replace(curve, axis=checked_integer(AXIS, axes.get(module, -1))))
        values = curve.coefficients
        identity = (curve.omega, values.shape, values.tobytes(), curve.axis, repr(curve.base))
        different.setdefault(identity, (module, curve))
    return dict(different.values())


def _curve_under(state: dict[str, Tensor], prefix: str, anneal_rate: float | None) -> Curve:
    for name, base in (("coefficients", None), (RESIDUAL, Base("", None))):
        if prefix + name in state:
            return Curve.of(state[prefix + name], state.get(prefix + "omega", 1.0), base=base)
    curve = take_author_curve(state, prefix, anneal_rate)
    if curve is None:
        raise ValueError(f"it has {prefix}a0, but not both of {prefix}a and {prefix}b")
    if prefix:  # At the top, other entries need not be the activation's.
        _refuse_further(list(state))
    return curve


def _entries(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, Mapping) else ()


def _axes(value: object, key: str) -> Iterator[tuple[str, object]]:
    """The channels' axis of each module that noted one."""
    if not isinstance(value, Mapping):
        return
    notes = state_metadata(value)
    for module, noted in notes.items() if isinstance(notes, Mapping) else ():
        if isinstance(noted, Mapping) and AXIS in noted:
            yield f"{key}.{module}".strip("."), noted[AXIS]
    for name, child in value.items():
        yield from _axes(child, f"{key}.{name}" if key else str(name))


def _tensors(value: object, key: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, Mapping):
        for name, child in value.items():
            yield from _tensors(child, f"{key}.{name}" if key else str(name))
