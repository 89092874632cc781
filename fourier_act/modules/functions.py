"""A function for each definition. Type checkers read functions.pyi, which the build generates."""

from fourier_act.catalogue import CATALOGUE
from fourier_act.modules.generated import make_function

globals().update({name: make_function(definition) for name, definition in CATALOGUE.items()})
__all__ = list(CATALOGUE)
