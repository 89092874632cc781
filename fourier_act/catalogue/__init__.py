"""The fixed-form activations, and the small language that they are written in.

This package imports only the standard library, so the build can read it without torch.
"""

from fourier_act.catalogue import definitions
from fourier_act.catalogue import variants as variants
from fourier_act.catalogue.definition import Definition

CATALOGUE: dict[str, Definition] = {
    name: value for name, value in vars(definitions).items() if isinstance(value, Definition)
}
