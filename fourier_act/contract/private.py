"""Every private part of PyTorch that the library names.

Any release may remove one. What an ordinary call needs then has a slower stand-in, and the rest
raises an error for its own feature. tests/contract/test_private.py tries each, present and absent.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, compiler, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])
AnyModule = TypeVar("AnyModule", bound="KeepsFloat32")

MISSING: list[str] = []


def _has(owner: object, *names: str) -> bool:
    absent = [name for name in names if not hasattr(owner, name)]
    MISSING.extend(absent)
    return not absent


def _either(owner: object, name: str, stand_in: Any) -> Any:
    return getattr(owner, name) if _has(owner, name) else stand_in


def _needed(owner: object, name: str, feature: str) -> Any:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"{feature} needs PyTorch's {name}, which torch {torch.__version__} does not have. "
            "Upgrade fourier-act, or install an earlier PyTorch"
        )
    return getattr(owner, name)


# Tensors


def _storage_is_readable(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return False
    return True


def _storage_is_absent(tensor: Tensor) -> bool:
    try:
        return not (tensor.untyped_storage().data_ptr() or tensor.is_meta)
    except RuntimeError:
        return True


_native = getattr(torch, "_C", None)
# Sparse and batched tensors have none.
has_storage: Callable[[Tensor], bool] = _either(_native, "_has_storage", _storage_is_readable)
# Autograd's zeros, which take no memory.
is_lazy_zero: Callable[[Tensor], bool] = _either(Tensor, "_is_zerotensor", _storage_is_absent)
# Subclasses that the dispatcher turns into ordinary tensors, or that stand for them in a trace.
TRANSPARENT_SUBCLASSES = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


def version(tensor: object) -> int | None:
    """How often it has been changed in place. None where that is not counted."""
    if not isinstance(tensor, Tensor) or tensor.is_inference():
        return None
    return getattr(tensor, "_version", None)


def jagged_details(x: Tensor) -> tuple[int, int | None, int | None]:
    """A jagged tensor's ragged axis, and its least and greatest lengths if they are known."""
    lengths = getattr(x, "_maybe_min_seqlen", None), getattr(x, "_maybe_max_seqlen", None)
    return _needed(x, "_ragged_idx", "jagged input"), *lengths


# Who is watching a call. Where that cannot be told, the answer is that someone may be.

count_dispatch_modes: Callable[[], int] = _either(_native, "_len_torch_dispatch_stack", lambda: 1)
_in_func_transform = _either(_native, "_are_functorch_transforms_active", lambda: True)
_dual = forward_ad if _has(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)
_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def _exporting_flag() -> bool:
    return compiler._is_exporting_flag


# Under torch.compile, torch 2.11 answers True to is_exporting(). Releases without the flag do not.
_has_flag = hasattr(compiler, "_is_exporting_flag")
exporting = _exporting_flag if _has_flag else compiler.is_exporting


def transforming() -> bool:
    """Whether an exporter, torch.func or forward-mode AD needs to see standard operators."""
    return _in_func_transform() or _dual._current_level >= 0 or exporting() or _is_tracing()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """For real numbers, while a model is built of fake tensors."""
    modes = getattr(torch.utils, "_python_dispatch", None)
    context: AbstractContextManager[Any] = getattr(modes, "_disable_current_modes", nullcontext)()
    return context


def constant_result(function: AnyFunction) -> AnyFunction:
    """torch.compiler.assume_constant_result, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Autograd


_top_hooks = _either(getattr(_native, "_autograd", None), "_top_saved_tensors_default_hooks", None)


def saved_tensor_hooks() -> object:
    """The innermost pair, or None. Where that cannot be told, something that equals nothing."""
    return _top_hooks(False) if _top_hooks else object()


_forward_ad_is_on = _either(_native, "_is_fwd_grad_enabled", lambda: False)


def may_be_in_a_function() -> bool:
    """Whether an autograd Function's forward is running, such as a reentrant checkpoint's."""
    return not (_forward_ad_is_on() or torch.is_inference_mode_enabled())


def quick_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the wrappers that serve torch.func: a tenth of a small call."""
    if not _has(function, "_backward_cls"):
        return function.apply  # type: ignore[no-any-return]
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


# Modules

_module = nn.Module()
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_are_visible = _has(_module, *_HOOKS, "_compiled_call_impl") and _has(
    every_module, *[f"_global{name}" for name in _HOOKS]
)
_UNSAVED = "_non_persistent_buffers_set"
_persistence_is_visible = _has(_module, _UNSAVED)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, or a compiled form, takes part in calling the module."""
    return not _hooks_are_visible or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
    )


def reader(table: str, *names: str) -> Callable[[nn.Module], tuple[Any, ...]]:
    """Reads several of a module's "modules" or "parameters", in a tenth of getattr's time."""
    pick, attribute = itemgetter(*names), f"_{table}"

    def read(module: nn.Module) -> tuple[Any, ...]:
        if not compiler.is_dynamo_compiling():
            try:
                return pick(module.__dict__[attribute])  # type: ignore[no-any-return]
            except KeyError:  # One is a plain attribute, as under FSDP or DataParallel.
                pass
        return tuple([getattr(module, name) for name in names])

    return read


def drop_hooks(twin: nn.Module) -> None:
    """From a shallow copy of a module, whose original keeps them."""
    for name in _HOOKS:
        setattr(twin, name, type(_needed(twin, name, "patch"))())
    vars(twin).pop("_compiled_call_impl", None)


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own table of its submodules, with those that are None or have two names."""
    table: dict[str, Any] = _needed(module, "_modules", "patch")
    return table


def state_metadata(state: object) -> Any:
    """A state dict's notes, by module name. torch.save keeps them, and no loader asks for one."""
    return getattr(state, "_metadata", {})


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return not _persistence_is_visible or buffer not in module._non_persistent_buffers_set


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of its buffers, with those that are None."""
    return module._buffers


def share_unsaved_names(module: nn.Module, holder: object) -> None:
    """With all modules that have this holder, as they share one table of buffers."""
    vars(module)[_UNSAVED] = vars(holder).setdefault(_UNSAVED, vars(module)[_UNSAVED])


def sharing_state(module: AnyModule) -> AnyModule:
    """A twin with no hooks or submodules, and the very tables that hold the module's tensors.

    Tied parameters come apart wherever one is replaced, as in `to_empty`. These cannot.
    """
    twin = type(module).__new__(type(module))
    tables = {name: _needed(module, name, "on") for name in ("_parameters", "_buffers", _UNSAVED)}
    vars(twin).update({**vars(module), **vars(nn.Module()), **tables, "training": module.training})
    vars(twin).pop("_compiled_call_impl", None)
    vars(twin).pop("forward", None)
    return twin


class KeepsFloat32(nn.Module):
    """A module whose tensors stay float32 when it is cast to 16 bits."""

    _cast_as_usual: tuple[str, ...] = ()  # submodules that compute in their parameters' dtype

    def _apply(self: AnyModule, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> AnyModule:
        def at_least_float32(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(converted.device, torch.float32)
            return converted

        for name, child in self.named_children() if recurse else ():
            child._apply(fn if name in self._cast_as_usual else at_least_float32)  # type: ignore[no-untyped-call]
        super()._apply(at_least_float32, False)  # type: ignore[no-untyped-call]
        return self


_has(_module, "_apply", "_save_to_state_dict", "_load_from_state_dict")  # which we override


# Devices and ranks


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return output


# oneDNN's F.linear, or None. The public way in, a 1x1 convolution, leaves oneDNN on one thread.
onednn_linear: Any = _onednn_linear if hasattr(torch.ops.mkldnn, "_linear_pointwise") else None


def native_library() -> str:
    """The path of PyTorch's extension module. Without it the CPU backend is unavailable."""
    return str(torch._C.__file__)


def _enter_device(index: int) -> int:
    previous = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous


def _current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def cuda_calls() -> tuple[Callable[[int], int], Callable[[int], int], Callable[[int], int]]:
    """To enter a device, leave it and get its stream, without the public calls' microseconds."""
    return (
        getattr(torch.cuda, "_exchange_device", _enter_device),
        getattr(torch.cuda, "_maybe_exchange_device", _enter_device),
        getattr(_native, "_cuda_getCurrentRawStream", _current_stream),
    )


def broadcast(tensor: Tensor, group: Any) -> Tensor:
    """The value that the group's first rank has. torch.compile can trace this form."""
    collectives = _needed(torch.distributed, "_functional_collectives", "noise on DTensors")
    received: Tensor = collectives.wait_tensor(collectives.broadcast(tensor.contiguous(), 0, group))
    return received


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP has taken the module's parameters."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


class FsdpHooks:
    """What an FSDP unit does around its forward, taken off the unit to be run elsewhere."""

    def __init__(self, unit: nn.Module) -> None:
        self.unit, self.state = unit, _needed(unit, "_get_fsdp_state", "shard_activations")()
        for name in ("_pre_forward_hook_handle", "_post_forward_hook_handle"):
            _needed(self.state, name, "shard_activations").remove()
        for name in ("_is_root", "_pre_forward", "_post_forward"):
            _needed(self.state, name, "shard_activations")

    def has_root(self) -> bool:
        """Whether the forward of an FSDP unit around this one has started."""
        return self.state._is_root is not None

    def before(self) -> None:
        # With no inputs to watch, FSDP reduces the gradient when the whole backward ends.
        self.state._pre_forward(self.unit, (), {})

    def after(self, output: Any) -> Any:
        return self.state._post_forward(self.unit, (), output)


# The submodule in which each of these wrappers holds the real one, and which state dicts leave out.
WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def running_ddp() -> tuple[nn.Module, list[Tensor]] | None:
    """The model of the DDP whose forward is running, and the parameters that it reduces."""
    ddp: Any = getattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", None)
    return (ddp.module, ddp._module_parameters) if hasattr(ddp, "_module_parameters") else None


def is_to_local(node: object) -> bool:
    """Whether it is the autograd node that DTensor.to_local() leaves."""
    return type(node).__name__ == "_ToTorchTensorBackward"


def spec_before_to_local(node: object) -> Any:
    """For such a node, the mesh and placements of the DTensor. Otherwise None."""
    return getattr(node, "dtensor_spec", None) if is_to_local(node) else None


if MISSING:
    warnings.warn(
        f"torch {torch.__version__} lacks {', '.join(MISSING)}, so fourier_act takes a slower "
        "road. A later release of fourier-act may not need them",
        RuntimeWarning,
        stacklevel=2,
    )
