"""Where an activation's training began."""

import torch
from torch import nn

from fourier_act.modules.base import Activation
from fourier_act.ops.distributed import full_value, is_distributed

REMEMBERED = "_remembered_start"


def remember_start(module: nn.Module) -> None:
    """For a module that begins with other values than its constructor's, such as a fitted one.

    They follow it through copies and pickles, and are no part of its state dict.
    """
    parameters = dict(module.named_parameters())
    if not any(each.is_meta for each in parameters.values()):
        values = {name: full_value(each.detach()).tolist() for name, each in parameters.items()}
        vars(module)[REMEMBERED] = values


def mark_as_activation(module: nn.Module) -> None:
    """For another library's module: if it has parameters, they are listed and drawn from now on."""
    parameters = list(module.parameters())
    if parameters and REMEMBERED not in vars(module):
        vars(module)[REMEMBERED] = {}
        if not any(map(is_distributed, parameters)):  # which only all ranks together can read
            remember_start(module)


@torch.no_grad()
def return_to_start(module: nn.Module) -> bool:
    """Whether the start is known. Parts of the module whose start is not are left as they are."""
    if remembered := vars(module).get(REMEMBERED):
        state = module.state_dict(keep_vars=True)
        if remembered.keys() <= state.keys():
            for name, values in remembered.items():
                state[name].copy_(state[name].new_tensor(values))
            return True
    if not isinstance(module, Activation | nn.PReLU):
        return False
    module.reset_parameters()
    for child in module.children():
        return_to_start(child)
    return True
