"""Where `interop` plugs in. Tables are keyed by the top-level package of a foreign object's class."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from kfuse.frontends.kernel import Kernel
    from kfuse.scheduler.array import Array
    from kfuse.scheduler.event import Event
    from kfuse.scheduler.protocols import Description
    from kfuse.scheduler.recording import Recording
    from kfuse.scheduler.scheduler import Scheduler

T = TypeVar("T")

ForeignLaunch = Callable[["Scheduler", Any, Any, Any, Any, Sequence[Any], Iterable["Event"]], "Event | Kernel | None"]
"""Takes a scheduler, a kernel, the grid, the block, the shared bytes, the arguments and `after`. Returns the launch's
event, or a `Kernel` to launch instead, or None if the object is no kernel."""


class Capture(Protocol):
    """Collects another library's work while a graph is recorded."""

    def drain(self) -> None:
        """Add to the recording what has been done since the last call."""

    def close(self, error: BaseException | None) -> None:
        """End, whatever happens. `error` is what the block raised."""


LAUNCHES: dict[str, ForeignLaunch] = {}
WATCHED_ARRAYS: dict[str, Callable[[Scheduler, Any], Array | Description | None]] = {}
"""Wrap a device array whose every access can be seen, so that launches on it may be deferred. Others of that library
may be described."""
CURRENT_STREAMS: dict[str, Callable[[int], int]] = {}
"""Return the stream on which a library now works, given a GPU's number."""
ON_OPENING: list[Callable[[], None]] = []
"""Run before each region and recording. They must be quick."""
CAPTURES: list[Callable[[Recording], Capture | None]] = []
AROUND_PLANNING: list[Callable[[], AbstractContextManager[object]]] = []
"""Entered while a plan that is not in memory is made or loaded, and its kernels are compiled."""


class _Open(threading.local):
    def __init__(self) -> None:
        self.schedulers: list[Scheduler] = []


_OPEN = _Open()


def find(table: Mapping[str, T], foreign: object) -> T | None:
    packages = (each.__module__.partition(".")[0] for each in type(foreign).__mro__)
    return next((table[package] for package in packages if package in table), None)


def innermost() -> Scheduler | None:
    """Return the scheduler of the last region or recording that this thread has opened and not left."""
    schedulers = _OPEN.schedulers
    return schedulers[-1] if schedulers else None


def enter(scheduler: Scheduler) -> list[Scheduler]:
    """Return the list to `leave`, which another thread may do."""
    for hook in ON_OPENING:
        hook()
    schedulers = _OPEN.schedulers
    schedulers.append(scheduler)
    return schedulers


def leave(schedulers: list[Scheduler], scheduler: Scheduler) -> None:
    if schedulers[-1] is scheduler:
        del schedulers[-1]
    else:  # generators and tasks may leave blocks in any order
        schedulers.remove(scheduler)
