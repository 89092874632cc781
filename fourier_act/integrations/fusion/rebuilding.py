"""For an MLP among code that a trace cannot show in full, such as BART's.

That code runs as it is, on real tensors, and gradients take their usual way. Only a Linear that
reads an activation's result keeps the activation's input, which autograd has anyway, in its place.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fourier_act.contract import private
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.modules.layers import is_ordinary
from fourier_act.ops.router import activate, observer

# PyTorch's functions that go to our kernels, by their keywords.
_KERNELS: list[tuple[Any, dict[str, Any], Op]] = [
    (F.gelu, {}, Op("gelu")),
    (F.gelu, {"approximate": "none"}, Op("gelu")),
    (F.gelu, {"approximate": "tanh"}, Op("gelu_tanh")),
    (F.silu, {"inplace": False}, Op("silu")),
    (F.mish, {"inplace": False}, Op("mish")),
]
REBUILT = {op.functor for _, _, op in _KERNELS}
_ABOUT_A_TENSOR = (bool, int, torch.Size, torch.dtype, torch.device, torch.layout)


class _Linear(torch.autograd.Function):
    """F.linear(hidden, weight, bias), where hidden is activate(op, *operands)."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, op: Op, *operands: Any
    ) -> Tensor:
        ctx.save_for_backward(weight, *operands)
        ctx.op = op
        return F.linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *operands = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        # Under autocast the product had the dtype of its gradient.
        hidden = activate(ctx.op, *operands).to(grad.dtype)
        dweight = rows.t() @ hidden.reshape(len(rows), -1)
        del hidden
        dhidden = grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return dhidden, dweight, dbias, None, *[None] * len(operands)


class _Result(NamedTuple):
    hidden: Tensor
    op: Op
    operands: tuple[Tensor | None, ...]
    versions: list[int | None]

    def is_unchanged(self) -> bool:
        return self.versions == list(map(private.version, (self.hidden, *self.operands)))


class Rebuilding(TorchFunctionMode):
    """While it is entered, it remembers how the latest activation's result was made."""

    def __enter__(self) -> Any:
        self.latest: _Result | None = None
        self.hooks = private.saved_tensor_hooks()
        self.outer, observer.note = observer.note, self.note
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        self.latest, observer.note = None, self.outer
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def note(self, hidden: Tensor, op: Op, *operands: Tensor | None) -> None:
        self.latest = None
        if op.functor != "identity" and self._suits(hidden):  # A dropout does not keep its input.
            versions = list(map(private.version, (hidden, *operands)))
            self.latest = _Result(hidden, op, operands, versions)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # a submodule that was compiled by itself
            return func(*args, **kwargs)
        for function, keywords, op in _KERNELS:
            if func is function and kwargs == keywords and len(args) == 1 and self._suits(args[0]):
                return activate(op, args[0])
        latest = self.latest
        if latest is None or not args or args[0] is not latest.hidden:
            return func(*args, **kwargs)
        if func is F.linear and not kwargs and latest.is_unchanged() and self._gains(*args):
            return _Linear.apply(*(*args, None)[:3], latest.op, *latest.operands)
        result = func(*args, **kwargs)
        # Through what another function returns, such as `.data`, the values could change unnoticed.
        if not (func is F.linear or result is latest.hidden or isinstance(result, _ABOUT_A_TENSOR)):
            self.latest = None
        return result

    def _gains(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        """With a frozen weight, PyTorch does not keep the input either."""
        is_plain = weight.dim() == 2 and (bias is None or (is_ordinary(bias) and bias.dim() == 1))
        return is_plain and weight.requires_grad and is_ordinary(weight) and self._suits(hidden)

    def _suits(self, x: Tensor) -> bool:
        if not (is_ordinary(x) and x.dtype in COMPUTE_DTYPE and x.numel()):
            return False
        # A checkpoint inside the method will run its part again without us, and expect the same.
        is_inside = private.saved_tensor_hooks() != self.hooks
        return torch.is_grad_enabled() and not (is_inside or private.transforming())
