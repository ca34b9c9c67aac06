"""Module variables: one copy on each device, which every kernel of the program shares."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

import numpy as np

from kfuse.backends.device import Device
from kfuse.frontends.kernel import Variable
from kfuse.scheduler.memory import Allocation, Claim, Pointer

if TYPE_CHECKING:
    from kfuse.scheduler.scheduler import Scheduler

_FOREVER = Claim()
_LOCK = threading.RLock()
_COPIES: weakref.WeakKeyDictionary[Variable, dict[Device, Allocation]] = weakref.WeakKeyDictionary()


def locate(variable: Variable, scheduler: Scheduler) -> Allocation:
    with _LOCK:
        copies = _COPIES.setdefault(variable, {})
        if scheduler.device not in copies:
            copies[scheduler.device] = allocation = Allocation(scheduler, len(variable.initial), _FOREVER)
            initial = bytearray(variable.initial)
            for position, pointee, distance in variable.pointers:
                target = locate(pointee, scheduler)
                target.expose()
                initial[position : position + 8] = Pointer(target, distance).encode()
            scheduler.stream.upload(allocation.address(), np.frombuffer(initial, np.uint8))
        return copies[scheduler.device]
