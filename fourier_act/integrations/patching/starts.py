"""Builds a named activation so that it starts where the one that it replaces stands."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fourier_act.backends import use_backend
from fourier_act.catalogue import CATALOGUE
from fourier_act.contract.op import SCALED_BOUND
from fourier_act.integrations.inspection.copies import quietly
from fourier_act.integrations.inspection.sites import Site, placement
from fourier_act.integrations.inspection.traits import as_function, formula_of
from fourier_act.integrations.saving.recipes import recipe_of
from fourier_act.modules import lookup
from fourier_act.modules.base import Activation
from fourier_act.modules.fourier import FourierActivation, fourier_coefficients
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.rational import TARGETS, VERSIONS, RationalActivation
from fourier_act.modules.start import remember_start
from fourier_act.ops.distributed import assign, full_value, ordinary_copy

Function = Callable[[Tensor], Tensor]
Channels = tuple[int, int] | None  # their number and axis, where they are known
# The argument that says how each kind of curve starts.
_START = {"fourier": "init", "raf": "approx_func"}
# What reset_parameters returns to, for a rational that was fitted to a curve that it cannot name.
_NEAREST_TARGET = {"mish": "silu", "hardswish": "silu", "relu6": "relu"}
# For a new power in a rational's denominator. At 0, the kink of abs, it would get no gradient.
_NEARLY_ZERO = 1e-20


def fresh(
    name: str, arguments: dict[str, Any], sites: list[Site], channels: Channels
) -> tuple[nn.Module, str]:
    """The activation for these sites, and a note on how well it fits theirs."""
    width, axis = channels or (None, -1)
    path = sites[0].path
    if name == "maxout" and (width is None or axis != -1):
        raise ValueError(f"maxout needs a known width on the last axis; {path} has none")
    if name in CATALOGUE and CATALOGUE[name].centering and axis != -1:
        raise ValueError(f"{name} needs its channels on the last axis; {path} has not")
    device, dtype = placement(sites[0].modules)
    options = {"device": device, "dtype": dtype, **arguments}
    if name not in _START:
        new = lookup.build(name, width, axis, **options)
        return new, "" if arguments else _take_over_values(sites[0].layer, new)
    if channels is None and arguments.get("groups", 1) > 1:
        raise ValueError(f"raf_groups needs one known width; {path} has none, so exclude it")
    kind, options = lookup.ENTRIES[name].module, _with_channels(options, channels)
    if _START[name] in arguments or "base" in arguments:
        return kind(**options), ""
    formulas = {site: formula_of(site.layer) for site in sites}
    formula, _ = Counter(formulas.values()).most_common(1)[0]
    alike = [site.layer for site in sites if formulas[site] == formula]
    curve = _mean_curve(alike[:1] if formula else alike)
    if formula and not formula.arguments and (name == "fourier" or formula.name in TARGETS):
        new = kind(**{**options, _START[name]: formula.name})
    elif curve is None:
        return kind(**options), ", starting as GELU, as the old one is no fixed curve"
    else:
        if name == "raf" and formula and formula.name in _NEAREST_TARGET:
            options["approx_func"] = _NEAREST_TARGET[formula.name]
        new = _fitted(name, options, curve)
    return new, _error_note(new, curve)


def _with_channels(arguments: dict[str, Any], channels: Channels) -> dict[str, Any]:
    """A curve's arguments. A place of unknown width gets one series, as it gets one PReLU slope."""
    options = dict(arguments)
    if lookup.PER_CHANNEL in options or "groups" in options:
        differs = options.pop(lookup.PER_CHANNEL, False) or options.get("groups", 1) > 1
        options["channels"], options["axis"] = (differs and channels) or (None, -1)
    return options


def continued(
    name: str, arguments: dict[str, Any], old: Any, channels: Channels
) -> tuple[nn.Module, str]:
    """An activation of the same class with these arguments, which keeps what has been learned."""
    before = recipe_of(old)["arguments"]
    like = next(iter(old.state_dict().values()), torch.empty(0))
    options = {
        **before,
        **_with_channels(arguments, channels),
        "device": like.device,
        "dtype": like.dtype,
    }
    if name == "fourier" and "init" not in arguments:
        return _continued_series(old, before, options)
    new = type(old)(**options)
    changed = {
        key for key, value in recipe_of(new)["arguments"].items() if value != before.get(key)
    }
    if not changed:
        return old, ""
    if like.is_meta or changed & {*_START.values(), "pieces"}:
        return new, ""
    if isinstance(new, RationalActivation):
        return _continued_rational(old, new, options)
    learned = {
        key: full_value(value) for key, value in old.state_dict().items() if key not in changed
    }
    new.load_state_dict(learned, strict=False)
    return new, ""


def _continued_series(
    old: FourierActivation, before: dict[str, Any], options: dict[str, Any]
) -> tuple[nn.Module, str]:
    if all(options[key] == value for key, value in before.items()):
        return old, ""
    if old.channels and options["channels"] != old.channels:
        raise ValueError("fourier_per_channel cannot be turned off: the channels' curves differ")
    if old.coefficients.is_meta:
        now = FourierActivation(**{**before, "base": old.base, "device": "cpu"}).freeze()
    else:
        now = old.freeze()
    options["learn_omega"] = options["learn_omega"] and options["trainable"]
    if options["omega"] != before["omega"]:
        if old.channels:
            raise ValueError("fourier_omega cannot change for a curve with channels: pass a module")
        series = _curve_of(FourierActivation(now.harmonics, float(now.omega), now.coefficients))
        start = fourier_coefficients(series, options["harmonics"], options["omega"])  # type: ignore[arg-type]
        new = FourierActivation(**{**options, "init": start})
        return new, _error_note(new, _curve_of(now))
    added = options["harmonics"] - old.harmonics  # Padding by less than 0 cuts off.
    parts = now.a0.unsqueeze(-1), F.pad(now.a, (0, added)), F.pad(now.b, (0, added))
    new = FourierActivation(**{**options, "omega": now.omega, "init": torch.cat(parts, -1).cpu()})
    return new, _error_note(new, _curve_of(now)) if added < 0 else ", with the curve that it had"


def _continued_rational(
    old: RationalActivation, new: RationalActivation, options: dict[str, Any]
) -> tuple[nn.Module, str]:
    added = [now - was for now, was in zip(new.degrees, old.degrees, strict=True)]
    needs_a_fit = min(added) < 0 or VERSIONS[new.version] != VERSIONS[old.version]
    if new.groups % old.groups or (needs_a_fit and old.groups > 1):
        raise ValueError(
            "a rational in groups keeps its curves only with a multiple of raf_groups, the same "
            "version and no lower degrees: give raf_approx_func to start again"
        )
    if needs_a_fit:
        unscaled = old.freeze()
        unscaled.input_scaling = False
        fitted = _fitted("raf", options, curve := _curve_of(unscaled))
        return fitted, _error_note(fitted, curve)
    for name, count, value in (("numerator", added[0], 0), ("denominator", added[1], _NEARLY_ZERO)):
        rows = F.pad(full_value(getattr(old, name)), (0, count), value=value)
        if old.groups > 1:
            rows = rows.repeat_interleave(new.groups // old.groups, 0)
        assign(getattr(new, name), rows.tolist())
    remember_start(new)
    return new, ", with the curve that it had"


def _fitted(name: str, options: dict[str, Any], curve: Any) -> nn.Module:
    if name == "fourier":
        return FourierActivation(**{**options, "init": curve})
    from fourier_act.modules.rational_fit import T, fit_values

    new = RationalActivation(**options)
    values = curve(torch.from_numpy(SCALED_BOUND * T)).numpy()
    numerator, denominator = fit_values(values, new.degrees, VERSIONS[new.version])
    assign(new.numerator, numerator)
    assign(new.denominator, denominator)
    remember_start(new)
    return new


def _take_over_values(old: Any, new: nn.Module) -> str:
    """From another library's module for the same formula. Returns a note on what became of them."""
    theirs = dict(old.named_parameters()) if isinstance(old, nn.Module) else {}
    if not theirs or any(each.is_meta for each in theirs.values()):
        return ""
    if is_ours(old) or not _is_same_formula(old, new):
        return ", without the values that it had"
    note = ", with the values that it had"
    for name, parameter in new.named_parameters():
        values = theirs[name].flatten()
        if values.numel() not in (1, parameter.numel()):
            values, note = values.mean(), ", with the mean of the values that it had"
        assign(parameter, values.tolist())
    remember_start(new)
    return note


def _is_same_formula(old: nn.Module, new: nn.Module) -> bool:
    """With the same names for its parameters, and at their means."""
    theirs, typical = dict(old.named_parameters()), ordinary_copy(new)
    if theirs.keys() != dict(new.named_parameters()).keys() or not (curve := _curve_of(old)):
        return False
    for name, parameter in typical.named_parameters():
        assign(parameter, theirs[name].double().mean().item())
    ours = _curve_of(typical)
    return ours is not None and torch.allclose(ours(_grid()), curve(_grid()), 1e-4, 1e-4)


def _mean_curve(layers: list[Any]) -> Function | None:
    curves = [_curve_of(layer) for layer in dict.fromkeys(layers)]
    known = [curve for curve in curves if curve is not None]
    return (lambda x: torch.stack([curve(x) for curve in known]).mean(0)) if known else None


def _curve_of(layer: Any) -> Function | None:
    """As a function of a float64 vector, with the mean over any channels. None if it is none."""
    if not is_ours(layer):
        function, width = as_function(layer), 1
    elif isinstance(layer, Activation) and not any(t.is_meta for t in layer.state_dict().values()):
        function = ordinary_copy(layer).to("cpu", torch.float64).eval()
        width, function.axis = getattr(layer, "channels", None) or 1, -1  # type: ignore[assignment]
        if function.is_one_functor() and function.bind()[0].rows:
            return None
    else:
        return None

    def curve(x: Tensor) -> Tensor:
        with quietly(), torch.no_grad(), use_backend("reference"):
            return function(torch.as_tensor(x).reshape(-1, 1).repeat(1, width)).mean(-1)

    try:
        values = curve(_grid())
        is_fixed = torch.allclose(curve(_grid().flip(0)).flip(0), values)
        return curve if is_fixed and values.isfinite().all() else None
    except Exception:  # Its values are on the meta device, or it takes other input.
        return None


def _grid() -> Tensor:
    return torch.linspace(-SCALED_BOUND, SCALED_BOUND, 241, dtype=torch.float64, device="cpu")


def _error_note(new: nn.Module, old: Function | None) -> str:
    curve = _curve_of(new)
    if curve is None or old is None:
        return ""
    error = (curve(_grid()) - old(_grid())).square().mean().sqrt()
    return f", fitted with an RMS error of {error:.2g} on [-3, 3]"
