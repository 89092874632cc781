"""The Fourier series. Sizes: (K, 1 if omega is the table's last column, else 0)."""

from collections.abc import Sequence

from torch import Tensor

MAX_HARMONICS = 64


def width(sizes: tuple[int, ...]) -> int:
    if len(sizes) != 2 or not 1 <= sizes[0] <= MAX_HARMONICS or sizes[1] not in (0, 1):
        raise ValueError(f"sizes must be (1 to {MAX_HARMONICS} harmonics, 0 or 1), got {sizes}")
    return 2 * sizes[0] + 1 + sizes[1]


def series(x: Tensor, columns: Sequence[Tensor], sizes: tuple[int, ...], omega: float) -> Tensor:
    harmonics, omega_in_table = sizes
    angle = x * (columns[-1] if omega_in_table else omega)
    first_cos, first_sin = cos, sin = angle.cos(), angle.sin()
    total = columns[0]
    for k in range(1, harmonics + 1):
        if k > 1:
            # By angle addition, since rounding each k * angle would lose digits at large x.
            cos, sin = cos * first_cos - sin * first_sin, sin * first_cos + cos * first_sin
        total = total + columns[k] * cos + columns[harmonics + k] * sin
    return total
