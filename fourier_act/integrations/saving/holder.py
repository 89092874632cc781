"""The holder of a curve and of each adapter's copy. It imports PEFT, so import it only on need."""

from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from fourier_act.modules.fourier import FourierActivation


class CurveHolder(ModulesToSaveWrapper):
    """Pickled models name this class."""

    def forward(self, x: Tensor, *args: Any, **options: Any) -> Any:
        """PEFT mixes adapters in one batch only for a few kinds of layer."""
        names = options.pop("adapter_names", None)
        # Some releases also disable a holder for which the active adapter has no curve.
        if names is None or (self.disable_adapters and self.active_adapters):
            return super().forward(x, *args, **options)  # type: ignore[no-untyped-call]
        if len(names) != len(x):
            raise ValueError(
                f"adapter_names has {len(names)} names, and an activation got {len(x)} rows. This "
                "model regroups its tokens, as experts do: run each adapter in a batch of its own"
            )
        result = torch.empty_like(x)
        for name in dict.fromkeys(names):
            rows = [row for row, each in enumerate(names) if each == name]
            has_its_own = name in self.modules_to_save
            curve = self.modules_to_save[name] if has_its_own else self.original_module
            result[rows] = curve(x[rows], *args, **options)
        return result

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        """Without a fixed omega. It is no tensor, and transformers would assign it as one."""
        keys: dict[str, str] = super().adapter_state_dict_load_map(adapter_name)  # type: ignore[no-untyped-call]
        fixed = self._fixed_omegas()
        return {key: stored for key, stored in keys.items() if key not in fixed}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Such an omega goes to the adapter whose other entries are here."""
        for key in self._fixed_omegas():
            entry = state_dict.pop(prefix + key, None)
            for name in () if entry is None else self.modules_to_save:
                inner = f"{prefix}modules_to_save.{name}."
                if any(each.startswith(inner) for each in state_dict):
                    state_dict[inner + key] = entry
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _fixed_omegas(self) -> list[str]:
        return [
            f"{path}.omega".lstrip(".")
            for path, module in self.original_module.named_modules()
            if isinstance(module, FourierActivation) and not module.learn_omega
        ]

    def check_set_adapter(self, adapter_name: str | list[str]) -> str | None:
        """PEFT refuses an empty list, and passes one itself once every adapter is deleted."""
        return super().check_set_adapter(adapter_name) if adapter_name else None

    def enable_adapters(self, enabled: bool) -> None:
        """Some releases make the base model's curve train while the adapters are off."""
        super().enable_adapters(enabled)
        self.original_module.requires_grad_(False)
