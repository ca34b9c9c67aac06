"""CuPy's entries in the scheduler's hooks. They import the rest, and with it CuPy, only once the user has."""

from __future__ import annotations

import sys
from typing import Any

from kfuse.backends.cuda.device import CudaDevice
from kfuse.errors import LaunchError
from kfuse.scheduler.graphs.recording import Capture, Recording


def launch(*arguments: Any) -> Any:
    from kfuse.interop.cupy import kernels

    return kernels.launch(*arguments)


def start_capture(recording: Recording) -> Capture | None:
    """Return what captures CuPy's work during a recording, or None without a GPU."""
    if not isinstance(device := recording.scheduler.device, CudaDevice):
        return None
    if sys.modules.get("cupy") is None:
        return _NotImportedYet()
    from kfuse.interop.cupy.capture import CupyCapture

    return CupyCapture(recording, device)


class _NotImportedYet:
    """Captures nothing, and objects if CuPy has been used all the same."""

    def drain(self) -> None:
        pass

    def close(self, error: BaseException | None) -> None:
        if error is None and (cupy := sys.modules.get("cupy")) and cupy.get_default_memory_pool().total_bytes():
            raise LaunchError("CuPy was imported inside the block, so its work ran unrecorded: import it before")
