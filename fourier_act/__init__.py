"""Fused activations for PyTorch, the learnable Fourier activation among them."""

import typing as _typing
from types import ModuleType as _ModuleType

from fourier_act import functional as functional
from fourier_act import stored as stored
from fourier_act.backends import BackendUnavailable as BackendUnavailable
from fourier_act.backends import backend_for as backend_for
from fourier_act.backends import use_backend as use_backend
from fourier_act.catalogue import primitives as primitives
from fourier_act.catalogue.definition import Constant as Constant
from fourier_act.catalogue.definition import Learnable as Learnable
from fourier_act.config import *
from fourier_act.contract.clamp import Clamp as Clamp
from fourier_act.fuser import CannotFuse as CannotFuse
from fourier_act.fuser import fuse as fuse
from fourier_act.integrations.distributed import *
from fourier_act.integrations.models import *
from fourier_act.modules.base import Activation as Activation
from fourier_act.modules.blocks import *
from fourier_act.modules.catalogue import *
from fourier_act.modules.custom import activation as activation
from fourier_act.modules.fourier import *
from fourier_act.modules.gate import SoftcappedSiLU as SoftcappedSiLU
from fourier_act.modules.maxout import *
from fourier_act.modules.parameters import activation_parameters as activation_parameters
from fourier_act.modules.rational import *
from fourier_act.modules.sine import *
from fourier_act.plotting import plot_curves as plot_curves

__version__ = "0.2.0"

if not _typing.TYPE_CHECKING:  # A type checker follows the imports, and could not read this list.
    __all__ = ["functional", "primitives"] + [
        name
        for name, value in sorted(globals().items())
        if not (name.startswith("_") or isinstance(value, _ModuleType))
    ]
