"""A call of a module: as a kernel where that gives the same, and otherwise as it is written."""

import math

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fourier_act.backends import PREFERRED, BackendUnavailable, requested
from fourier_act.contract.op import COMPUTE_DTYPE
from fourier_act.contract.private import saved_tensor_hooks, transforming
from fourier_act.fuser.errors import CannotFuse
from fourier_act.fuser.kernels import kernel_for
from fourier_act.fuser.programs import Computation, X
from fourier_act.fuser.tape import Input
from fourier_act.fuser.tracing import Forward, TapedCall
from fourier_act.modules.base import Activation
from fourier_act.modules.layers import is_intercepted, is_ordinary
from fourier_act.ops.router import activate

# Up to this many elements, tracing costs more than a kernel saves.
FEW_IN_INFERENCE, FEW_IN_TRAINING = 131072, 8192
_CONTAINERS = (nn.ParameterList, nn.ParameterDict)  # whose own way of being called is to refuse


def run_fused(module: nn.Module, forward: Forward, x: Tensor) -> Tensor:
    """What `forward(x)` gives, where `forward` is the module's own."""
    is_plain = isinstance(x, Tensor) and not is_compiling() and is_ordinary(x)
    is_plain = is_plain and not _is_small(x.numel())
    trace = fusable_trace(module, forward, Input.of(x)) if is_plain else None
    return forward(x) if trace is None else run_trace(trace, x)


def _is_small(elements: int) -> bool:
    """Never for a backend that was asked for by name."""
    if not torch.is_grad_enabled():
        return elements <= FEW_IN_INFERENCE and not requested.name
    # A checkpoint's replay has to save the same tensors, whichever backend is asked for by then.
    return elements <= FEW_IN_TRAINING and not requested.name and saved_tensor_hooks() is None


def fusable_trace(module: nn.Module, forward: Forward, x: Input) -> TapedCall | None:
    """None if the forward has to run as it is written."""
    if transforming() or x.dtype not in COMPUTE_DTYPE or x.device.type not in PREFERRED:
        return None
    if _is_small(math.prod(x.shape)):
        return None
    attributes = dict(vars(module))
    lengths = [(each, len(each)) for each in attributes.values() if type(each) is list]
    try:
        trace = traced(module, forward, x)
        for program in filter(None, (trace.program, trace.input_afterwards)):
            kernel_for(program).check(_kernel_dtype(trace), x.device)
    except BackendUnavailable:
        raise
    except Exception:  # If the forward itself is at fault, it raises that again.
        # It may have counted this run or recorded a stand-in, and is about to run for real.
        vars(module).update(attributes)
        for each, length in lengths:
            del each[length:]
        return None
    return None if trace.program.result == X or 0 in x.shape else trace


def traced(module: nn.Module, forward: Forward, x: Input) -> TapedCall:
    for name, inner in module.named_modules():
        if name and not isinstance(inner, _CONTAINERS) and is_intercepted(inner):
            raise CannotFuse(f"its submodule {name} has a hook, which must see real tensors")
        if name and isinstance(inner, Activation):
            raise CannotFuse(f"its submodule {name} is a kernel of its own already")
    return TapedCall(forward, x)


def _kernel_dtype(trace: TapedCall) -> torch.dtype:
    """A kernel's output has its input's dtype, and 16 bits are computed in 32 anyway."""
    return trace.widest if trace.widest is torch.float64 else trace.dtype


def run_trace(trace: TapedCall, x: Tensor) -> Tensor:
    if trace.input_afterwards is None:
        return _evaluate(trace, trace.program, x, trace.dtype)
    before = x.clone()  # which the kernels keep for backward
    x.copy_(_evaluate(trace, trace.input_afterwards, before, x.dtype))
    return x if trace.is_input else _evaluate(trace, trace.program, before, trace.dtype)


def _evaluate(trace: TapedCall, program: Computation, x: Tensor, result: torch.dtype) -> Tensor:
    kernel = kernel_for(program)
    dtype = _kernel_dtype(trace)
    op, table = kernel.bind(trace.columns, trace.axis, dtype, x.device)
    x = x if kernel.has_slope else x.detach()
    output = activate(op, x if x.dtype is dtype else x.to(dtype), table)
    return output if dtype is result else output.to(result)
