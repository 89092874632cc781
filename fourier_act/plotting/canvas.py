"""What all pictures share. A bare Figure needs no display, and leaves pyplot's state alone."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def blank_figure(width: float = 6.4, height: float = 4.2) -> Figure:
    return Figure(figsize=(width, height), dpi=150, layout="constrained")


def label_axes(axes: Axes, title: str, x: str = "x", y: str = "") -> None:
    axes.set(title=literal(title), xlabel=x, ylabel=y)
    axes.margins(x=0)
    axes.grid(alpha=0.3)


def spaced(count: int, most: int) -> list[int]:
    """Indices at even steps from the first to the last."""
    return [round(place) for place in np.linspace(0, count - 1, min(count, most)).tolist()]


def literal(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and hides a label that starts with an underscore."""
    text = text.encode(errors="backslashreplace").decode()  # Nor can it draw a path's stray bytes.
    return " " * text.startswith("_") + text.replace("$", r"\$")
