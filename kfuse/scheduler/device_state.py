"""The lock and the state of a device, which all its queues share."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import NoReturn

from kfuse.backends.device import Device
from kfuse.errors import DeviceError
from kfuse.scheduler.graphs.recording import Recording
from kfuse.scheduler.memory.addresses import AddressMap
from kfuse.scheduler.memory.allocation import Allocation, Owner


class DeviceState:
    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = threading.RLock()
        """One for all, so that queues that hand each other arrays can neither race nor deadlock."""
        self.schedulers: weakref.WeakSet[Owner] = weakref.WeakSet()
        self.addresses = AddressMap[Allocation]()
        self.recordings: dict[int, Recording] = {}
        """By the thread that is recording."""

    @property
    def recording(self) -> Recording | None:
        return self.recordings.get(threading.get_ident()) if self.recordings else None


class ForkedLock:
    """Stands in a forked child for every lock that it inherits, so that no use of the parent's queues gets past it."""

    def __enter__(self) -> NoReturn:
        raise DeviceError(
            "this process was forked from one that had already made this queue or used this GPU, and its work stays "
            "with the parent: start workers with multiprocessing's 'spawn' method, and make their queues there"
        )

    def __exit__(self, *_: object) -> None:
        pass


_STATES: dict[Device, DeviceState] = {}


def state_of(device: Device) -> DeviceState:
    state = _STATES.get(device) or _STATES.setdefault(device, DeviceState())
    with state.lock:
        return state


def gpu_states() -> list[DeviceState]:
    return [state for device, state in _STATES.copy().items() if device.ordinal is not None]


def _disown_inherited_queues() -> None:
    for device, state in list(_STATES.items()):
        state.lock = ForkedLock()
        for scheduler in state.schedulers:
            scheduler.lock = state.lock
        if device.ordinal is None:  # a new queue on the host is sound, whereas CUDA does not survive a fork
            del _STATES[device]


os.register_at_fork(after_in_child=_disown_inherited_queues)
