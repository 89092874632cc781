"""Modules that older pickles name, and where their contents are now."""

import importlib
import sys

MOVED = {
    # In a model that torch.fx traced, with release 0.1.
    "fourier_act.core.op": "fourier_act.contract.op",
    "fourier_act.core.router": "fourier_act.ops.router",
    # In a model that release 0.1 patched.
    "fourier_act.integrations.fusion.plans": "fourier_act.integrations.fusion.migration",
}

sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
