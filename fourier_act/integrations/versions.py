"""The lowest versions of the optional model libraries, which pip checks only for the extras."""

import importlib
import re

# pyproject.toml declares the same ones, and .ci/oldest.txt tests them.
LOWEST = {"peft": "0.18.0", "timm": "1.0.21", "transformers": "4.57.1"}


def require(library: str, feature: str) -> None:
    """Raise ImportError unless `library` is there and is new enough for `feature`."""
    lowest = LOWEST[library]
    needs = f"{feature} needs {library} {lowest} or later"
    advice = f'run pip install "{library}>={lowest}"'
    try:
        found = importlib.import_module(library).__version__
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise ImportError(f"{needs}, which is not installed; {advice}") from error
    if _release(found) < _release(lowest):
        raise ImportError(f"{needs}, and {found} is installed; {advice}")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
