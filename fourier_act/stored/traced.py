"""The router that a graph of release 0.1 calls, which torch.fx traced."""

from torch import Tensor

from fourier_act.catalogue.definition import FUNCTORS, NOISY
from fourier_act.contract import private
from fourier_act.contract.op import Op
from fourier_act.ops import proxies, router

_RENAMED: dict[str, str] = {}


def activate(op: Op, x: Tensor, table: Tensor | None = None, up: Tensor | None = None) -> Tensor:
    """The router, for a graph of release 0.1, in which a user's activation has another name."""
    if not op.functor.startswith("user_"):
        return router.activate(op, x, table, up)
    if proxies.is_proxy(x):  # Loading traces it again, maybe before the activation is defined.
        return proxies.record(activate, op, x, table, up)
    return router.activate(op._replace(functor=_present_name(op.functor)), x, table, up)


@private.constant_result
def _present_name(stored: str) -> str:
    from fourier_act.codegen.released import names_in_first_release

    if stored in _RENAMED:
        return _RENAMED[stored]
    for functor in list(FUNCTORS.values()):
        if functor.definition.built_in or functor.noisy != stored.endswith(NOISY):
            continue
        if stored.removesuffix(NOISY) in names_in_first_release(functor.definition):
            return _RENAMED.setdefault(stored, functor.name)
    raise ValueError(
        f"this traced model calls an activation of your own, {stored}, which is not defined. "
        "Import the module that defines it, with the formula that it had when the model was saved"
    )
