"""One projection's matrix products, on rows: x W' + bias + the sum of scale (drop(x) A') B'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fourier_act.contract.op import Op
from fourier_act.ops.blocks import onednn
from fourier_act.ops.router import activate

# A block's tensors, as one list: these four, and then each projection's weight and bias, followed
# by A and B for each of its low-rank terms. Its gradients, and whether each is needed, lie alike.
X, TABLE, UP, SEED, WEIGHTS = range(5)
Tensors = Sequence[Any]
# The scale and the dropout rate of each low-rank term.
Terms = tuple[tuple[float, float], ...]
# torch.addmm, or its form in place.
Add = Callable[..., Tensor]

# Each term's mask takes this many of the seed's random numbers, after those of the fused pass.
_DRAWS = 2**48


@dataclass(frozen=True, slots=True)
class Product:
    """Its methods take the block's tensors. `start` is the number of rows before those given."""

    at: int  # the weight's index
    terms: tuple[tuple[int, float, float], ...]  # each one's index of A, scale and dropout rate
    takes_onednn: bool
    trains_a_matrix: bool  # If so, backward needs its input.

    def forward(self, tensors: Tensors, x: Tensor, start: int, add: Add) -> Tensor:
        multiply = onednn.linear if self.takes_onednn else linear
        y = multiply(x, tensors[self.at], tensors[self.at + 1])
        for a, scale, rate in self.terms:
            low = linear(_dropped(x, rate, a, start, tensors[SEED]), tensors[a])
            y = add(y, low, tensors[a + 1].t(), alpha=scale)
        return y

    def low_gradients(self, tensors: Tensors, dy: Tensor) -> list[Tensor]:
        """Those of the terms' rank-wide tensors, without the scale."""
        return [dy.mm(tensors[a + 1]) for a, _, _ in self.terms]

    def input_gradient(
        self, tensors: Tensors, dy: Tensor, dlows: Tensors, start: int, add: Add, total: Any = None
    ) -> Tensor:
        """Added to `total`, if there is one."""
        weight = tensors[self.at]
        if self.takes_onednn:
            dx = onednn.linear(dy, weight.t())
            dx = dx if total is None else dx.add_(total)
        else:
            dx = dy.mm(weight) if total is None else add(total, dy, weight)
        for index, (a, scale, rate) in enumerate(self.terms):
            if rate:
                part = _dropped(dlows[index].mm(tensors[a]), rate, a, start, tensors[SEED])
                dx = dx.add(part, alpha=scale)
            else:
                dx = add(dx, dlows[index], tensors[a], alpha=scale)
        return dx

    def put_matrix_gradients(
        self,
        grads: list[Any],
        needs: Tensors,
        tensors: Tensors,
        x: Tensor,
        dy: Tensor,
        dlows: Tensors,
        start: int,
    ) -> None:
        if needs[self.at]:
            # Laid out as the weight is, so that autograd need not copy it.
            is_dense = tensors[self.at].is_contiguous()
            left, right = (dy, x) if is_dense else (x, dy)
            dw = onednn.weight_gradient(left, right) if self.takes_onednn else left.t().mm(right)
            grads[self.at] = dw if is_dense else dw.t()
        for index, (a, scale, rate) in enumerate(self.terms):
            if needs[a] or needs[a + 1]:
                dropped = _dropped(x, rate, a, start, tensors[SEED])
            # With beta=0, addmm scales a product without another pass or another rounding.
            if needs[a]:
                grads[a] = torch.addmm(tensors[a], dlows[index].t(), dropped, beta=0, alpha=scale)
            if needs[a + 1]:
                low = linear(dropped, tensors[a])
                grads[a + 1] = torch.addmm(tensors[a + 1], dy.t(), low, beta=0, alpha=scale)


def _dropped(x: Tensor, rate: float, term: int, start: int, seed: Tensor | None) -> Tensor:
    if not rate:
        return x
    op = Op("identity", dropout=rate, first=term * _DRAWS + start * x.shape[1])
    return activate(op, x.contiguous(), seed=seed)
