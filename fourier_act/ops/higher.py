"""Higher derivatives of a Fourier series, on its kernels.

A backward pass gives weighted values of the series and of its slope, which is a series with other
coefficients. So the derivative of a backward pass is a few more backward passes, at every order.
"""

from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourier_act.backends import Backend, packed
from fourier_act.contract.formulas import plain, residual
from fourier_act.contract.op import COMPUTE_DTYPE, Gradients, Op, Wanted
from fourier_act.contract.private import quick_apply, transforming
from fourier_act.ops import dispatch
from fourier_act.ops.dispatch import PLAIN
from fourier_act.ops.saved import as_saved


def for_backward(forward: Backend, op: Op, grad: Tensor, *saved: Tensor | None) -> Backend:
    """The way back for a call that went to `forward`. In grad mode it is differentiable."""
    if torch.is_grad_enabled() and op.functor in ("fourier", residual.NAME):
        return _differentiable(forward.name, op, grad, *saved)
    return dispatch.for_backward(forward, op, grad, *saved)


def _differentiable(name: str, op: Op, x: Tensor, *others: Tensor | None) -> Backend:
    backend = dispatch.for_forward(name, op, x, *others)
    return _Differentiable(backend) if backend is not PLAIN and torch.is_grad_enabled() else backend


class _Differentiable:
    """A backend whose backward pass autograd records."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.forward = backend, backend.name, backend.forward

    def backward(
        self,
        op: Op,
        x: Tensor,
        table: Tensor | None,
        up: Tensor | None,
        seed: Tensor | None,
        grad: Tensor,
        wanted: Wanted,
    ) -> Gradients:
        if op.clamp:  # Its limits are left to autograd.
            return plain.gradients(op, x, table, up, seed, grad, wanted, self._value)
        if op.packed:
            return packed.joined_backward(self, op, x, table, seed, grad, wanted)
        call = self.backend, op, Wanted(*wanted[:4])
        dx, dtable, dup, value = _apply(x, table, up, grad, seed, call)
        dx_sums = plain.column_sums(dx) if wanted.dx_sums else None
        dup_sums = plain.column_sums(dup) if wanted.dup_sums else None
        return Gradients(dx, dtable, dup, value, dx_sums, dup_sums)

    def _value(self, op: Op, x: Tensor, table: Tensor) -> Tensor:
        """The functor alone."""
        call = self.backend, Op(op.functor, op.sizes, op.constants, op.axis), Wanted(value=True)
        value: Tensor = _apply(x, table, None, x.detach(), None, call)[3]  # for any grad
        return value


class Backward(torch.autograd.Function):
    """One backward pass: dx, dtable, dup and the value. It keeps its inputs and nothing else."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        table: Tensor,
        up: Tensor | None,
        grad: Tensor,
        seed: Tensor | None,
        call: tuple[Backend, Op, Wanted],
    ) -> tuple[Tensor | None, ...]:
        backend, op, wanted = call
        ctx.save_for_backward(x, table, up, grad, seed)
        ctx.set_materialize_grads(False)
        ctx.call = backend.name, op, COMPUTE_DTYPE[x.dtype]
        return backend.backward(op, x, table, up, seed, grad, wanted)[:4]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        name, op, dtype = ctx.call
        *operands, seed = ctx.saved_tensors
        # Autograd rounds each total to its operand's dtype.
        x, table, up, grad = (as_saved(each, dtype) for each in operands)
        of_dx, of_dtable, of_dup, of_value = (as_saved(each, dtype) for each in upstream)
        needs = _Needs(*ctx.needs_input_grad[:4])
        chain = _Chain(name, op, x, table, as_saved(seed, torch.int64), needs)
        dup, dgrad = [], []
        if of_dx is not None or of_dtable is not None:
            weight, dweight = grad if up is None else grad * up, []
            if of_dx is not None:
                dweight += chain.through_dx(weight, of_dx)
            if of_dtable is not None:
                dweight += chain.through_dtable(weight, of_dtable)
            if needs.weight:
                total = _total(dweight)
                dup.append(total * grad if needs.up else None)
                dgrad.append(None if not needs.grad else total if up is None else total * up)
        if of_dup is not None:
            dgrad.append(chain.through_value(grad, of_dup, needs.grad))
        if of_value is not None:
            dup.append(chain.through_value(up, of_value, needs.up))
        return *map(_total, (chain.dx, chain.dtable, dup, dgrad)), None, None


_apply = quick_apply(Backward)


class _Needs(NamedTuple):
    x: bool
    table: bool
    up: bool
    grad: bool

    @property
    def weight(self) -> bool:
        return self.up or self.grad


class _Chain:
    """The chain rule through each result of a backward pass.

    The terms of the gradients of x and of the table gather here. Each method returns those of its
    weight, which is grad, up or their product.
    """

    def __init__(
        self, name: str, op: Op, x: Tensor, table: Tensor, seed: Tensor | None, needs: _Needs
    ) -> None:
        self.name, self.op, self.x, self.table, self.seed = name, op, x, table, seed
        self.needs = needs
        self.series = residual.on_base(op, None) if op.functor == residual.NAME else op
        self.learns_omega = bool(op.sizes[1])
        self.coefficients, self.omega = self._split(table)
        self.dx: list[Tensor | None] = []
        self.dtable: list[Tensor | None] = []

    def through_value(self, weight: Tensor | None, upstream: Tensor, needed: bool) -> Tensor | None:
        """weight * f(x)."""
        wanted = Wanted(self.needs.x, self.needs.table, needed)
        found = self._backward(self.op, self.table, weight, upstream, wanted)
        self.dtable.append(found.dtable)
        return found.dup

    def through_dx(self, weight: Tensor, upstream: Tensor) -> list[Tensor | None]:
        """weight * f'(x)."""
        table = self._joined(_slope_of(self.coefficients, self.omega), self.omega)
        wanted = Wanted(self.needs.x, self.needs.table, self.needs.weight)
        found = self._backward(self.series, table, weight, upstream, wanted)
        if found.dtable is not None:
            of_slope, of_omega = self._split(found.dtable)
            if self.learns_omega:
                by_omega = of_slope * _slope_of(self.coefficients, 1.0)
                of_omega = of_omega + by_omega.sum(-1, keepdim=True)
            self.dtable.append(self._joined(_slope_of(of_slope, -self.omega), of_omega))
        base = residual.base_of(self.op)
        if base is None or not (self.needs.x or self.needs.weight):
            return [found.dup]
        dx, dweight = _through_slope(base, self.x, self.seed, weight, upstream)
        self.dx.append(dx if self.needs.x else None)
        return [found.dup, dweight]

    def through_dtable(self, weight: Tensor, upstream: Tensor) -> list[Tensor | None]:
        """Sums of weight * each wave. Weighted by `upstream`, the waves make a series again."""
        needs, (of_waves, of_omega) = self.needs, self._split(upstream)
        table = self._joined(of_waves, self.omega)
        wanted = Wanted(needs.x, needs.table and self.learns_omega, value=needs.weight)
        waves = self._backward(self.series, table, None, weight, wanted)
        if not self.learns_omega:
            return [waves.value]
        # omega's own gradient is the sum of weight * x * the slope in the angle.
        table = self._joined(_slope_of(self.coefficients, of_omega), self.omega)
        wanted = Wanted(needs.x, needs.table, value=needs.x or needs.weight)
        slope = self._backward(self.series, table, None, weight * self.x, wanted)
        if waves.dtable is not None and slope.dtable is not None:
            of_slope = _slope_of(self._split(slope.dtable)[0], -of_omega)
            self.dtable.append(self._joined(of_slope, self._split(waves.dtable + slope.dtable)[1]))
        if slope.value is None:
            return []
        self.dx.append(weight * slope.value if needs.x else None)
        return [waves.value, self.x * slope.value if needs.weight else None]

    def _backward(
        self, op: Op, table: Tensor, up: Tensor | None, grad: Tensor, wanted: Wanted
    ) -> Gradients:
        if not any(wanted):
            return Gradients()
        backend = _differentiable(self.name, op, self.x, table, up, grad)
        found = backend.backward(op, self.x, table, up, self.seed, grad, wanted)
        self.dx.append(found.dx)
        return found

    def _split(self, table: Tensor) -> tuple[Tensor, Any]:
        """The coefficients and omega."""
        if not self.learns_omega:
            return table, self.op.constants[0]
        return table[..., :-1], table[..., -1:]

    def _joined(self, coefficients: Tensor, omega: Any) -> Tensor:
        return torch.cat([coefficients, omega], -1) if self.learns_omega else coefficients


def _slope_of(coefficients: Tensor, omega: Tensor | float) -> Tensor:
    """The coefficients of the series' derivative. The transpose of this map is its negative."""
    make = _kept_turn if dispatch.in_memory(coefficients) and not transforming() else _turn
    harmonics, scale = coefficients.shape[-1] // 2, 1.0 if isinstance(omega, Tensor) else omega
    sources, factors = make(harmonics, scale, coefficients.dtype, coefficients.device)
    slope = coefficients.index_select(-1, sources) * factors
    return slope * omega if isinstance(omega, Tensor) else slope


def _turn(
    harmonics: int, omega: float, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """a_k becomes k omega b_k, and b_k becomes -k omega a_k."""
    orders = range(1, harmonics + 1)
    sources = [0, *(harmonics + k for k in orders), *orders]
    factors = [0.0, *(k * omega for k in orders), *(-k * omega for k in orders)]
    with torch.inference_mode(False):  # a later call may have to save them for backward
        indices = torch.tensor(sources, device=device)
        return indices, torch.tensor(factors, dtype=dtype, device=device)


_kept_turn = lru_cache(maxsize=256)(_turn)


def _through_slope(
    base: Op, x: Tensor, seed: Tensor | None, weight: Tensor, upstream: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of x and the weight in weight * base'(x). No kernel has these."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x, weight = plain.alias(x, create_graph), plain.alias(weight, create_graph)
        slope: Any = plain.gradients(base, x, None, None, seed, weight, Wanted(dx=True)).dx
    return torch.autograd.grad(
        slope, (x, weight), upstream, create_graph=create_graph, materialize_grads=True
    )


def _total(terms: list[Tensor | None]) -> Any:
    """The terms are nobody else's, so the first can take the others."""
    present = [term for term in terms if term is not None]
    if not present:
        return None
    in_place = not torch.is_grad_enabled() and dispatch.in_memory(*present)
    return reduce(Tensor.add_ if in_place else torch.add, present)
