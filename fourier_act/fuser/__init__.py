"""`fourier_act.fuse`: an elementwise module in plain PyTorch, on the kernels.

The module's own forward runs at every call, on a stand-in for x that only records what is done to
it. So it reads its flags and numbers afresh, and does its work on parameters for real. What was
recorded is looked up among the formulas that have been checked, and runs as one kernel.
"""

from fourier_act.fuser.errors import CannotFuse
from fourier_act.fuser.examining import Findings, examine
from fourier_act.fuser.module import Fused, fuse, fused_view, original_of
from fourier_act.fuser.running import run_fused

__all__ = [
    "CannotFuse",
    "Findings",
    "Fused",
    "examine",
    "fuse",
    "fused_view",
    "original_of",
    "run_fused",
]
