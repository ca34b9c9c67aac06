"""Host arrays among the arguments of a caught launch. As in Numba, each is copied in and out by itself, in order."""

from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from kfuse.errors import LaunchError
from kfuse.interop.numba import private
from kfuse.scheduler.array import Array, element_type
from kfuse.scheduler.launch import transfers
from kfuse.scheduler.memory.views import View, allocate
from kfuse.scheduler.scheduler import Scheduler


class HostArrays:
    """The copies that one launch needs."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._outputs: list[tuple[NDArray[Any], Array]] = []
        self._has_inputs = False

    def take(self, argument: Any) -> Any:
        """Return an argument without hints, and with a copy on the device in place of each host array or record."""
        if isinstance(argument, tuple):
            return getattr(argument, "_make", tuple)(map(self.take, argument))
        hint = type(argument) if type(argument) in (cuda.In, cuda.Out, cuda.InOut) else None
        value = argument.value if hint else argument
        if not isinstance(value, np.ndarray | np.void) or private.is_device_array(value):
            return value
        if self._scheduler.recording:
            raise LaunchError(
                "a host array or record cannot be recorded in a graph, since Numba would copy it in and out at each "
                "launch: pass queue.array(...) of it, and read that after the replay"
            )
        host = np.asarray(value)  # a record from an array stays a view of it
        if isinstance(value, np.ma.MaskedArray) or not _is_plain(host.dtype):
            return value  # Numba has the last word on these
        array = self._copy_of(host, is_read=hint is not cuda.Out)
        self._has_inputs |= hint is not cuda.Out and isinstance(value, np.ndarray)
        if hint is not cuda.In and host.flags.writeable:
            self._outputs.append((host, array))
        return array

    def copy_back(self) -> None:
        """Wait for the launch if it may write a host array, and bring the results home."""
        if self._outputs:
            self._scheduler.flush("a host array")
        for host, array in self._outputs:
            host[...] = array.numpy()
        if self._has_inputs and self._scheduler.device.ordinal is not None:
            private.warn_of_host_array()

    def _copy_of(self, host: NDArray[Any], *, is_read: bool) -> Array:
        """Return a copy on the device. Its axes keep their order in memory, which decides the array's type."""
        axes = list(range(host.ndim))
        if not host.flags.c_contiguous:
            axes.sort(key=lambda axis: -abs(host.strides[axis]))
        packed = host.transpose(axes)
        with self._scheduler.lock:
            if is_read:
                view, claim = transfers.upload(self._scheduler, packed)
            else:
                view, claim = allocate(self._scheduler, packed.shape, packed.dtype, zeroed=True)
        strides = tuple(view.strides[axes.index(axis)] for axis in range(host.ndim))
        return Array(View(view.start, host.shape, strides, host.dtype), claim)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    try:
        element_type(dtype)
    except LaunchError:
        return False
    return True
