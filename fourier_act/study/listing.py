"""The folders and image files on a disk, without clutter, and each once despite links."""

import os
from collections.abc import Iterable
from pathlib import Path

# Also formats that Pillow may lack: such a photo is then named as unreadable, and not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".jxl", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".webp", ".avif", ".heic", ".heif"),
)
# What archivers, file servers and operating systems leave beside people's files.
_CLUTTER = {
    *("__macosx", "__pycache__", "lost+found", "$recycle.bin", "system volume information"),
    *("@eadir", "@tmp", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
}


def _entries(folder: Path) -> list["os.DirEntry[str]"]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    # Unlike the entry's own method, isdir does not fail on a link that names itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def subfolders(folder: Path) -> list[Path]:
    """In order, and without links that lead back up."""
    found = [Path(entry) for entry in _entries(folder) if _is_folder(entry)]
    above = {each.resolve() for each in (folder, *folder.parents)}
    above |= set(folder.resolve().parents)
    return [path for path in found if path.resolve() not in above]


def own_images(folder: Path) -> list[str]:
    named = [entry for entry in _entries(folder) if entry.name.lower().endswith(SUFFIXES)]
    return [entry.path for entry in named if not _is_folder(entry)]


class Walker:
    """Follows a link only to a folder that lies neither in a class's folder nor above one."""

    def __init__(self, classes: Iterable[Path]) -> None:
        self._classes = {folder.resolve() for folder in classes}
        self._above = {parent for folder in self._classes for parent in folder.parents}

    def images(self, folder: Path) -> list[str]:
        """Those at any depth of a class's folder."""
        found, waiting, seen = [], [folder], set()
        while waiting:
            current = waiting.pop()
            if (real := current.resolve()) not in seen:
                seen.add(real)
                found += own_images(current)
                waiting += filter(self._is_followed, subfolders(current))
        return found

    def _is_followed(self, folder: Path) -> bool:
        if not folder.is_symlink():
            return True
        target = folder.resolve()
        return target not in self._above and self._classes.isdisjoint([target, *target.parents])
