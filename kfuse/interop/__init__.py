"""Plugs Numba, CuPy and torch into the scheduler. None of them is imported unless the user has done so."""

import sys

from kfuse.scheduler import hooks

hooks.CURRENT_STREAMS["cupy"] = lambda ordinal: sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
hooks.CURRENT_STREAMS["torch"] = lambda ordinal: sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream
