"""Tells one installation from another, by files' sizes and times, without reading or loading them."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

Stamp = tuple[int, int]

_PACKAGES = ("llvmlite", "islpy", "networkx", "numpy")


def stamp(path: "str | os.PathLike[str]") -> Stamp | None:
    """Return what changes when a file does, or when a folder gains or loses one."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def package_folders() -> list[str]:
    return [each for each in map(str, sys.path) if each.endswith(("site-packages", "dist-packages"))]


def packages() -> list[tuple[str, Stamp | None]]:
    """Return what changes when any package is installed, upgraded or removed."""
    return [(each, stamp(each)) for each in package_folders()]


def _sources(folder: "str | os.PathLike[str]") -> Iterator[str]:
    with os.scandir(folder) as found:
        for each in found:
            if not each.is_dir():
                yield each.path
            elif each.name != "__pycache__":
                yield from _sources(each)


def _version() -> str:
    package = Path(__file__).parent.parent
    own = sorted(_sources(package)) if package.is_dir() else [str(package.parent)]  # or else it is in a zip file
    others = [spec.origin for name in _PACKAGES if (spec := importlib.util.find_spec(name)) and spec.origin]
    facts = sys.version, os.uname().machine, os.geteuid(), [(path, stamp(path)) for path in (*own, *others)]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


VERSION = _version()
"""Stands for kfuse's code, Python, LLVM and isl. It is taken on import, since a later edit is not what is running."""
