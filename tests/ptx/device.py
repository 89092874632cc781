"""A GPU that runs PTX on CPU tensors."""

import ctypes
import dataclasses
import math
import threading
from contextlib import contextmanager
from unittest import mock

import numpy
from torch.overrides import TorchFunctionMode

from ptx import machine

MOST_BLOCKS = (2**31 - 1, 65535, 65535)
MOST_SHARED_BYTES = 48 * 1024  # for a kernel that has not asked the driver for more


class Fault(AssertionError):
    """A GPU would fault or hang here, or the PTX ISA leaves the result undefined."""


class Request(ctypes.Structure):
    """As in launch.h."""

    _fields_ = [
        ("kernel", ctypes.c_char_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
    ]


@dataclasses.dataclass
class Record:
    """What one call of a backend did."""

    kernels: list[str] = dataclasses.field(default_factory=list)
    streams: list[int | None] = dataclasses.field(default_factory=list)
    # For each launch, the number of loads from global memory by their size.
    loads: list[dict[int, int]] = dataclasses.field(default_factory=list)
    workspace_bytes: int = 0


def extent(tensor):
    """The addresses of its first byte and of the one after its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes) if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size()


class _Allocations(TorchFunctionMode):
    """Reports each tensor that is made with `empty` or its like."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in getattr(function, "__name__", ""):
            self.report(result)
        return result


class Device:
    # Settings, which `set` changes for a while.
    reversed = False  # the order of blocks and of warps
    last_blocks = None  # If set, only so many blocks at the end of a grid run.
    error_seed = 0  # Its last bit turns each approximation's error the other way.
    fuses = True  # a `mul` with an `add`, wherever ptxas may
    patience = 10**8  # the warp instructions after which a block counts as hung

    def __init__(self):
        self.record = Record()
        self._lock = threading.RLock()
        self._regions, self._failure, self._callbacks = [], None, []

    def set(self, **settings):
        return mock.patch.multiple(self, **settings)

    def serving(self, fused):
        """The backend, with each kernel given access to its own operands and nothing else."""

        def within_call(kernel, inputs):
            def run(op, layout, *tensors):
                with self.call(tensors[:inputs], tensors[inputs:]):
                    kernel(op, layout, *tensors)

            return run

        return dataclasses.replace(
            fused,
            forward_kernel=within_call(fused.forward_kernel, 4),
            backward_kernel=within_call(fused.backward_kernel, 5),
        )

    @contextmanager
    def call(self, inputs, results):
        """Launches may read `inputs`, must fill `results`, and may use what is allocated here."""
        inputs, results = ([t for t in each if t is not None] for each in (inputs, results))
        with self._lock:
            self.record, self._failure = Record(), None
            self._regions = [(*extent(t), True) for t in results]
            self._regions += [(*extent(t), False) for t in inputs]
            try:
                with _Allocations(self._add_workspace):
                    yield
                if self.last_blocks is None:
                    self._check_filled(results)
            finally:
                self._regions = []
                machine.library().forget_writes()
                if self._failure:  # in place of the launcher's account of it
                    raise self._failure from None

    def _add_workspace(self, tensor):
        self._regions.append((*extent(tensor), True))
        self.record.workspace_bytes += tensor.nbytes

    def _check_filled(self, results):
        for result in results:
            if (written := machine.library().bytes_written(*extent(result))) < result.nbytes:
                raise Fault(f"only {written} of a result's {result.nbytes} bytes are written")

    def connect(self, library, kernel_named, most_shared=MOST_SHARED_BYTES):
        """Takes the launches of a library that includes launch.h."""

        @ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.POINTER(Request))
        def launch(pointer):
            try:
                request = pointer.contents
                kernel = kernel_named(request.kernel.decode(), self.fuses)
                sizes = [size for _, size in kernel.parameters]
                arguments = map(ctypes.string_at, request.arguments[: len(sizes)], sizes)
                self.record.streams.append(request.stream)
                grid, block, shared_bytes = request.grid, request.block, request.shared_bytes
                self.launch(kernel, grid, block, arguments, shared_bytes, most_shared)
            except BaseException as failure:  # It cannot pass through C.
                self._failure = failure
            return self._failure is not None

        self._callbacks.append(launch)
        address = ctypes.cast(launch, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "launch_on_device").value = address

    def launch(self, kernel, grid, block, arguments, shared_bytes, most_shared=MOST_SHARED_BYTES):
        """`arguments` has the bytes of each parameter. This belongs within `call`."""
        grid, block, shared_bytes = tuple(grid), tuple(block), kernel.shared.size + shared_bytes
        fits = all(0 < size <= most for size, most in zip(grid, MOST_BLOCKS, strict=True))
        fits &= math.prod(block) in kernel.thread_counts and shared_bytes <= most_shared
        if not fits:
            raise Fault(f"a bad launch: {grid} blocks of {block} with {shared_bytes} shared bytes")
        parameters = bytearray()
        for (offset, _), argument in zip(kernel.parameters, arguments, strict=True):
            parameters = parameters.ljust(offset, b"\0") + argument
        tables = [(t.ctypes.data, t.ctypes.data + t.nbytes, False) for t in kernel.tables]
        lists = (
            numpy.frombuffer(kernel.code, numpy.int32).reshape(-1, machine.INSTRUCTION_WORDS),
            numpy.array(list(kernel.constants.items()), numpy.uint64),
            numpy.frombuffer(parameters, numpy.uint8),
            numpy.array(self._regions + tables, numpy.uint64),
        )
        skipped = 0 if self.last_blocks is None else max(math.prod(grid) - self.last_blocks, 0)
        launch = machine.Launch(
            *map(machine.List.of, lists),
            *(kernel.registers, shared_bytes, kernel.local.size, grid, block),
            *(skipped, self.reversed, self.error_seed, self.patience),
        )
        outcome = machine.Outcome()
        machine.library().run(launch, outcome)
        self.record.kernels.append(kernel.name)
        self.record.loads.append({size: n for size, n in enumerate(outcome.global_loads) if n})
        if outcome.fault:
            line = " ".join(kernel.lines[outcome.instruction].split())
            raise Fault(
                f"{outcome.fault.decode()}, at `{line}` (instruction {outcome.instruction}) "
                f"in thread {outcome.thread} of block {outcome.block} of {kernel.name}"
            )


DEVICE = Device()  # There is one, as the machine's memory is the process's.
