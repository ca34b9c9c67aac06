"""Tells which of the CUDA toolkit's libraries would do a job, for much less than it takes to find and load it."""

import functools
import os
from collections.abc import Callable

from kfuse.cache import installation
from kfuse.cache.installation import Stamp
from kfuse.cache.shelf import Shelf

_SEARCH_SETTINGS = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH")
_SYSTEM_LIBRARIES = "/etc/ld.so.cache"
_PATHS: Shelf[str] = Shelf("library")


@functools.cache
def search_conditions() -> object:
    """Return all that decides where a search finds the toolkit's libraries and headers."""
    settings = [os.environ.get(name) for name in _SEARCH_SETTINGS]
    return installation.packages(), settings, installation.stamp(_SYSTEM_LIBRARIES)


def located(name: str, find: Callable[[], str | None]) -> Stamp | None:
    """Return the stamp of the library whose path `find` gives. That is slow, so the path is kept on disk."""
    key = name, search_conditions()
    path = _PATHS.get(key, os.path.exists)
    if path is None and (path := find()):
        _PATHS.put(key, path)
    return installation.stamp(path) if path else None


def load(name: str) -> str | None:
    """Load a library into this process, and return its path."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        path: str | None = load_nvidia_dynamic_lib(name).abs_path
    except (RuntimeError, OSError):  # whoever needs it says how to get it
        return None
    return path
