"""The machine's library, and the structures of machine/program.h."""

import ctypes
import itertools
from ctypes import c_char_p, c_uint64, c_void_p
from functools import cache

from ptx import build

FLAGS = [
    *("-march=native", "-ftree-vectorize", "-fvect-cost-model=dynamic"),
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]
MODIFIERS, MOST_OUTPUTS, MOST_INPUTS, MOST_OFFSETS = 12, 4, 6, 2
INSTRUCTION_WORDS = MODIFIERS + 2 + (1 + MOST_OUTPUTS) + (1 + MOST_INPUTS) + MOST_OFFSETS


def encode(modifiers, guard, outputs, inputs, offsets):
    """The 32-bit words of an Instruction."""
    return [
        *modifiers,
        *guard,
        len(outputs),
        *outputs + [0] * (MOST_OUTPUTS - len(outputs)),
        len(inputs),
        *inputs + [0] * (MOST_INPUTS - len(inputs)),
        *offsets + [0] * (MOST_OFFSETS - len(offsets)),
    ]


class List(ctypes.Structure):
    _fields_ = [("items", c_void_p), ("size", c_uint64)]

    @classmethod
    def of(cls, rows):
        """The rows of an array, which must outlive it."""
        return cls(rows.ctypes.data, len(rows))


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, List) for name in ("code", "constants", "parameters", "regions")),
        *((name, c_uint64) for name in ("registers", "shared_bytes", "local_bytes")),
        *((name, c_uint64 * 3) for name in ("grid", "block")),
        *((name, c_uint64) for name in ("first_block", "reversed", "error_seed", "patience")),
    ]


class Outcome(ctypes.Structure):
    _fields_ = [
        ("fault", c_char_p),
        *((name, c_uint64) for name in ("instruction", "block", "thread")),
        ("global_loads", c_uint64 * 17),
    ]


@cache
def library():
    folder = build.HERE / "machine"
    path = build.shared_library("machine.so", [*FLAGS, folder / "machine.cpp"], folder.iterdir())
    loaded = ctypes.CDLL(str(path))
    loaded.operation_name.argtypes, loaded.operation_name.restype = [c_uint64], c_char_p
    loaded.bytes_written.argtypes, loaded.bytes_written.restype = [c_uint64] * 2, c_uint64
    loaded.run.argtypes = [ctypes.POINTER(Launch), ctypes.POINTER(Outcome)]
    return loaded


@cache
def operations():
    """The number of each operation, by its name."""
    names = itertools.takewhile(bool, map(library().operation_name, itertools.count()))
    return {name.decode(): index for index, name in enumerate(names)}
