"""Patching existing models, and saving and loading them. No model library is imported here."""

from fourier_act.integrations.patching import patch, unpatch
from fourier_act.integrations.patching.report import PatchReport
from fourier_act.integrations.saving.loaders import (
    add_to_adapter,
    from_pretrained,
    load_adapter,
    register_with_transformers,
)

__all__ = [
    "PatchReport",
    "add_to_adapter",
    "from_pretrained",
    "load_adapter",
    "patch",
    "register_with_transformers",
    "unpatch",
]
