"""Where code that is generated at run time is kept."""

import hashlib
import os
from pathlib import Path

from fourier_act.atomic import write_atomically


def cache_directory() -> Path:
    if chosen := os.environ.get("FOURIER_ACT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourier_act"


def cached_file(name: str, text: str) -> Path:
    """A file of this name that holds `text`, in a folder named by the text's hash."""
    content = text.encode()
    path = cache_directory() / hashlib.sha256(content).hexdigest()[:24] / name
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return path
