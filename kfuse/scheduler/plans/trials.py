"""Measure, then keep: times rival ways to run the program's own work, without waiting for the device.

Every rival gives the same bits, so trying is safe.
"""

import collections
import itertools

from kfuse.backends.device import Marker, Stream
from kfuse.scheduler.plans.noise import ROUNDS


class Trial:
    """Lets some rivals run in turns. A run is timed in spans, and each span's least time counts."""

    def __init__(self, rivals: int) -> None:
        self._turns = collections.deque([None, *[*range(rivals)] * ROUNDS])  # a plan that runs once is not timed
        self._running: collections.deque[tuple[int, list[Marker]]] = collections.deque()
        self._seconds: dict[int, list[float]] = {}
        self._rivals = rivals

    def next_rival(self, stream: Stream) -> int | None:
        """Return whose turn it is, or None if this run is not to be timed."""
        return self._turns.popleft() if self._turns and not stream.is_capturing else None

    def note(self, rival: int, marks: list[Marker]) -> None:
        """Take the timestamps before, between and after the spans of a run."""
        self._running.append((rival, marks))

    def results(self, stream: Stream) -> list[list[float]] | None:
        """Return each rival's seconds for each span, once the device has got that far."""
        if self._turns or stream.is_capturing or not all(marks[-1].done for _, marks in reversed(self._running)):
            return None
        while self._running:
            rival, marks = self._running.popleft()
            spans = [stop.seconds_since(start) for start, stop in itertools.pairwise(marks)]
            self._seconds[rival] = list(map(min, spans, self._seconds.get(rival, spans)))
        self._turns += (rival for rival in range(self._rivals) if rival not in self._seconds)  # an error cut it short
        return None if self._turns else [self._seconds[rival] for rival in range(self._rivals)]
