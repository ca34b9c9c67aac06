"""Has the forwarder find the user's own file and line for a launch. hooks.c does that."""

import contextlib
import functools
from collections.abc import Iterator

from kfuse.interop.guests import forwarder

_LIBRARIES = b".cuda.cupy.cupyx.kfuse.numba.numba_cuda.pycuda.torch.triton.warp."


@contextlib.contextmanager
def located() -> Iterator[None]:
    """Return a context in which this thread's launches get their file and line."""
    forwarder.library().kfuse_locate_with(_finder())
    try:
        yield
    finally:
        forwarder.library().kfuse_locate_with(None)


@functools.cache
def _finder() -> object:
    forwarder.hooks().kfuse_skip_libraries(_LIBRARIES)
    return forwarder.hooks().kfuse_find_line
