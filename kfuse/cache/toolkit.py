"""Tells which of the CUDA toolkit's libraries would do a job, for much less than it takes to find and load it."""

import ctypes
import functools
import os
from collections.abc import Callable

from kfuse.cache import installation
from kfuse.cache.installation import Stamp
from kfuse.cache.shelf import Shelf

_SEARCH_SETTINGS = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH")
_SYSTEM_LIBRARIES = "/etc/ld.so.cache"
_RTLD_DI_LINKMAP = 2
_PATHS: Shelf[str] = Shelf("library")


@functools.cache
def search_conditions() -> object:
    """Return all that decides where a search finds the toolkit's libraries and headers."""
    settings = [os.environ.get(name) for name in _SEARCH_SETTINGS]
    return installation.packages(), settings, installation.stamp(_SYSTEM_LIBRARIES)


@functools.cache
def library(name: str) -> Stamp | None:
    """Return the stamp of the copy of `nvJitLink` or its like that this process gets, or None if it is missing."""
    path = _loaded(f"lib{name}.so.13")
    return installation.stamp(path) if path else located(name, lambda: load(name))


def located(name: str, find: Callable[[], str | None]) -> Stamp | None:
    """Return the stamp of the library whose path `find` gives. That is slow, so the path is kept on disk."""
    key = name, search_conditions()
    path = _PATHS.get(key, os.path.exists)
    if path is None and (path := find()):
        _PATHS.put(key, path)
    return installation.stamp(path) if path else None


def _loaded(soname: str) -> str | None:
    """If another package has loaded its own copy, that is the one which kfuse gets."""
    try:
        handle, link_map = ctypes.CDLL(soname, os.RTLD_NOLOAD)._handle, ctypes.POINTER(ctypes.c_char_p)()
        failed = ctypes.CDLL(None).dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    except (OSError, AttributeError):
        return None
    return None if failed else os.fsdecode(link_map[1])


def load(name: str) -> str | None:
    """Load a library into this process, and return its path."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        path: str | None = load_nvidia_dynamic_lib(name).abs_path
    except (RuntimeError, OSError):  # whoever needs it says how to get it
        return None
    return path
