"""`kfuse.fuse`: a region on the default queue of the current device."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar, overload

from kfuse.backends.registry import find_device
from kfuse.scheduler.queue import Queue
from kfuse.scheduler.regions import Region

P = ParamSpec("P")
T = TypeVar("T")

_QUEUES: dict[str, Queue] = {}
os.register_at_fork(after_in_child=_QUEUES.clear)


def default_queue() -> Queue:
    name = find_device().name
    return _QUEUES.get(name) or _QUEUES.setdefault(name, Queue(name))


class Fusing(contextlib.ContextDecorator):
    """Opens a new region each time it is entered, or its decorated function is called."""

    def __init__(self, enabled: bool, wait: bool | None) -> None:
        self._enabled, self._wait = enabled, wait
        self._open: dict[int, list[Region[Queue]]] = {}

    def __enter__(self) -> Region[Queue]:
        region = default_queue().fusion(self._enabled, wait=self._wait).__enter__()
        self._open.setdefault(threading.get_ident(), []).append(region)
        return region

    def __exit__(self, *_: object) -> None:
        regions = self._open[threading.get_ident()]
        if len(regions) == 1:
            del self._open[threading.get_ident()]
        regions.pop().__exit__()


@overload
def fuse(enabled: bool = True, *, wait: bool | None = None) -> Fusing: ...
@overload
def fuse(enabled: Callable[P, T], *, wait: bool | None = None) -> Callable[P, T]: ...
def fuse(enabled: bool | Callable[P, T] = True, *, wait: bool | None = None) -> Fusing | Callable[P, T]:
    """Return `queue.fusion(...)` for the default queue (`region.queue`) of the device that is current on entry.

    By default, only its first 48 launches wait for a plan. It is a decorator too, with or without parentheses.
    """
    return Fusing(True, wait)(enabled) if callable(enabled) else Fusing(enabled, wait)
