"""Holds a fused backend's two functions to the reference backend's."""

import torch

import fourier_act as fa
from fourier_act import backends
from fourier_act.contract.op import Wanted


def assert_close(name, found, exact, error):
    """One ulp of the dtype, beside the arithmetic's `error` on the scale of the largest result."""
    assert (found is None) == (exact is None), name
    if found is not None:
        torch.testing.assert_close(
            found.to(exact.device),
            exact,
            rtol=torch.finfo(found.dtype).eps,
            atol=error * (1 + exact.nan_to_num(0, 0, 0).abs().max().item()),
            equal_nan=True,
            msg=lambda text: f"{name}: {text}",
        )


def results(backend, *operands):
    """The output and every gradient, for the arguments of `backward`."""
    return {"output": backend.forward(*operands[:5]), **backend.backward(*operands)._asdict()}


def assert_matches_reference(found, operands, error):
    with fa.use_backend("reference"):
        exact = results(backends.load("reference", operands[1].device), *operands)
    for name in ("output", *Wanted._fields):
        assert_close(name, found[name], exact[name], error)
