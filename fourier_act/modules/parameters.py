"""A model's activation parameters."""

from torch import nn

from fourier_act.modules.base import Activation
from fourier_act.modules.maxout import Maxout


def activation_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Each parameter of the model's activations, once: for counts and optimiser groups."""
    activations = [each for each in model.modules() if isinstance(each, Activation | Maxout)]
    return list(dict.fromkeys(p for activation in activations for p in activation.parameters()))
