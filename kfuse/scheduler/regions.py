"""Regions, in which a queue fuses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from kfuse.report import Report
from kfuse.report.history import History
from kfuse.scheduler import hooks
from kfuse.scheduler.peers import ForkedLock
from kfuse.settings import is_on

if TYPE_CHECKING:
    from kfuse.scheduler.queue import Queue


class Region:
    """A `with queue.fusion():` block. Regions nest, and the inner setting wins."""

    __slots__ = ("_entered", "_history", "queue")

    def __init__(self, queue: Queue, enabled: bool) -> None:
        self.queue = queue
        self._history = History(why_unfused(enabled))

    def __enter__(self) -> Self:
        self.queue._scheduler.open_region(self._history)
        self._entered = hooks.enter(self.queue._scheduler)
        return self

    def __exit__(self, *_: object) -> None:
        scheduler = self.queue._scheduler
        hooks.leave(self._entered, scheduler)
        if not isinstance(scheduler.lock, ForkedLock):  # a child that leaves the block leaves its work to the parent
            scheduler.close_region(self._history)

    @property
    def report(self) -> Report:
        """What has become of the launches so far."""
        return Report(self._history, self.queue._scheduler.device.resident_threads)

    def cancel(self) -> None:
        """Run what is pending, unfused."""
        self.queue._scheduler.flush("cancel()", fuse=False)


def why_unfused(enabled: bool) -> str:
    if not enabled:
        return "fusion is off"
    return "KFUSE_DISABLE is set" if is_on("KFUSE_DISABLE") else ""
