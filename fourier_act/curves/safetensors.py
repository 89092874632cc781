"""Reads some entries of a safetensors file: a header's length, the header in JSON, the numbers."""

import math
import os
from collections.abc import Callable
from io import BufferedReader
from typing import Any

import torch
from torch import Tensor

from fourier_act.curves.limits import MAX_BYTES, MEBIBYTE, brief, parse_json

_LENGTH = 8  # bytes
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_safetensors(start: bytes) -> bool:
    """No text has the zeros with which the length ends."""
    return start[_LENGTH - 4 : _LENGTH + 1] == b"\0\0\0\0{"


def read_entries(file: BufferedReader, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_LENGTH), "little")
    if length > min(size - _LENGTH, MAX_BYTES):
        raise ValueError("it is a damaged safetensors file: its header is too long")
    header, entries, left = parse_json(file.read(length)), {}, MAX_BYTES
    for key in filter(is_wanted, header):
        dtype, shape, start, end = _described(key, header[key], size - _LENGTH - length)
        if (left := left - (end - start)) < 0:
            raise ValueError(f"its curves pass the limit of {MAX_BYTES // MEBIBYTE} MiB")
        file.seek(_LENGTH + length + start)
        content = bytearray(file.read(end - start))
        entries[key] = torch.frombuffer(content, dtype=dtype).reshape(shape)
    return entries


def _described(key: str, entry: Any, size: int) -> tuple[torch.dtype, list[int], int, int]:
    try:
        dtype, shape, (start, end) = _DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        are_counts = all(type(each) is int and each >= 0 for each in (*shape, start, end))
        if are_counts and start < end <= size and end - start == math.prod(shape) * dtype.itemsize:
            return dtype, shape, start, end
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"its entry {brief(key)} is damaged, or holds no floating-point numbers")
