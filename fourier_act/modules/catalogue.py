"""A class for each definition. Type checkers read catalogue.pyi, which the build generates."""

from fourier_act.catalogue import CATALOGUE
from fourier_act.modules import namesakes
from fourier_act.modules.generated import make_class

_classes = {
    definition.class_name: getattr(namesakes, definition.class_name, None) or make_class(definition)
    for definition in CATALOGUE.values()
}
globals().update(_classes)
__all__ = list(_classes)
