"""Around a method that is more than an MLP, such as BART's layer or a block of convolutions.

Its code runs as it is, and gradients take their usual way. But an operator that would save an
activation's output for backward saves the activation's input, which autograd has anyway, and
rebuilds the output from that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fourier_act.contract import private
from fourier_act.contract.op import Op
from fourier_act.modules.layers import is_ordinary
from fourier_act.ops.blocks.autocast import product_dtype
from fourier_act.ops.router import activate, observer

# Beside our own kernels, these keep their input.
REBUILT = (F.gelu, F.silu, F.mish, F.hardswish)
_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d)
_ABOUT_A_TENSOR = (bool, int, torch.Size, torch.dtype, torch.device, torch.layout)

Saved = Callable[[], Any]  # gives the tensor back


@dataclass(frozen=True, slots=True)
class _Recipe:
    output: "ref[Tensor]"
    function: Callable[..., Tensor]
    operands: tuple[Tensor | None, ...]
    versions: list[int | None]  # of the output and the operands

    def is_unchanged(self) -> bool:
        return self.versions == list(map(private.version, (self.output(), *self.operands)))


class Rebuilding(TorchFunctionMode):
    """While it is entered, it remembers how the latest activation's output was made."""

    def __enter__(self) -> Any:
        self.latest: _Recipe | None = None
        self.hooks: Any = private.saved_tensor_hooks()
        self.outer, observer.note = observer.note, self._note_a_kernel
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        self.latest, observer.note = None, self.outer
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # a submodule that was compiled by itself
            return func(*args, **kwargs)
        if func in REBUILT and len(args) == 1 and self._suits(args[0]):
            return self._activate(func, args[0], kwargs)
        if self.latest is not None and (output := self.latest.output()) is not None:
            for each in args:
                if each is output:
                    return self._read(self.latest, output, func, args, kwargs)
        return func(*args, **kwargs)

    def _suits(self, x: Tensor) -> bool:
        # A checkpoint inside the method will run its part again without us, and expect the same.
        is_inside = private.saved_tensor_hooks() != self.hooks
        is_recorded = torch.is_grad_enabled() and is_ordinary(x) and x.requires_grad
        return is_recorded and not (is_inside or private.transforming())

    def _note(self, output: Tensor, function: Any, *operands: Tensor | None) -> None:
        versions = list(map(private.version, (output, *operands)))
        # It has to own all of its memory, which is how its views are known.
        is_whole = 0 < output.nbytes == output.untyped_storage().nbytes()
        self.latest = _Recipe(ref(output), function, operands, versions) if is_whole else None

    def _note_a_kernel(self, output: Tensor, op: Op, *operands: Tensor | None) -> None:
        if op.functor != "identity" and self._suits(output):  # A dropout does not keep its input.
            self._note(output, partial(activate, op), *operands)

    def _activate(self, function: Any, x: Tensor, keywords: dict[str, Any]) -> Any:
        if not keywords.get("inplace"):
            self._note(output := function(x, **keywords), partial(function, **keywords), x)
            return output
        copies = []  # PyTorch saves one, of the input that it is about to overwrite.

        def pack(tensor: Tensor) -> Saved:
            copies.append(tensor)
            return self._saved(tensor)

        with saved_tensors_hooks(pack, _unpack):
            output = function(x, **keywords)
        self._note(output, function, copies.pop())
        return output

    def _read(self, recipe: _Recipe, output: Tensor, func: Any, args: Any, kwargs: Any) -> Any:
        """A call that has the activation's output among its arguments."""
        if not (self._suits(output) and recipe.is_unchanged()):
            self.latest = None
            return func(*args, **kwargs)
        if func in _PRODUCTS and args[0] is output and product_dtype(output) is not output.dtype:
            # Autocast would save a cast of its own.
            cast = self._read(recipe, output, Tensor.to, (output, product_dtype(output)), {})
            return self.__torch_function__(func, (), (cast, *args[1:]), kwargs)
        with saved_tensors_hooks(partial(self._saved_or_rebuilt, recipe), _unpack):
            result = func(*args, **kwargs)
        if result is output or isinstance(result, _ABOUT_A_TENSOR):
            return result
        if not isinstance(result, Tensor) or not is_ordinary(result) or _is_in(result, output):
            self.latest = None  # Through `.data` or the like, the values could change unnoticed.
        elif func is Tensor.to and args[0] is output and result.device == output.device:
            cast = partial(_then_cast, recipe.function, output.dtype)
            self._note(result, cast, *recipe.operands)
        return result

    def _saved_or_rebuilt(self, recipe: _Recipe, tensor: Tensor) -> Saved:
        output = recipe.output()
        if output is None or not (_is_in(tensor, output) and recipe.is_unchanged()):
            return self._saved(tensor)
        operands = [None if each is None else self._saved(each) for each in recipe.operands]
        function, dtype, strides = recipe.function, output.dtype, output.stride()
        view = tensor.shape, tensor.stride(), tensor.storage_offset()

        def rebuilt() -> Tensor:
            given = [each and each() for each in operands]
            with torch.no_grad():
                value = function(*given).to(dtype)
                if value.stride() != strides:  # A hook may give an operand back in another layout.
                    value = value.new_empty_strided(value.shape, strides).copy_(value)
                return value.as_strided(*view)

        return rebuilt

    def _saved(self, tensor: Tensor) -> Saved:
        """As autograd would save it without our hooks."""
        if self.hooks is not None:
            pack, unpack = self.hooks
            return partial(unpack, pack(tensor))
        kept, version = tensor.detach(), private.version(tensor)

        def unchanged() -> Tensor:
            if private.version(kept) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a {kept.dtype} tensor of shape {tuple(kept.shape)}"
                )
            return kept

        return unchanged


def _unpack(saved: Saved) -> Any:
    return saved()


def _is_in(tensor: Tensor, output: Tensor) -> bool:
    """Whether it is the output, or a view of it."""
    if not is_ordinary(tensor) or not private.has_storage(tensor):
        return False
    return tensor.untyped_storage() is output.untyped_storage()


def _then_cast(function: Any, dtype: torch.dtype, *operands: Tensor | None) -> Any:
    return function(*operands).to(dtype)
