"""Every activation as a function."""

from fourier_act.modules.fourier import fourier as fourier
from fourier_act.modules.functions import *  # noqa: F403
from fourier_act.modules.gate import gated as gated
from fourier_act.modules.maxout import maxout as maxout
from fourier_act.modules.rational import raf as raf
from fourier_act.modules.sine import sine as sine
