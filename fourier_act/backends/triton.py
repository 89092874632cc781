"""The Triton backend: on a GPU, or on CPU tensors in Triton's interpreter."""

import math
from functools import cache, lru_cache, partial
from types import ModuleType

import torch
from torch import Tensor

from fourier_act.backends.device import on_device_of_x
from fourier_act.backends.interface import Backend, BackendUnavailable
from fourier_act.backends.kernel_backend import KernelBackend
from fourier_act.backends.layout import Layout
from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.formulas import philox, signature
from fourier_act.contract.formulas.residual import base_of
from fourier_act.contract.op import MAXOUT, Op

# Importing this module loads Triton, so only `backends.load` does.
try:
    import triton
except ImportError as error:
    raise BackendUnavailable(f"Triton cannot be imported ({error})") from error

OLDEST_TRITON = (3, 6)
if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON:
    raise BackendUnavailable(f"it needs Triton 3.6 or later, and found {triton.__version__}")

from fourier_act_triton import fourier, launches, rational, residual, runtime  # noqa: E402
from fourier_act_triton.call import Call, DeviceFunctor  # noqa: E402


@cache
def _generated(name: str) -> DeviceFunctor:
    """Triton reads a function's source from its file, so the generated text goes into one."""
    from fourier_act.codegen.cache import cached_file
    from fourier_act.codegen.triton import functor_module

    functor = FUNCTORS[name]
    source = functor_module(functor)
    try:
        path = cached_file(f"{name}.py", source)
    except OSError as error:
        raise BackendUnavailable(
            f"its source cannot be saved ({error}); set FOURIER_ACT_CACHE to a writable folder"
        ) from error
    # An import would keep bytecode beside it, and trust that even if it were damaged.
    module = ModuleType(f"fourier_act_generated_{name}")
    exec(compile(source, path, "exec"), vars(module))
    return DeviceFunctor(module.value, module.backward, functor.width, noisy=functor.noisy)


@lru_cache(maxsize=1024)
def _call(op: Op) -> Call:
    constants = op.constants
    if op.functor == "fourier":
        functor = fourier.functor(op.sizes, signature(op).width)
        constants = (constants[0], constants[0] / math.pi)
    elif op.functor == "residual":
        base = base_of(op)
        functor = residual.functor(op.sizes, signature(op).width, base and _generated(base.functor))
        constants = (constants[0], constants[0] / math.pi, constants[1])
    elif op.functor == "rational":
        functor = rational.functor(op.sizes, signature(op).width)
    else:
        functor = _generated(op.functor)
    threshold = philox.drop_threshold(op.dropout) if op.dropout else None
    scale = philox.keep_scale(op.dropout)
    return Call(
        functor, constants, op.rows, op.centering, threshold, scale, op.packed, op.first, op.clamp
    )


def forward(
    stream: int,
    op: Op,
    layout: Layout,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    output: Tensor,
) -> None:
    if op.functor == MAXOUT:
        launches.maxout(stream, layout, x, None, output)
    else:
        launches.activate(
            stream,
            _call(op),
            layout,
            x,
            table,
            up,
            seed,
            None,
            None,
            None,
            None,
            output,
            None,
            None,
        )


def backward(
    stream: int,
    op: Op,
    layout: Layout,
    x: Tensor,
    table: Tensor | None,
    up: Tensor | None,
    seed: Tensor | None,
    grad: Tensor,
    dx: Tensor | None,
    *others: Tensor | None,
) -> None:
    if op.functor != MAXOUT:
        launches.activate(stream, _call(op), layout, x, table, up, seed, grad, dx, *others)
    elif dx is not None:
        launches.maxout(stream, layout, x, grad, dx)


def _check_interpreter(device: torch.device) -> None:
    if isinstance(triton.language.sum, triton.JITFunction):
        raise BackendUnavailable("TRITON_INTERPRET=1 must be set before Triton is first imported")
    if device.type not in ("cpu", "cuda"):
        raise BackendUnavailable(f"the interpreter takes CPU and CUDA tensors, not {device.type}")


def _check_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise BackendUnavailable(
            f"it takes CUDA or ROCm tensors, not {device.type}; with TRITON_INTERPRET=1 set "
            "before Python starts, Triton's slow interpreter takes CPU tensors"
        )
    if not torch.cuda.is_available():
        raise BackendUnavailable("PyTorch finds no GPU")
    try:
        # At first use Triton builds a module with the C compiler, and loads the GPU's driver.
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise BackendUnavailable(f"Triton cannot start ({error})") from error
    if target.backend == "cuda" and target.arch < 75:
        raise BackendUnavailable(f"it needs an NVIDIA GPU of sm_75 or later, not sm_{target.arch}")


def load(device: torch.device, functor: str, dtype: torch.dtype) -> Backend:
    (_check_interpreter if runtime.INTERPRETED else _check_gpu)(device)
    if functor in FUNCTORS:
        _generated(functor)
    elif functor == "residual":
        _generated("gelu")  # If the source of one base can be saved, so can the others'.
    # The interpreter has no device to enter, and no stream.
    kernels = [
        partial(kernel, 0) if runtime.INTERPRETED else on_device_of_x(kernel)
        for kernel in (forward, backward)
    ]
    return KernelBackend("triton", kernels[0], kernels[1], interleaves=True)
