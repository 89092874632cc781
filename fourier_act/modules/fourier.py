"""The Fourier activation: its function and its module."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fourier_act.atomic import FilePath
from fourier_act.contract import private
from fourier_act.contract.arguments import checked_choice, checked_flag, checked_integer
from fourier_act.contract.checks import check_floating
from fourier_act.contract.formulas import residual
from fourier_act.contract.formulas.fourier import MAX_HARMONICS
from fourier_act.contract.op import Op
from fourier_act.curves.checkpoints import AXIS, RESIDUAL, take_author_curve
from fourier_act.curves.curve import Curve, checked_omega, finite_array, harmonics_of, single_number
from fourier_act.curves.euler import Function, expand, fourier_coefficients
from fourier_act.curves.files import read_curve, write_curve
from fourier_act.curves.published import DEFAULT, PUBLISHED
from fourier_act.modules import bases, fixed_omega
from fourier_act.modules.base import Activation, check_shape, parameter
from fourier_act.modules.tables import spread
from fourier_act.ops import proxies
from fourier_act.ops.distributed import assign, full_value
from fourier_act.ops.router import activate

__all__ = ["FourierActivation", "fourier_coefficients"]

Init = Function | Tensor | NDArray[Any] | Sequence[float] | Sequence[Sequence[float]]
Device = torch.device | str | None
AnyFourier = TypeVar("AnyFourier", bound="FourierActivation")


def _bind(coefficients: Tensor, shape: Sequence[int], omega: Any, axis: int) -> tuple[Op, Tensor]:
    """`shape` is that of the coefficients, which under torch.fx cannot tell it."""
    harmonics = shape[-1] // 2
    if isinstance(omega, (float, int)):
        return Op("fourier", (harmonics, 0), (omega,), axis), coefficients
    column = omega.reshape(1)
    if len(shape) == 2:
        column = spread(column, shape[0]).unsqueeze(-1)
    return Op("fourier", (harmonics, 1), (0.0,), axis), torch.cat([coefficients, column], -1)


def fourier(
    x: Tensor, coefficients: Tensor, omega: float | Tensor = 1.0, *, axis: int = -1
) -> Tensor:
    """a0 + the sum over k = 1..K of a_k cos(k omega x) + b_k sin(k omega x).

    `coefficients` holds a0, a1..aK, b1..bK: one row for all of x, or one for each channel on
    `axis`. `omega` is a positive number, or a tensor of one element, which gets a gradient.
    """
    if proxies.is_proxy(x) or proxies.is_proxy(coefficients):
        return proxies.record(fourier, x, coefficients, omega, axis=axis)
    check_floating("coefficients", coefficients)
    harmonics_of("coefficients", coefficients.shape)
    if isinstance(omega, Tensor):
        check_floating("omega", omega)
        if omega.numel() != 1 or omega.device != coefficients.device:
            raise ValueError(
                f"omega must be a number, or a tensor of one element on {coefficients.device}, "
                f"got shape {tuple(omega.shape)} on {omega.device}"
            )
    else:
        omega = checked_omega(omega)
    op, table = _bind(coefficients, coefficients.shape, omega, checked_integer("axis", axis))
    return activate(op, x, table)


class _Series:
    """Stands for one residual series, in all the modules that put it on a base."""

    omega: float  # unless it is learned


class FourierActivation(Activation):
    """FAct: a0 + the sum over k = 1..K of a_k cos(k omega x) + b_k sin(k omega x).

    Hand one instance to every block, and the network's whole nonlinearity is 2K + 1 numbers.

    Args:
        harmonics: K, from 1 to 64.
        omega: The base frequency, above 0. The curve repeats every 2 pi / omega.
        init: The starting curve. The name of a fixed activation, or a callable, is expanded on
            [-pi/omega, pi/omega], and "sine" is sin(omega x). Coefficients are taken in the order
            a0, a1..aK, b1..bK.
        channels: Gives each of this many channels its own curve.
        axis: Where the input's channels are.
        learn_omega: Makes omega a parameter, which all channels share.
        trainable: If false, the coefficients are a buffer.
        base: The name of an activation, or any elementwise module. The result is then base(x) plus
            the series, which starts at zero unless `init` gives coefficients.
        inplace: Ignored. Model libraries pass it to every activation.
    """

    coefficients: Tensor
    omega: float | Tensor
    base: nn.Module | None
    _series: _Series | None = None  # None without a base
    _cast_as_usual = ("base",)

    def __init__(
        self,
        harmonics: int = 2,
        omega: float = 1.0,
        init: Init = "gelu",
        channels: int | None = None,
        axis: int = -1,
        learn_omega: bool = False,
        trainable: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        base: str | nn.Module | None = None,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        self.harmonics = checked_integer("harmonics", harmonics, 1, MAX_HARMONICS)
        self.channels = None if channels is None else checked_integer("channels", channels, 1)
        self.axis = checked_integer("axis", axis)
        self.learn_omega = checked_flag("learn_omega", learn_omega)
        self.trainable = checked_flag("trainable", trainable)

        width = 2 * self.harmonics + 1
        self._shape = (width,) if self.channels is None else (self.channels, width)
        if base is not None:
            self._series = _Series()
            self.base = bases.build(base, device=device, dtype=dtype)
        self._add_state(self._stored_name, self._shape, trainable, device, dtype)
        if learn_omega:
            self._add_state("omega", (1,), True, device, dtype)  # FSDP refuses 0-d parameters.
        self._start = self._starting_curve(init, checked_omega(omega))
        self.reset_parameters()

    @property
    def _stored_name(self) -> str:
        """That of `coefficients` in the state dict, and so as a parameter."""
        return "coefficients" if self._series is None else RESIDUAL

    @property
    def state_owner(self) -> object:
        return self._series or self

    def __getattr__(self, name: str) -> Any:
        if self._series is None:
            return None if name == "base" else super().__getattr__(name)
        if name == "omega" and not self.learn_omega:
            return self._series.omega
        return parameter(self, RESIDUAL) if name == "coefficients" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "base" and (value is None) != (self._series is None):
            raise AttributeError("only the constructor can give a series a base, or leave it out")
        if name != "omega" or self.learn_omega or isinstance(value, nn.Parameter):
            super().__setattr__(self._stored_name if name == "coefficients" else name, value)
            return
        vars(self._series or self)["omega"] = value
        if not isinstance(value, Tensor):
            fixed_omega.declare(self, float(value), self.coefficients.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of release 0.2 or earlier lacks the buffers of a fixed omega."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._series is not None:
            private.share_unsaved_names(self, self._series)
        if not self.learn_omega and "omega" not in private.buffers(self):
            self.omega = self.omega

    def on(self: AnyFourier, base: str | nn.Module) -> AnyFourier:
        """This residual series on another base: a new module that shares its parameters.

        They stay shared through `to`, loading, and a copy or pickle of a model that holds both.
        """
        if self._series is None:
            raise ValueError("only a residual curve can move; give base= to FourierActivation")
        like = self.coefficients
        base = bases.build(base, device=like.device, dtype=like.dtype)
        twin = private.sharing_state(self)
        twin.base = base
        return twin

    def _starting_curve(self, init: Init, omega: float) -> Curve:
        if isinstance(init, str) or callable(init):
            if self._series is None:
                values = expand(init, self.harmonics, omega)
            elif init == "gelu":  # the default
                values = np.zeros(self._shape[-1])
            else:
                raise ValueError(
                    f"with a base, init must be left out or hold coefficients, got {init!r}"
                )
        elif isinstance(init, Tensor | np.ndarray | Sequence):
            values = finite_array("init", init)
        else:
            raise TypeError(
                f"init must be the name of an activation, a callable or coefficients, got {init!r}"
            )
        if values.shape not in (self._shape, self._shape[-1:]):
            raise ValueError(
                f"init must have shape {self._shape} for harmonics={self.harmonics} and "
                f"channels={self.channels}, got shape {values.shape}"
            )
        limits = torch.finfo(self.coefficients.dtype)
        if np.abs(values).max() > limits.max:
            raise ValueError(f"init must fit {limits.dtype}, got {np.abs(values).max():g}")
        return Curve(values, omega)

    def reset_parameters(self) -> None:
        """Return to the starting curve."""
        with torch.no_grad():
            assign(self.coefficients, self._start.coefficients)
            if self.learn_omega and isinstance(self.omega, Tensor):
                self.omega.fill_(self._start.omega)
            else:
                self.omega = self._start.omega

    def is_one_functor(self) -> bool:
        return self._series is None or residual.fuses(bases.fixed_op(parameter(self, "base")))

    def bind(self) -> tuple[Op, Tensor]:
        op, table = self._bind_series()
        if self._series is None:
            return op, table
        base = bases.fixed_op(parameter(self, "base"))
        if not residual.fuses(base):
            raise ValueError(f"a series on {self.base} is not one functor; call the module")
        return residual.on_base(op, base), table

    def _activate(self, x: Tensor) -> Tensor:
        if self._series is None:
            op, table = self.bind()
            return activate(op, x, table, None, None)
        base, (op, table) = parameter(self, "base"), self._bind_series()
        if residual.fuses(base_op := bases.fixed_op(base)):
            return activate(residual.on_base(op, base_op), x, table, None, None)
        series = activate(residual.on_base(op, None), x, table)
        return bases.called(base, x) + series

    def _bind_series(self) -> tuple[Op, Tensor]:
        coefficients = parameter(self, self._stored_name)
        check_shape("coefficients", coefficients, self._shape)
        given = private.buffers(self).get("omega")
        omega = self.omega if given is None else fixed_omega.usable(given, coefficients)
        return _bind(coefficients, self._shape, omega, self.axis)

    @property
    def a0(self) -> Tensor:
        """The constant term: a view of `coefficients`."""
        return self.coefficients[..., 0]

    @property
    def a(self) -> Tensor:
        """The cosines' coefficients: a view of `coefficients`."""
        return self.coefficients[..., 1 : self.harmonics + 1]

    @property
    def b(self) -> Tensor:
        """The sines' coefficients: a view of `coefficients`."""
        return self.coefficients[..., self.harmonics + 1 :]

    def freeze(self: AnyFourier) -> AnyFourier:
        """A copy of today's curve with no parameters. A learned omega becomes a fixed one."""
        frozen = super().freeze()
        if not self.coefficients.is_meta:
            frozen._start = Curve.of(frozen.coefficients, frozen.omega)
        if frozen.learn_omega:
            del frozen.omega
        frozen.learn_omega = False
        frozen.reset_parameters()
        return frozen

    def save(self, path: FilePath) -> None:
        """Write the curve as JSON. If that fails, a file already at `path` is left as it was."""
        base = None if self.base is None else bases.described(self.base)
        try:
            coefficients, omega = full_value(self.coefficients), full_value(self.omega)
            curve = Curve.of(coefficients, omega, self.axis, base=base)
        except ValueError as error:
            raise ValueError(f"cannot save the curve to {path}: {error}") from error
        write_curve(path, curve)

    @classmethod
    def load(
        cls: type[AnyFourier],
        path: FilePath,
        *,
        name: str | None = None,
        base: str | nn.Module | None = None,
        axis: int | None = None,
        learn_omega: bool = False,
        trainable: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> AnyFourier:
        """The curve in a JSON file, a checkpoint, or the folder of a saved model or adapter.

        `name` chooses a module, if a checkpoint holds different curves. `axis` and `dtype` default
        to those that were saved, and so does a residual curve's `base`. A checkpoint does not name
        the base, and JSON files and folders name only those of the catalogue without parameters.
        """
        curve = read_curve(path, name)
        axis = curve.axis if axis is None else axis
        dtype = torch.float64 if dtype is None and curve.double else dtype
        try:
            if curve.base is None and base is not None:
                raise ValueError("base= is for a residual curve, and this is a plain series")
            if curve.base is not None and base is None:
                base = bases.rebuilt(curve.base, device)
            return cls._of(
                curve,
                axis,
                **({} if base is None else {"base": base}),  # which a subclass need not take
                learn_omega=learn_omega,
                trainable=trainable,
                device=device,
                dtype=dtype,
            )
        except ValueError as error:
            raise ValueError(f"cannot load a curve from {path}: {error}") from error

    @classmethod
    def pretrained(
        cls: type[AnyFourier],
        name: str = DEFAULT,
        *,
        trainable: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> AnyFourier:
        """The curve that vit-3m, vit-22m or vit-304m learned on ImageNet-1K, frozen by default."""
        curve = PUBLISHED[checked_choice("name", name, PUBLISHED)]
        return cls._of(curve, -1, trainable=trainable, device=device, dtype=dtype)

    @classmethod
    def _of(cls: type[AnyFourier], curve: Curve, axis: int, **options: Any) -> AnyFourier:
        return cls(
            curve.harmonics, curve.omega, curve.coefficients, curve.channels, axis, **options
        )

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not self.learn_omega and self.omega != 1:
            state[prefix + "omega"] = _exact([self.omega])
        if self.channels is not None:
            # Not as an entry, which distributed checkpoints and PEFT would miss in older files.
            private.state_metadata(state).get(prefix[:-1], {})[AXIS] = self.axis

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        errors_before = len(errors)
        try:
            omega = self._adapt_state(state_dict, prefix)
        except (TypeError, ValueError) as error:
            errors.append(f'While loading the Fourier curve at "{prefix[:-1]}": {error}')
            return
        fixed = {} if omega is None else {"omega": _exact([omega])}
        if self._is_one_curve(fixed, prefix, errors):
            super()._load_from_state_dict(state_dict, prefix, *rest)
        if omega is not None and len(errors) == errors_before:
            self.omega = omega

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> float | None:
        """Rewrite the entries as this module's own. Returns the omega to keep as a float."""
        coefficients, omega = prefix + self._stored_name, prefix + "omega"
        if coefficients not in state:
            self._hand_to_base(state, prefix)
            self._refuse_other_kind(state, prefix)
        like = self.coefficients
        if coefficients not in state and (curve := take_author_curve(state, prefix)):
            device = "cpu" if like.is_meta else like.device
            values = _exact(curve.coefficients).to(device, like.dtype)
            state[coefficients] = values.reshape(-1, values.shape[-1]) if self.channels else values
            state[omega] = _exact([curve.omega])
        if coefficients in state:
            state.setdefault(omega, _exact([1.0]))  # Only an omega of 1 is saved without an entry.
        if omega not in state:
            return None
        if self.learn_omega:
            stored, beside = state[omega], state.get(coefficients, like)
            if type(stored) is Tensor and isinstance(beside, Tensor) and stored.numel() == 1:
                # With assign=True the entry becomes the parameter, so a fixed one must match.
                dtype = torch.promote_types(beside.dtype, torch.float32)
                state[omega] = stored.reshape(1).to(beside.device, dtype)
            return None
        frequency = single_number("omega", state.pop(omega))
        if frequency < 0 and coefficients in state:
            curve = Curve.of(state[coefficients], frequency)
            state[coefficients] = state[coefficients].new_tensor(curve.coefficients)
            return curve.omega
        return checked_omega(frequency)

    def _hand_to_base(self, state: dict[str, Any], prefix: str) -> None:
        """In a checkpoint from before the series was added, the base's entries are at this path."""
        for name in () if self.base is None else self.base.state_dict():
            if prefix + name in state:
                state.setdefault(f"{prefix}base.{name}", state.pop(prefix + name))

    def _refuse_other_kind(self, state: dict[str, Any], prefix: str) -> None:
        """Even where the load is not strict, which would take its omega and leave the rest."""
        if self._series is None:
            if prefix + RESIDUAL in state:
                raise ValueError("it is a residual curve, and this module has no base")
        elif prefix + "coefficients" in state or prefix + "a0" in state:
            raise ValueError("it is a plain series, and this module adds its series to a base")

    def extra_repr(self) -> str:
        settings = [f"harmonics={self.harmonics}"]
        settings.append("learn_omega=True" if self.learn_omega else f"omega={self.omega:g}")
        if self.channels is not None:
            settings.append(f"channels={self.channels}, axis={self.axis}")
        if not self.trainable:
            settings.append("trainable=False")
        return ", ".join(settings)


def _exact(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")
