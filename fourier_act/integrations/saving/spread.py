"""A shared curve that a `device_map` has spread over devices. Its copies run, and do not train."""

import uuid
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

_ATTRIBUTE = "_spread"


@unserializable_hook  # type: ignore[untyped-decorator]
def _refuse(gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        "this model's shared curve has a copy on each device, and they would train apart. Load it "
        'on one device, or give each block its own curve: fourier_act.patch(model, "fourier", '
        "share=False)"
    )


class _Guard:
    """A tensor's hooks are not copied or pickled with it, so this sets them again."""

    def __init__(self, curve: str, parameters: list[nn.Parameter]) -> None:
        self.curve, self.parameters, self.handles = curve, parameters, []
        for parameter in parameters:
            trains = parameter.requires_grad
            self.handles.append(parameter.requires_grad_().register_hook(_refuse))  # type: ignore[no-untyped-call]
            parameter.requires_grad_(trains)

    def __reduce__(self) -> Any:
        return _Guard, (self.curve, self.parameters if self.handles else [])


def mark_as_spread(copies: Iterable[nn.Module]) -> None:
    curve = uuid.uuid4().hex
    for each in copies:
        vars(each)[_ATTRIBUTE] = _Guard(curve, list(each.parameters()))


def spread_curve(module: Any) -> str | None:
    """The same for all the copies of one curve, and None for any other activation."""
    guard: _Guard | None = getattr(module, "__dict__", {}).get(_ATTRIBUTE)
    return guard.curve if guard else None


def release(module: nn.Module) -> None:
    """Make a copy a curve of its own."""
    guard = vars(module).pop(_ATTRIBUTE, None)
    while guard and guard.handles:
        guard.handles.pop().remove()
