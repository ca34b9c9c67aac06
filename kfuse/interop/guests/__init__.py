"""Tells the forwarder what only a Python program's libraries know.

Under `kfuse exec` this runs in a Python that may not have kfuse, so it imports only the standard library and itself.

forwarder  the forwarder's own functions, and which threads fuse
cupy       the source of CuPy's kernels, and the blocks of its memory pool, which hooks.c reports
numba      the source of Numba's kernels, and launches that need no wait and no copy, by way of `numba_arguments`
imports    waits for a library's import
lines      the user's own file and line
site       the `sitecustomize` that installs all this
"""

import functools
import importlib

from kfuse.interop.guests.imports import after_import


@functools.cache
def install() -> None:
    """Hook into each library once it is imported."""
    after_import("cupy", functools.partial(_install, "cupy"))
    after_import("numba.cuda", functools.partial(_install, "numba"))


def _install(name: str) -> None:
    importlib.import_module(f"{__name__}.forwarder")  # or `from ... import forwarder` would import all of kfuse
    importlib.import_module(f"{__name__}.{name}").install()
