"""torch.fx's proxies, which have no shape or dtype to check. A call on one is recorded whole."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function


def is_proxy(value: object) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "__torch_function__")


def record(function: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """The call as one node of the graph. At least one of `arguments` is a proxy."""
    proxies = [each for each in arguments if is_proxy(each)]
    node: Tensor = handle_torch_function(function, proxies, *arguments, **keywords)
    return node
