"""The curves that Arun Prakash A's ViTs learned on ImageNet-1K, by the name of each preset."""

from fourier_act.curves.curve import Curve, join

DEFAULT = "vit-3m"
PUBLISHED = {
    # Seed 1, from github.com/Arunprakash-A/FAct, under the MIT licence.
    "vit-3m": Curve(
        join(
            a0=0.21817652881145477,
            a=[0.11933743208646774, -0.42374375462532043],
            b=[0.8315256237983704, -0.5918471813201904],
        ),
        omega=1.0,
    ),
    # These are known only to the four decimals of the author's post of 2026-11-07.
    "vit-22m": Curve(join(a0=0.1946, a=[-0.0287, -0.2574], b=[1.0493, -0.7560]), omega=1.0),
    "vit-304m": Curve(join(a0=0.0318, a=[0.0949, -0.1500], b=[0.6452, -0.4169]), omega=1.0),
}
