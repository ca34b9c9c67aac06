"""Events: handles on commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kfuse.backends.device import Marker

if TYPE_CHECKING:
    from kfuse.scheduler.scheduler import Scheduler


class Event:
    """Stands for one command, whether it ran by itself or inside a fused kernel."""

    __slots__ = ("_marker", "_number", "_scheduler")

    def __init__(self, scheduler: Scheduler, number: int) -> None:
        self._scheduler, self._number = scheduler, number
        self._marker: Marker | None = None

    @property
    def done(self) -> bool:
        """Whether the command has finished. Asking submits nothing."""
        return not self._scheduler.is_pending(self._number) and self._passed().done

    def wait(self) -> None:
        """Submit the command if it is pending, and wait for it."""
        if self._scheduler.is_pending(self._number):
            self._scheduler.flush("a wait")
        self._passed().wait()

    def _passed(self) -> Marker:
        if self._marker is None:  # made on demand, since most events are never asked
            with self._scheduler.lock:
                self._marker = self._scheduler.stream.mark()
        return self._marker


def number_in(event: Event, scheduler: Scheduler) -> int | None:
    """Return the number of an event's command, if it belongs to this scheduler."""
    return event._number if event._scheduler is scheduler else None
