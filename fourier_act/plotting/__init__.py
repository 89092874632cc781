"""Pictures of a model's learned activations."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fourier_act.plotting.learned import find_learned
from fourier_act.plotting.preactivations import Batch, record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_curves(
    model: nn.Module, inputs: Batch | None = None, *, start: Mapping[str, Any] | None = None
) -> "Figure":
    """A figure of each learned activation beside its start, with a row for each kind.

    The model is left as it was, and pyplot is not involved: save the figure, or give it to a
    logger. Where the model is sharded, every rank has to call this.

    Args:
        inputs: A batch, to add where the activations' inputs fall. The model gets a tensor as its
            argument, a tuple as its arguments and a mapping as its keywords, in eval mode.
        start: A copy of the model's state dict from before training. Without it, an activation's
            start is the curve that it was built or patched with, whatever has been loaded since.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(inputs, Tensor | tuple | list | Mapping | None):
        raise TypeError(
            f"inputs must be a tensor, a tuple or a mapping, got {type(inputs).__name__}"
        )
    if not isinstance(start, Mapping | None):
        raise TypeError(f"start must be a state dict, got {type(start).__name__}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("plot_curves needs matplotlib: run pip install matplotlib")
    from fourier_act.plotting.figure import draw

    found = find_learned(model, start)
    if not found:
        raise ValueError(
            f"this {type(model).__name__} has no elementwise activation with parameters to draw; "
            'fourier_act.patch(model, "fourier", residual=True) gives it some'
        )
    return draw(list(found), None if inputs is None else record(model, inputs, found))
