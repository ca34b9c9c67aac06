"""What all queues on one device share."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NoReturn

from kfuse.backends.device import Device
from kfuse.errors import DeviceError
from kfuse.scheduler.addresses import AddressSpace

if TYPE_CHECKING:
    from kfuse.scheduler.memory import Allocation
    from kfuse.scheduler.recording import Recording
    from kfuse.scheduler.scheduler import Scheduler


class Peers:
    def __init__(self) -> None:
        self.lock: AbstractContextManager[object] = threading.RLock()
        """One for all, so that queues that hand each other arrays can neither race nor deadlock."""
        self.schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
        self.exposed: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self.addresses = AddressSpace()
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


_PEERS: dict[Device, Peers] = {}


def peers_on(device: Device) -> Peers:
    peers = _PEERS.get(device) or _PEERS.setdefault(device, Peers())
    with peers.lock:
        return peers


def peers_on_gpus() -> list[Peers]:
    return [peers for device, peers in _PEERS.copy().items() if device.ordinal is not None]


def _disown_inherited_queues() -> None:
    for device, peers in list(_PEERS.items()):
        peers.lock = ForkedLock()
        for scheduler in peers.schedulers:
            scheduler.lock = peers.lock
        if device.ordinal is None:  # a new queue on the host is sound, whereas CUDA does not survive a fork
            del _PEERS[device]


os.register_at_fork(after_in_child=_disown_inherited_queues)
