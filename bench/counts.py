"""What a step asks of a device, counted. Unlike a CPU's times, these carry over to a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.case import Case, Contender

# These launch nothing, although they are not marked as views.
_FREE = ("empty", "_unsafe_view", "lift_fresh")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "linear")


class _Counter(TorchDispatchMode):
    operators = traffic = multiplications = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        if not (operator.is_view or any(word in name for word in _FREE)):
            tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
            self.operators += 1
            self.traffic += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
            if name in _PRODUCTS:
                left = args[1] if name.startswith("addmm") else args[0]
                self.multiplications += result.numel() * left.shape[-1]
        return result


def of_step(case: Case, contender: Contender) -> tuple[int, int, int]:
    """The operators, the bytes of their operands and results, and the products' multiplications."""
    with contender.running(), _Counter() as counter:
        output = contender.call(*case.inputs_for(contender))
        if torch.is_grad_enabled():
            output.backward(case.upstream)
    case.clear_gradients(contender)
    return counter.operators, counter.traffic, counter.multiplications
