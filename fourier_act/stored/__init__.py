"""The names that pickles hold. Those of earlier releases lead to where their contents are now."""

import importlib
import sys

from fourier_act.fuser import fused_view as fused_view
from fourier_act.integrations.methods.patched import patched_module as patched_module
from fourier_act.stored.traced import activate as activate

_FUSION = "fourier_act.integrations.fusion"
MOVED = {
    # In a model that torch.fx traced, with release 0.1.
    "fourier_act.core.op": "fourier_act.contract.op",
    "fourier_act.core.router": "fourier_act.stored.traced",
    # In a module that `fuse` of release 0.2 gave.
    "fourier_act.modules.fuse.module": __name__,
    # In a model that release 0.1 patched, and then in one of 0.2.
    **dict.fromkeys(
        [f"{_FUSION}.{name}" for name in ("plans", "methods", "analysis", "equivalents")],
        "fourier_act.stored.patched",
    ),
}

sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
