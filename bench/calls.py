"""Calls of the GPU kernels, with no module or autograd around them, to compile, profile or test."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fourier_act.catalogue.definition import FUNCTORS
from fourier_act.contract.formulas import needs_seed, signature
from fourier_act.contract.op import (
    COMPUTE_DTYPE,
    INTERLEAVED,
    MAXOUT,
    ROWS_CENTERED,
    ROWS_SCALED,
    Op,
    Wanted,
)

TOKENS, WIDTH = 256 * 197, 768
FOURIER, RAF = Op("fourier", (2, 0), (1.0,)), Op("rational", (5, 4, 0))
RESIDUAL = Op("residual", (2, 0, 1), (1.0, 0.0))  # on GELU


class Operands(NamedTuple):
    """The arguments of a backend's `backward`. Its `forward` takes the first five."""

    op: Op
    x: Tensor
    table: Tensor | None
    up: Tensor | None
    seed: Tensor | None
    grad: Tensor
    wanted: Wanted


class Call(NamedTuple):
    op: Op
    shape: tuple[int, ...] = (TOKENS, WIDTH)
    per_channel: bool = False
    gated: bool = False  # x and up are the halves of one projection
    block: bool = False  # backward also gives the value and the column sums

    def operands(self, dtype: torch.dtype, device: torch.device | str) -> Operands:
        op, shape, per_channel, gated, block = self
        width, up = signature(op).width, None
        with torch.device(device):
            x = torch.empty(*shape[:-1], (1 + gated) * shape[-1], dtype=dtype)
            grad = torch.empty(shape[::2] if op.functor == MAXOUT else shape, dtype=dtype)
            rows = (shape[op.axis],) if per_channel else ()
            table = torch.empty(*rows, width, dtype=COMPUTE_DTYPE[dtype])
            seed = torch.empty((), dtype=torch.int64)
        if not x.is_meta:
            x.normal_(), grad.normal_(), table.uniform_(0.3, 0.8), seed.random_()
        if gated and not op.packed:
            x, up = x.chunk(2, -1)
        separate = up is not None
        wanted = Wanted(True, width > 0, separate, block, block, block and separate)
        return Operands(
            op, x, table if width else None, up, seed if needs_seed(op) else None, grad, wanted
        )


def activations() -> dict[str, Call]:
    """Each at its defaults, learnable ones per channel too, and the usual gates."""
    calls = {"fourier": Call(FOURIER), "fourier-channels": Call(FOURIER, per_channel=True)}
    for name, functor in sorted(FUNCTORS.items()):
        definition = functor.definition
        if not definition.built_in:
            continue
        constants = tuple(definition.arguments[key].default for key in definition.constants)
        rows = ROWS_CENTERED if definition.centering else 0
        calls[name] = Call(Op(name, constants=constants, rows=rows, centering=1.0))
        if functor.width:
            calls[f"{name}-channels"] = calls[name]._replace(per_channel=True)
    calls |= {"raf": Call(RAF), MAXOUT: Call(Op(MAXOUT), (TOKENS, 2, WIDTH))}
    for name in ("fourier", "gelu", "gelu_tanh", "relu", "silu"):
        calls[f"{name}-gated"] = calls[name]._replace(gated=True)
    return calls


def variants() -> dict[str, Call]:
    """With `activations`, these take each path through the skeletons."""
    longest, images = Op("fourier", (64, 1), (1.0,)), FOURIER._replace(axis=1)
    return {
        "fourier-dropout": Call(FOURIER._replace(dropout=0.1)),
        "fourier-block": Call(FOURIER._replace(dropout=0.1), block=True),
        "silu-gated-block": Call(Op("silu"), gated=True, block=True),
        "fourier-images": Call(images, (256, 64, 56, 56), per_channel=True),
        "fourier-unaligned": Call(images._replace(dropout=0.1), (512, 512, 7, 7), per_channel=True),
        "silu-gated-clamped": Call(Op("silu", clamp=(7.0, inf, 7.0, inf, 1.0)), gated=True),
        "silu-interleaved": Call(Op("silu", packed=INTERLEAVED), gated=True),
        "fourier-1-channels": Call(FOURIER._replace(sizes=(1, 0)), per_channel=True),
        "fourier-4-channels": Call(FOURIER._replace(sizes=(4, 0)), per_channel=True),
        "gelu-residual": Call(RESIDUAL),
        "gelu-residual-1-channels": Call(RESIDUAL._replace(sizes=(1, 0, 1)), per_channel=True),
        "fourier-64": Call(longest),
        "fourier-64-channels": Call(longest, per_channel=True),
        "raf-channels": Call(RAF, per_channel=True),
        "raf-16-16": Call(Op("rational", (16, 16, 2))),
        "raf-scaled": Call(RAF._replace(rows=ROWS_SCALED)),
        "raf-scaled-long": Call(RAF._replace(rows=ROWS_SCALED), (512, 50_000)),
        "raf-scaled-few": Call(RAF._replace(rows=ROWS_SCALED), (8, 2**20)),
    }
