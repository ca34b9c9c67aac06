"""Module variables: one copy on each device, which every kernel of the program shares."""

import math
import threading
import weakref
from typing import Any

import numpy as np

from kfuse.backends.device import Device
from kfuse.errors import LaunchError
from kfuse.frontends.kernel import Variable
from kfuse.scheduler.memory.allocation import Allocation, Owner, Pointer
from kfuse.scheduler.memory.views import View, row_major_strides

_LOCK = threading.RLock()
_COPIES: weakref.WeakKeyDictionary[Variable, dict[Device, Allocation]] = weakref.WeakKeyDictionary()


def locate(variable: Variable, scheduler: Owner) -> Allocation:
    with _LOCK:
        copies = _COPIES.setdefault(variable, {})
        if scheduler.device not in copies:
            copies[scheduler.device] = allocation = Allocation(scheduler, len(variable.initial))
            allocation.state.claims = 1  # any later launch may read it
            initial = bytearray(variable.initial)
            for position, pointee, distance in variable.pointers:
                target = locate(pointee, scheduler)
                target.expose()
                initial[position : position + 8] = Pointer(target, distance).encode()
            scheduler.stream.upload(allocation.address(), np.frombuffer(initial, np.uint8))
        return copies[scheduler.device]


def view_of(variable: Variable, scheduler: Owner, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> View:
    nbytes = len(variable.initial)
    extents = (nbytes // dtype.itemsize,) if shape is None else shape
    if math.prod(extents) * dtype.itemsize > nbytes or (shape is None and nbytes % dtype.itemsize):
        wanted = f"whole elements of {dtype}" if shape is None else f"{dtype} of shape {shape}"
        raise LaunchError(f"the variable {variable.name} has {nbytes} bytes, which do not hold {wanted}")
    start = Pointer(locate(variable, scheduler), 0)
    return View(start, extents, row_major_strides(extents, dtype.itemsize), dtype)
