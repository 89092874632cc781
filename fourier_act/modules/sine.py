"""SIREN's sine. As a Fourier series of one term, it is fused at every order of derivative."""

import torch
from torch import Tensor

from fourier_act.contract.checks import check_floating
from fourier_act.contract.op import Op
from fourier_act.curves.curve import checked_omega
from fourier_act.curves.euler import first_harmonic
from fourier_act.modules.base import Activation
from fourier_act.modules.tables import constant_table
from fourier_act.ops import proxies
from fourier_act.ops.router import activate

__all__ = ["Sine"]

_HARMONICS = 2  # The second is zero. Kernels have straight code for two, and loop over one.
_COEFFICIENTS = tuple(first_harmonic(_HARMONICS).tolist())


def _bind(omega: float, x: Tensor | None) -> tuple[Op, Tensor]:
    return Op("fourier", (_HARMONICS, 0), (omega,)), constant_table(_COEFFICIENTS, x)


def sine(x: Tensor, omega: float = 1.0) -> Tensor:
    """sin(omega x), for an omega above 0. SIREN (Sitzmann et al., 2020) takes 30."""
    if proxies.is_proxy(x):
        return proxies.record(sine, x, omega)
    check_floating("x", x)
    op, table = _bind(checked_omega(omega), x)
    return activate(op, x, table)


class Sine(Activation):
    """sin(omega x), for an omega above 0. SIREN (Sitzmann et al., 2020) takes 30.

    It has no parameters or buffers, and so no use for `device` and `dtype`. `inplace` is accepted
    and has no effect. For a sine that learns, see `FourierActivation(init="sine")`.
    """

    def __init__(
        self,
        omega: float = 1.0,
        inplace: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.omega = checked_omega(omega)

    def _activate(self, x: Tensor) -> Tensor:
        return sine(x, self.omega)

    def bind(self) -> tuple[Op, Tensor]:
        return self.bind_for(None)

    def bind_for(self, x: Tensor | None) -> tuple[Op, Tensor]:
        return _bind(self.omega, x)

    def extra_repr(self) -> str:
        return f"omega={self.omega}"
