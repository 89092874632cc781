"""`patch`: fused or new activations for a model that already exists."""

from typing import Any

from torch import nn

from fourier_act.config.selection import select
from fourier_act.contract.arguments import checked_flag
from fourier_act.integrations.patching.equivalents import swap_in_equivalents
from fourier_act.integrations.patching.replacing import replace_activations
from fourier_act.integrations.patching.report import PatchReport
from fourier_act.modules.lookup import GLU_VARIANTS


def patch(
    model: nn.Module, activation: object = None, share: bool = True, **keys: Any
) -> PatchReport:
    """Change a timm, transformers or plain PyTorch model in place, and report what was done.

    Args:
        activation: None keeps the model's outputs, parameters and state dict keys, and fuses its
            MLPs. A name, a configuration or a module replaces the feed-forward activations.
        share: Whether all blocks get one instance of fourier, raf or the given module. Other
            names always give each block its own.
        keys: Those of `ffn_activation_config`. Unless they say otherwise, fourier and raf start
            as a fit to the activation that they replace.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    share = checked_flag("share", share)
    if keys and (activation is None or isinstance(activation, nn.Module)):
        raise ValueError(f"{', '.join(keys)} can only be given with the name of an activation")
    if activation is None:
        return swap_in_equivalents(model)
    if isinstance(activation, nn.Module):
        return replace_activations(model, activation, share)
    if callable(activation):
        raise TypeError(f"activation must be a name, a config or an instance, got {activation!r}")
    wanted = select(activation, keys)
    if wanted.name in GLU_VARIANTS:
        raise ValueError(
            f"activation must be elementwise: {wanted.name} is a block with weights of its own"
        )
    return replace_activations(model, wanted, share and wanted.name in ("fourier", "raf"))
