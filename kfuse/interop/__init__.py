"""Plugs Numba, CuPy and torch into the scheduler. None of them is imported unless the user has done so."""

import sys
from typing import Any

from kfuse.interop import cupy_hooks
from kfuse.scheduler import hooks

hooks.LAUNCHES["cupy"] = cupy_hooks.launch
hooks.CAPTURES.append(cupy_hooks.start_capture)
hooks.CURRENT_STREAMS["cupy"] = lambda ordinal: sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr
hooks.CURRENT_STREAMS["torch"] = lambda ordinal: sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream


def _launch_numba(*call: Any) -> Any:
    """Stand in until the first launch, since the real thing imports Numba's compiler."""
    from kfuse.interop.numba_launches import launch

    hooks.LAUNCHES.update({package: launch for package, hook in hooks.LAUNCHES.items() if hook is _launch_numba})
    return launch(*call)


hooks.LAUNCHES["numba"] = hooks.LAUNCHES["numba_cuda"] = _launch_numba
