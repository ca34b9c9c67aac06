"""Plugs Numba, CuPy and torch into the scheduler. None of them is imported unless the user has done so."""

import sys

from kfuse.interop import cupy_hooks, numba_hooks
from kfuse.scheduler import hooks

hooks.LAUNCHES["numba"] = hooks.LAUNCHES["numba_cuda"] = numba_hooks.launch
hooks.WATCHED_ARRAYS["numba"] = numba_hooks.watch
hooks.ON_OPENING.append(numba_hooks.on_opening)
hooks.LAUNCHES["cupy"] = cupy_hooks.launch
hooks.CAPTURES.append(cupy_hooks.start_capture)
hooks.CURRENT_STREAMS["cupy"] = lambda ordinal: sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
hooks.CURRENT_STREAMS["torch"] = lambda ordinal: sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream
