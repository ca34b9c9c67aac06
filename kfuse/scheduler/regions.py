"""Regions, in which a queue fuses, and which of them this thread is in."""

import threading
from typing import Generic, Protocol, Self, TypeVar

from kfuse.errors import LaunchError
from kfuse.report import Report
from kfuse.scheduler import hooks
from kfuse.scheduler.device_state import ForkedLock
from kfuse.scheduler.dispatcher import OpenRegion
from kfuse.scheduler.scheduler import Scheduler
from kfuse.settings import is_on


class _HasScheduler(Protocol):
    _scheduler: Scheduler


Q = TypeVar("Q", bound=_HasScheduler)


class Region(Generic[Q]):
    """A `with queue.fusion():` block. Regions nest, and the inner setting wins."""

    __slots__ = ("_entered", "_history", "queue")

    _is_forwarded = False

    def __init__(self, queue: Q, enabled: bool, wait: bool | None = True) -> None:
        if wait not in (True, False, None):
            raise LaunchError(f"wait= takes True, False or None, and not {wait!r:.60}")
        self.queue, self._history = queue, OpenRegion(why_unfused(enabled))
        self._history.wait = None if wait is None else bool(wait)

    def __enter__(self) -> Self:
        scheduler = self.queue._scheduler
        scheduler.open_region(self._history)
        self._entered = enter(scheduler, self._is_forwarded)
        return self

    def __exit__(self, *_: object) -> None:
        scheduler = self.queue._scheduler
        leave(self._entered, scheduler)
        if not isinstance(scheduler.lock, ForkedLock):  # a child that leaves the block leaves its work to the parent
            scheduler.close_region(self._history)

    @property
    def report(self) -> Report:
        """What has become of the launches so far."""
        return Report(self._history, self.queue._scheduler.device.target.resident_threads)

    def cancel(self) -> None:
        """Run what is pending, unfused."""
        self.queue._scheduler.flush("cancel()", fuse=False)


def why_unfused(enabled: bool) -> str:
    if not enabled:
        return "fusion is off"
    return "KFUSE_DISABLE is set" if is_on("KFUSE_DISABLE") else ""


class _Open(threading.local):
    def __init__(self) -> None:
        self.schedulers: list[Scheduler] = []


_OPEN = _Open()


def innermost() -> Scheduler | None:
    """Return the scheduler of the last region or recording that this thread has opened and not left."""
    schedulers = _OPEN.schedulers
    return schedulers[-1] if schedulers else None


def enter(scheduler: Scheduler, is_forwarded: bool = False) -> list[Scheduler]:
    """Return the list to `leave`, which another thread may do."""
    for hook in hooks.ON_OPENING:
        hook(is_forwarded)
    schedulers = _OPEN.schedulers
    schedulers.append(scheduler)
    return schedulers


def leave(schedulers: list[Scheduler], scheduler: Scheduler) -> None:
    if schedulers[-1] is scheduler:
        del schedulers[-1]
    else:  # generators and tasks may leave blocks in any order
        schedulers.remove(scheduler)
