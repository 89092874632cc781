"""How torch.func sees a fixed omega, which is a Python number so that no call waits for a GPU.

It takes two buffers, which hold no data and are in no state dict. "omega" is None, and gives
`functional_call` a place for a state dict's entry. The other is named after the number, so that
`stack_module_state` fails on curves whose omegas differ. It reads only its first model's buffers,
so an omega of 1 needs that one too.
"""

import torch
from torch import Tensor, distributed, nn

from fourier_act.contract import private
from fourier_act.ops.dispatch import in_memory

_MARK = "_fixed_omega_is_"
_AS_A_NAME = str.maketrans(".-+", "_mp")


def declare(module: nn.Module, omega: float, device: torch.device) -> None:
    """Give the module both buffers, in place of any for another omega."""
    buffers = private.buffers(module)
    buffers["omega"] = None  # register_buffer would refuse the name of an attribute
    marks = [name for name in buffers if name.startswith(_MARK)]
    for name in marks:
        delattr(module, name)
    # For any buffer DDP adds a broadcast to each step, which hangs a rank that evaluates alone.
    if marks or not (distributed.is_available() and distributed.is_initialized()):
        # No checkpoint would ever bring it back from the meta device.
        mark = torch.empty(
            0, dtype=torch.float32, device="cpu" if device.type == "meta" else device
        )
        module.register_buffer(_MARK + str(omega).translate(_AS_A_NAME), mark, persistent=False)


def usable(given: Tensor, coefficients: Tensor) -> float | Tensor:
    """The omega that `functional_call` has brought. A state dict has it on the CPU, in float64."""
    if given.is_cpu and not given.requires_grad and in_memory(given) and not private.transforming():
        return given.item()  # which gives the module's own bits
    return given.to(coefficients, non_blocking=given.is_cpu)
