"""Events: handles on commands."""

from collections.abc import Iterable
from typing import Any

from kfuse.backends.device import Marker
from kfuse.errors import LaunchError
from kfuse.scheduler.memory.allocation import Owner


class Event:
    """Stands for one command, whether it ran by itself or inside a fused kernel."""

    __slots__ = ("__weakref__", "_marker", "_number", "_scheduler")
    _marker: Marker

    def __init__(self, scheduler: Owner, number: int) -> None:
        self._scheduler = scheduler
        self._number = number

    @property
    def done(self) -> bool:
        """Whether the command has finished. Asking submits nothing."""
        return self._number < self._scheduler.submitted and self._passed("").done

    def wait(self) -> None:
        """Submit the command if it is pending, and wait for it."""
        self._passed("a wait").wait()

    def _passed(self, cause: str) -> Marker:
        if self._number >= self._scheduler.submitted:
            self._scheduler.flush(cause)
        with self._scheduler.lock:
            if not hasattr(self, "_marker"):  # made on demand, since most events are never asked
                self._marker = self._scheduler.stream.mark()
            return self._marker


class RecordedEvent(Event):
    """A command of a graph. It orders later commands of that graph, and is never done."""

    def __init__(self, scheduler: Owner, number: int, recording: object) -> None:
        super().__init__(scheduler, number)
        self._recording = recording

    @property
    def done(self) -> bool:
        return False

    def _passed(self, cause: str) -> Marker:
        raise LaunchError("this event stands for a command that was only recorded: wait for that of graph.replay()")


def sort_events(after: object, scheduler: Owner, recording: object) -> tuple[list[int], list[int]]:
    """Make a stream wait for other queues' events. Return the numbers of its own, and those of the recording's.

    `recording` is the identity of the one that is open, or None.
    """
    events: list[Any] = list(after) if isinstance(after, Iterable) else [] if after is None else [after]
    if not all(isinstance(event, Event) for event in events):
        raise LaunchError(f"after= takes the events that launches return, not {after!r:.60}")
    own, recorded = [], []
    for event in events:
        if isinstance(event, RecordedEvent) and event._recording is recording:
            recorded.append(event._number)
        elif event._scheduler is scheduler and not isinstance(event, RecordedEvent):
            own.append(event._number)
        else:
            scheduler.stream.follow(event._passed("another queue"))
    return own, recorded
