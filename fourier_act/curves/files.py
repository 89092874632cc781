"""Curve files: JSON with the keys K, w, a0, a and b. PyTorch checkpoints are read too."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch

from fourier_act.atomic import FilePath, write_atomically
from fourier_act.contract.arguments import checked_integer
from fourier_act.curves.checkpoints import find_curve
from fourier_act.curves.curve import Curve, checked_omega, join, single_number

_KEYS = ("K", "w", "a0", "a", "b")
# What the five keys cannot say goes under one of our own, which no other writer's can clash with.
_OUR_KEY = "fourier_act"
# How torch.save's files start: a zip archive, or in its old format a pickle.
_CHECKPOINT_STARTS = (b"PK", b"\x80")


def read_curve(path: FilePath, name: str | None = None) -> Curve:
    with Path(path).open("rb") as file:
        try:
            if file.peek(2).startswith(_CHECKPOINT_STARTS):
                return find_curve(_read_checkpoint(file), name)
            if name is not None:
                raise ValueError("name= chooses a module of a checkpoint, and this is not one")
            return _from_json(file.read())
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot load a curve from {path}: {error}") from error


def _read_checkpoint(file: Any) -> object:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            "it is damaged, or holds objects other than tensors and plain values, "
            "which are not safe to load"
        ) from error
    except Exception as error:  # A damaged archive raises errors of many types.
        raise ValueError(f"it is not a readable PyTorch checkpoint ({error!r})") from error


def _from_json(content: bytes) -> Curve:
    try:
        fields = json.loads(content, object_pairs_hook=_without_conflicts)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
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
            raise ValueError(f"{key} is given twice, as {value} and as {fields[key]}")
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
    write_atomically(path, (json.dumps(fields, indent=2) + "\n").encode())
