"""The context's one pool of local memory, which has a frame for every thread that the GPU can hold.

A launch that needs larger frames makes the driver grow it, and blocks the host until the GPU is idle. So kfuse grows it
itself, for a whole plan, before anything is launched.
"""

from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda.driver import Context, checked
from kfuse.backends.device import Call
from kfuse.errors import LocalMemoryError

_FRAME = cu.CUlimit.CU_LIMIT_STACK_SIZE
_ACTION = "reserve local memory"


class LocalMemory:
    """The pool of a GPU that holds `threads` threads. `arrays` is kfuse's own pool, whose idle memory may make room."""

    def __init__(self, context: Context, threads: int, arrays: Any) -> None:
        self._call, self._threads, self._arrays = context.call, threads, arrays

    def reserve(self, calls: Iterable[Call]) -> None:
        """Grow the pool for the largest frame among some calls, or raise a `LocalMemoryError`."""
        executables = (call.executable for call in calls)
        frames = ((each.resources.local_bytes, each.name) for each in executables if each.resources)
        frame, name = max(frames, default=(0, ""))
        if not frame or frame <= self._call(_ACTION, cu.cuCtxGetLimit, _FRAME):
            return
        if not self._grow(frame):
            self._call(_ACTION, cu.cuCtxSynchronize)
            self._call(_ACTION, cu.cuMemPoolTrimTo, self._arrays, 0)
            if not self._grow(frame):
                raise _too_large(name, frame, self._threads, self._call(_ACTION, lambda: cu.cuMemGetInfo()[:2]))

    def _grow(self, frame: int) -> bool:
        result = self._call(_ACTION, lambda: (0, cu.cuCtxSetLimit(_FRAME, frame)))
        if result[0] in (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, cu.CUresult.CUDA_ERROR_INVALID_VALUE):
            return False
        checked(result, _ACTION)
        return True


def _too_large(name: str, frame: int, threads: int, free: int) -> LocalMemoryError:
    need = f"{frame:,} bytes of local memory a thread, so the driver would reserve {frame * threads / 2**30:.1f} GiB"
    advice = "make its local arrays smaller, or pass it scratch space as an array"
    return LocalMemoryError(f"{name} has {need} for {threads:,} threads, and {free / 2**30:.1f} GiB are free: {advice}")
