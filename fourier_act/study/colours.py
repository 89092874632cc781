"""Each activation's colour, which depends on its label alone and so holds in every picture."""

import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

_USUAL = {
    "gelu": "tab:gray",
    "fourier": "tab:red",
    "frozen imagenet curve": "tab:blue",
    "silu": "tab:green",
    "relu": "tab:orange",
    "raf": "tab:purple",
    "swiglu": "tab:cyan",
    "geglu": "tab:olive",
    "mish": "tab:pink",
    "prelu": "tab:brown",
}
_OTHERS = (
    *("navy", "teal", "darkgoldenrod", "darkmagenta", "darkolivegreen", "deeppink", "maroon"),
    *("slateblue", "mediumaquamarine", "salmon", "yellowgreen", "black", "cornflowerblue"),
)
_DASHES = ("-", "--", "-.", (0, (1, 1)))


def colour(label: str) -> str:
    return _USUAL.get(label) or _OTHERS[zlib.crc32(ascii(label).encode()) % len(_OTHERS)]


def styles(labels: Iterable[str]) -> list[dict[str, Any]]:
    """For the lines of one picture. Those that share a colour differ in their dashes."""
    found = []
    uses: Counter[str] = Counter()
    for each in map(colour, labels):
        found.append({"color": each, "linestyle": _DASHES[uses[each] % len(_DASHES)]})
        uses[each] += 1
    return found
