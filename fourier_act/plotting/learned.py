"""A model's learned activations, as functions of one number."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fourier_act.backends import use_backend
from fourier_act.contract import private
from fourier_act.curves.curve import Array
from fourier_act.modules.base import Activation
from fourier_act.modules.elementwise import Elementwise
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.parameters import is_activation, live_modules
from fourier_act.modules.rational import RationalActivation
from fourier_act.modules.start import return_to_start
from fourier_act.ops.distributed import ordinary_copy


@dataclass(frozen=True, eq=False)
class Learned:
    """One activation, however many places share it. It holds copies, which `values` takes."""

    path: str
    now: nn.Module
    start: nn.Module | None  # None if it is not known
    uses: int = 1
    lacks_base: bool = False  # A checkpoint holds only the series of a residual curve.

    @property
    def series(self) -> FourierActivation | None:
        return self.now if isinstance(self.now, FourierActivation) else None

    @property
    def base(self) -> nn.Module | None:
        return None if self.series is None else self.series.base

    @property
    def period(self) -> float | None:
        omega = 0.0 if self.series is None else abs(float(self.series.omega))
        return 2 * math.pi / omega if omega > 0 else None

    @property
    def kind(self) -> str:
        """What those that are drawn together have in common."""
        if self.series is None:
            return _name(self.now)
        omega = "learned ω" if self.series.learn_omega else f"ω = {self.series.omega:g}"
        name = "FAct" if self.base is None else f"{_name(self.base)} + series"
        name = "Residual series" if self.lacks_base else name
        return f"{name} (K = {self.series.harmonics}, {omega})"


def _name(module: nn.Module) -> str:
    return "RAF" if isinstance(module, RationalActivation) else type(module).__name__


def find_learned(
    model: nn.Module, start: Mapping[str, Any] | None = None
) -> dict[Learned, list[nn.Module]]:
    """Each of them, in the model's order, with the modules that it stands for."""
    paths = {module: path for path, module in model.named_modules()}
    alike: dict[object, list[nn.Module]] = {}
    for module in _with_state(model):
        tensors = (*module.parameters(), *module.buffers())
        alike.setdefault((repr(module), *map(id, tensors)), []).append(module)
    return {
        learned(modules[0], paths[modules[0]], start, len(modules)): list(dict.fromkeys(modules))
        for modules in alike.values()
    }


def _with_state(model: nn.Module) -> Iterator[nn.Module]:
    for each in live_modules(model, lambda m: is_activation(m) or isinstance(m, nn.PReLU)):
        has_state = [*each.parameters()] or not getattr(each, "trainable", True)
        if has_state and not isinstance(each, Maxout):
            yield each


def learned(
    module: nn.Module, path: str = "", start: Mapping[str, Any] | None = None, uses: int = 1
) -> Learned:
    """`start` is a state dict in which the module is at `path`."""
    if any(each.is_meta for each in (*module.parameters(), *module.buffers())):
        raise ValueError(f"{path or 'the activation'} has no values yet: it is on the meta device")
    now = _detached(module)
    before = _detached(now)
    if start is None:
        return Learned(path, now, before if return_to_start(before) else None, uses)
    prefix = f"{path}." if path else ""
    state = {key.removeprefix(prefix): start[key] for key in start if key.startswith(prefix)}
    try:
        before.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"start does not fit {path or 'the activation'}: {error}") from error
    return Learned(path, now, before, uses)


def _detached(module: nn.Module) -> nn.Module:
    """A copy on the CPU that draws no noise, runs no hook, and has its channels on axis 1."""
    copy = ordinary_copy(module).to("cpu", torch.float64).eval().requires_grad_(False)
    for part in copy.modules():
        private.drop_hooks(part)
        vars(part).pop("forward", None)  # which accelerate sets, to move the input
        if isinstance(part, Activation):
            vars(part)["axis"] = 1
        # What depends on the whole row comes before the curve, and is no part of it.
        if isinstance(part, RationalActivation):
            part.input_scaling = False
            part.channels = part.channels and part.groups  # One channel stands for its group.
        elif isinstance(part, Elementwise) and part.definition.centering:
            setattr(part, part.definition.centering, 0.0)
    return copy


def _channels(module: nn.Module) -> int:
    if not isinstance(module, Activation):
        return max((each.numel() for each in module.parameters()), default=1)
    own = getattr(module, "channels", None) or 1
    return max([own, *map(_channels, module.children())])


def values(module: nn.Module, x: Array) -> Array:
    """Of a copy that a `Learned` holds: a row for each channel, and a column for each x."""
    points, channels = len(x), _channels(module)
    grid = torch.tensor(x, dtype=torch.float64, device="cpu")[:, None].repeat(1, channels)
    # Another library's module does not say where it wants its channels.
    layouts = [(channels,), (channels, 1), (channels, 1, 1), (1, channels), (1, 1, channels)]
    failure = None
    for layout in layouts:
        try:
            with torch.no_grad(), use_backend("reference"):
                output: Tensor = module(grid.view(points, *layout).clone())
        except (RuntimeError, ValueError, IndexError) as error:
            failure = failure or error
            continue
        if output.shape == (points, *layout):
            return output.reshape(points, channels).T.numpy()
    raise ValueError(f"cannot draw {module}: it is no function of each element") from failure
