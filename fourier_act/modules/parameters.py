"""A model's activation parameters."""

from collections.abc import Callable, Iterator

from torch import nn

from fourier_act.contract import private
from fourier_act.modules.adapted import is_adapted, live_module
from fourier_act.modules.base import Activation
from fourier_act.modules.layers import TracedActivation
from fourier_act.modules.maxout import Maxout
from fourier_act.modules.start import REMEMBERED


def is_ours(layer: object) -> bool:
    """Whether it is one of this library's activations."""
    return isinstance(layer, Activation | Maxout)


def activation_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Each parameter of the model's activations, once: for counts and optimiser groups.

    Where a PEFT adapter has its own copy of an activation, only the one that runs counts.
    """
    activations = live_modules(model, is_activation)
    return list(dict.fromkeys(p for each in activations for p in each.parameters()))


def is_activation(module: nn.Module) -> bool:
    """Whether it is ours, or one that `fuse` or `patch` has found to be an activation."""
    return is_ours(module) or isinstance(module, TracedActivation) or REMEMBERED in vars(module)


def live_modules(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The outermost wanted ones, once for each place that holds them."""
    if wanted(module):
        yield module
        return
    children = [live_module(module)] if is_adapted(module) else private.children(module).values()
    for child in children:
        if child is not None:
            yield from live_modules(child, wanted)
