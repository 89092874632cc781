"""`patch`: fused or new activations for a model that already exists."""

from typing import Any

from torch import nn

from fourier_act.config.selection import Selection, select
from fourier_act.contract.arguments import checked_flag
from fourier_act.fuser import Fused
from fourier_act.integrations.inspection.residuals import is_residual
from fourier_act.integrations.methods.patched import requests_of, set_requests
from fourier_act.integrations.patching.building import Wanted
from fourier_act.integrations.patching.choice import Choice, Patterns
from fourier_act.integrations.patching.plain import fuse_mlps
from fourier_act.integrations.patching.replacing import replace_activations
from fourier_act.integrations.patching.report import PatchReport
from fourier_act.integrations.saving.places import BUILT
from fourier_act.modules.lookup import GLU_VARIANTS
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.start import REMEMBERED
from fourier_act.modules.twins import twin_of


def patch(
    model: nn.Module,
    activation: object = None,
    share: bool = True,
    *,
    residual: bool = False,
    recompute: bool | None = None,
    targets: Patterns = None,
    exclude: Patterns = None,
    dry_run: bool = False,
    **keys: Any,
) -> PatchReport:
    """Change a transformers, timm, diffusers or plain PyTorch model in place, and report on it.

    Args:
        activation: None keeps the model's outputs, modules and state dict keys, and fuses its
            MLPs. A name, a configuration or a module replaces the feed-forward activations.
        share: Whether all blocks get one instance of fourier, raf or the given module. Other
            names, and per-channel curves, always give each block its own.
        residual: With "fourier", keeps each activation and adds a series that starts at zero, so
            that the model's outputs do not change. With a residual curve, adds that one's series.
        recompute: Whether the fused MLPs keep only their input for backward. By default they do
            if an earlier patch has asked for it.
        targets: Path globs or classes. Only what they match is patched, and an activation that
            they match by itself is patched whatever it is for.
        exclude: Path globs or classes, of activations or of modules around them, to leave alone.
        dry_run: Only report what would be done.
        keys: The named activation's arguments, each with its name in front, such as elu_alpha.
            `fourier-act list` prints them all. Those of the curves are:
            fourier_harmonics (K), fourier_omega, fourier_learn_omega, fourier_per_channel,
            fourier_trainable, fourier_base (a name to add the series to) and fourier_init;
            raf_degrees, raf_version, raf_groups, raf_input_scaling, raf_trainable and
            raf_approx_func. Without fourier_init or raf_approx_func, a curve starts as a fit
            to the activation that it replaces.
    """
    _check_model(model)
    share, residual = checked_flag("share", share), checked_flag("residual", residual)
    recompute = None if recompute is None else checked_flag("recompute", recompute)
    if checked_flag("dry_run", dry_run):
        model = _stand_in(model, activation)
    choice = Choice(model, targets, exclude)
    if keys and (activation is None or isinstance(activation, nn.Module)):
        raise ValueError(f"{', '.join(keys)} can only be given with the name of an activation")
    wanted = None if activation is None else _wanted(activation, keys)
    is_fourier = isinstance(wanted, Selection) and wanted.name == "fourier"
    if residual and not (is_fourier or is_residual(wanted)):
        raise ValueError(
            f'residual=True needs the activation "fourier" or a residual curve, got {activation!r}'
        )
    if wanted is None:
        return fuse_mlps(choice, recompute)
    return replace_activations(choice, wanted, share, residual, recompute, dry_run)


def _stand_in(model: nn.Module, given: object) -> nn.Module:
    """A twin for a dry run to patch. It has the model's own weights and activations of ours."""

    def is_shared(module: nn.Module) -> bool:
        return is_ours(module) or module is given

    return twin_of(model, keeps_hooks=True, keeps_patches=True, is_shared=is_shared)


def _wanted(activation: object, keys: dict[str, Any]) -> Wanted:
    if isinstance(activation, nn.Module):
        return activation
    if callable(activation):
        raise TypeError(f"activation must be a name, a config or an instance, got {activation!r}")
    wanted = select(activation, keys)
    if wanted.name in GLU_VARIANTS:
        raise ValueError(
            f"activation must be elementwise: {wanted.name} is a block with weights of its own"
        )
    return wanted


def unpatch(model: nn.Module) -> None:
    """Undo a patch that named no activation: each module runs its own code again."""
    _check_model(model)
    for path, module in model.named_modules():
        if BUILT in vars(module) or any(each.calls for each in requests_of(module).values()):
            raise ValueError(
                f"unpatch cannot bring back the activations that were replaced in "
                f"{path or type(model).__name__}: build or load the model again"
            )
    for module in model.modules():
        if requests_of(module):
            set_requests(module, {})
        if not (is_ours(module) or isinstance(module, Fused)):
            vars(module).pop(REMEMBERED, None)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
