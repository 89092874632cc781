"""Curve files: JSON with the keys K, w, a0, a and b. Checkpoints are read too.

A residual curve has them one level down, beside its base, where no reader of a plain series looks.
"""

import json
import pickle
import zipfile
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch

from fourier_act.atomic import FilePath, write_atomically
from fourier_act.contract.arguments import checked_integer
from fourier_act.curves import folders
from fourier_act.curves.checkpoints import find_curves, may_be_a_curves
from fourier_act.curves.curve import Base, Curve, checked_omega, join, single_number
from fourier_act.curves.limits import MAX_BYTES, MEBIBYTE, brief, parse_json, read_at_most
from fourier_act.curves.safetensors import is_safetensors, read_entries

_KEYS = ("K", "w", "a0", "a", "b")
# What the five keys cannot say goes under one of our own, which no other writer's can clash with.
_OUR_KEY = "fourier_act"
_BASE, _RESIDUAL = "base", "residual"
# How torch.save's files start: a zip archive, or in its old format the pickle of one number.
_ARCHIVE = b"PK"
_OLD_FORMAT = tuple(pickle.dumps(0x1950A86A20F9469CFC6C, each) for each in (2, 3, 4, 5))
_LIMIT = f"the limit of {MAX_BYTES // MEBIBYTE} MiB"


def read_curve(path: FilePath, name: str | None = None) -> Curve:
    """The curve of the module `name`, or the only curve."""
    curves = read_curves(path, name)
    if len(curves) > 1:
        raise ValueError(
            f"cannot load a curve from {path}: it holds different curves; "
            f"choose one with name=, from {brief(list(curves))}"
        )
    return next(iter(curves.values()))


def read_curves(path: FilePath, name: str | None = None) -> dict[str, Curve]:
    """The different curves in a file or a saved model's folder, by the names of their modules."""
    try:
        files = folders.weight_files(Path(path)) if Path(path).is_dir() else [Path(path)]
        with files[0].open("rb") as file:
            if not _is_checkpoint(file.peek()):
                if name is not None:
                    raise ValueError("name= chooses a module of a checkpoint, and this is not one")
                return {"": _from_json(read_at_most(file))}
            checkpoint = _read_checkpoint(file)
        for shard in files[1:]:
            with shard.open("rb") as file:
                checkpoint = {**checkpoint, **_read_checkpoint(file)}
        recipes = folders.recipes_beside(files[0])
        return find_curves(checkpoint, name, partial(folders.as_recorded, recipes))
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load a curve from {path}: {error}") from error


def _is_checkpoint(start: bytes) -> bool:
    return is_safetensors(start) or start.startswith((_ARCHIVE, *_OLD_FORMAT))


def _read_checkpoint(file: BufferedReader) -> Any:
    if is_safetensors(file.peek()):
        return read_entries(file, may_be_a_curves)
    # Of a large checkpoint, mapping reads only the tensors that are used.
    mapped = file.peek().startswith(_ARCHIVE) and _is_large(file)
    try:
        source = file.name if mapped else file
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is damaged, or holds objects other than tensors and plain values, "
            "which are not safe to load"
        ) from error
    except Exception as error:  # A damaged archive raises errors of many types.
        raise _unreadable(error) from error


def _is_large(file: BufferedReader) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError) as error:
        raise _unreadable(error) from error
    file.seek(0)
    large = sum(entry.file_size for entry in entries) > MAX_BYTES
    if large and any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise ValueError(f"it is a compressed archive that unpacks to more than {_LIMIT}")
    return large


def _unreadable(error: Exception) -> ValueError:
    return ValueError(f"it is not a readable PyTorch checkpoint ({error!r})")


def _from_json(content: bytes) -> Curve:
    fields = parse_json(content, _without_conflicts)
    # A plain series may have any other keys.
    if isinstance(fields, dict) and _RESIDUAL in fields and not fields.keys() >= set(_KEYS):
        return replace(_series(fields[_RESIDUAL]), base=_base(fields.get(_BASE)))
    return _series(fields)


def _base(fields: object) -> Base:
    if isinstance(fields, dict):
        if isinstance(fields.get("class"), str):
            return Base(fields["class"], None)
        name, arguments = fields.get("name"), fields.get("arguments", {})
        if isinstance(name, str) and isinstance(arguments, dict):
            return Base(name, {key: single_number(key, each) for key, each in arguments.items()})
    raise ValueError(
        f"{_BASE} must be an object with a name and its arguments, or with a class, "
        f"got {brief(fields)}"
    )


def _series(fields: object) -> Curve:
    keys = ", ".join(_KEYS)
    if not isinstance(fields, dict):
        raise ValueError(f"it must be a JSON object with the keys {keys}")
    if missing := [key for key in _KEYS if key not in fields]:
        raise ValueError(f"it lacks {', '.join(missing)}; a curve has the keys {keys}")
    ours = fields.get(_OUR_KEY, {})
    if not isinstance(ours, dict) or ours.get("dtype", "float32") not in ("float32", "float64"):
        raise ValueError(f"{_OUR_KEY} must be an object whose dtype is float32 or float64")
    curve = Curve(
        join(fields["a0"], fields["a"], fields["b"], keep_row="axis" in ours),
        checked_omega(single_number("w", fields["w"]), "w"),
        checked_integer("axis", ours.get("axis", -1)),
        ours.get("dtype") == "float64",
    )
    if single_number("K", fields["K"]) != curve.harmonics:
        raise ValueError(f"K is {fields['K']}, but a and b hold {curve.harmonics} harmonics")
    return curve


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs:
        if key in _KEYS and value is not fields[key] and value != fields[key]:
            raise ValueError(f"{key} is given twice, as {brief(value)} and as {brief(fields[key])}")
    return fields


def write_curve(path: FilePath, curve: Curve) -> None:
    fields: dict[str, Any] = {
        "K": curve.harmonics,
        "w": curve.omega,
        "a0": curve.coefficients[..., 0].tolist(),
        "a": curve.coefficients[..., 1 : curve.harmonics + 1].tolist(),
        "b": curve.coefficients[..., curve.harmonics + 1 :].tolist(),
    }
    if curve.channels is not None:
        fields[_OUR_KEY] = {"axis": curve.axis}
    if curve.double:
        fields.setdefault(_OUR_KEY, {})["dtype"] = "float64"
    if curve.base is not None:
        name, arguments = curve.base
        base = {"class": name} if arguments is None else {"name": name, "arguments": arguments}
        fields = {_BASE: base, _RESIDUAL: fields}
    content = (json.dumps(fields, indent=2) + "\n").encode()
    if len(content) > MAX_BYTES:
        raise ValueError(
            f"cannot save the curve to {path}: it would pass {_LIMIT}; save the state_dict instead"
        )
    write_atomically(path, content)
