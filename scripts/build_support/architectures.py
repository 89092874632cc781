"""From TORCH_CUDA_ARCH_LIST to nvcc's -gencode flags."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

# Each name means what it does to PyTorch's own extension builder.
FAMILIES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
# With no GPU to ask: A100, L4 and RTX 30 and 40; H100; B200 and B300; RTX 50. For any newer one
# the driver compiles the PTX, which stalls the first call of each dtype for many seconds.
USUAL = (80, 90, 100, 120)
_ENTRY = re.compile(r"(?:sm_)?([1-9][0-9]?)\.?([0-9])([af]?)(\+ptx)?")


class Architecture(NamedTuple):
    number: int  # 86 for compute capability 8.6
    variant: str = ""  # the "a" of 9.0a
    ptx: bool = False  # Also embed PTX, which the driver compiles for newer GPUs.


def parse(text: str) -> list[Architecture]:
    """The architectures of a list such as "8.0;8.6 9.0a+PTX" or "Ampere"."""
    architectures = []
    for word in re.findall(r"""[^\s;,"']+""", text):
        for entry in FAMILIES.get(word.lower(), word).lower().split():
            match = _ENTRY.fullmatch(entry)
            # A bare "10" would otherwise be read as 1.0.
            if not match or (number := int(match[1] + match[2])) < 30:
                raise ValueError(
                    "TORCH_CUDA_ARCH_LIST must be native, or list compute capabilities or "
                    f'families, as in "8.0;9.0+PTX" or "Hopper"; got {word!r}'
                )
            architectures.append(Architecture(number, match[3], bool(match[4])))
    return architectures


def usual_flags(known: Collection[int]) -> list[str]:
    """All come from the PTX of the oldest, since making PTX is most of nvcc's work."""
    numbers = [number for number in USUAL if number in known]
    codes = [f"sm_{number}" for number in numbers] + [f"compute_{n}" for n in numbers[:1]]
    return [f"-gencode=arch=compute_{numbers[0]},code={code}" for code in codes]


def gencode_flags(wanted: Iterable[Architecture], known: Collection[int]) -> list[str]:
    """The flags for an nvcc that compiles for the `known` numbers.

    A GPU that it does not know gets the PTX of the nearest older one; with none, it is left out.
    """
    flags = []
    for number, variant, ptx in wanted:
        if number not in known:
            older = [other for other in known if other < number]
            if not older:
                continue
            number, variant, ptx = max(older), "", True
        for kind in ("sm", "compute") if ptx else ("sm",):
            flags.append(f"-gencode=arch=compute_{number}{variant},code={kind}_{number}{variant}")
    return list(dict.fromkeys(flags))
