"""Hands arrays to other libraries without a copy: DLPack and the CUDA array interface."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfuse.backends.cuda.driver import LEGACY_DEFAULT_STREAM
from kfuse.backends.device import Device
from kfuse.scheduler.memory.views import View

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_STREAM = -1
_DEVICE_FIELD = {b"dltensor": 8, b"dltensor_versioned": 40}  # where each kind of capsule keeps its DLDevice

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Memory:
    def __init__(self, interface: dict[str, Any], keeper: object) -> None:
        self.__array_interface__, self._keeper = interface, keeper


def unowned(address: int, view: View, keeper: object = None) -> NDArray[Any]:
    """Return a NumPy array with the view's layout at `address`, which keeps `keeper` alive."""
    interface = _interface(address, view) | {"typestr": f"|V{view.dtype.itemsize}"}
    return np.asarray(_Memory(interface, keeper)).view(view.dtype)


def _interface(address: int, view: View) -> dict[str, Any]:
    return {"version": 3, "data": (address, False), "shape": view.shape, "strides": view.strides}


def device_of(view: View) -> Device:
    return view.start.allocation.owner.device


def _exposed_address(view: View) -> int:
    allocation = view.start.allocation
    with allocation.owner.lock:
        allocation.owner.flush("an export")
        allocation.expose()
        allocation.publish()
        return allocation.address() + view.start.offset


def cuda_array_interface(view: View) -> dict[str, Any]:
    if device_of(view).ordinal is None:
        raise AttributeError(f"an array on {device_of(view).name!r} has no __cuda_array_interface__")
    address = _exposed_address(view)
    stream = view.start.allocation.owner.stream.handle or LEGACY_DEFAULT_STREAM
    return _interface(address if view.size else 0, view) | {
        "typestr": view.dtype.str,
        "descr": view.dtype.descr,
        "stream": stream,
    }


def dlpack_device(view: View) -> tuple[int, int]:
    ordinal = device_of(view).ordinal
    return (_DLPACK_CPU, 0) if ordinal is None else (_DLPACK_CUDA, ordinal)


def dlpack(
    view: View,
    keeper: object,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Let NumPy build the capsule, which touches no element, then name the true device in it."""
    device = dlpack_device(view)
    if (dl_device is not None and tuple(dl_device) != device) or (copy and device[0] != _DLPACK_CPU):
        raise BufferError("a kfuse array is exported where it is, without a copy: call numpy() for one on the host")
    address, own = _exposed_address(view), view.start.allocation.owner.stream
    if stream != _NO_STREAM and (stream or LEGACY_DEFAULT_STREAM) != (own.handle or LEGACY_DEFAULT_STREAM):
        own.synchronize()
    capsule = unowned(address, view, keeper).__dlpack__(max_version=max_version, copy=copy)
    name = capsule_name(capsule)
    (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, name) + _DEVICE_FIELD[name])[:] = list(device)
    return capsule
