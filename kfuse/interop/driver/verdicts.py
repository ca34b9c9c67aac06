"""Whether the twin of a CUDA graph is to run. Like the offers, this needs no compiler, and is kept on disk."""

import enum
import struct
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from kfuse.cache import Shelf, digest
from kfuse.interop.driver.messages import News, Order, Timed, entries_in, words
from kfuse.interop.driver.offers import RECALLING_SECONDS, Offers
from kfuse.scheduler.plans.noise import fastest

_TIMED_LAUNCHES = 8  # as in graphs.c
_HEAD = struct.Struct("<3Q")
_KEPT: Shelf[tuple[int, tuple[str, ...]]] = Shelf("twin")
"""A verdict, and the names of the plans that it is about."""


class Verdict(enum.IntEnum):
    TRY = 2
    KEEP = 3
    DROP = 4


@dataclass
class _Graph:
    key: str
    plans: tuple[str, ...] | None = None
    """Those that its twin is made of, once the forwarder has a verdict."""
    seconds: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))
    """Of the original, and of the twin."""


class Verdicts:
    """Sends a forwarder its verdicts, new or from the disk. The channel's thread calls `note` and `recall`."""

    def __init__(self, offers: Offers) -> None:
        self._offers, self._lock = offers, threading.Lock()
        self._graphs: dict[int, _Graph] = {}
        self._unrecalled: dict[str, tuple[float, list[int]]] = {}
        """By their key: the time at which to stop looking, and the graphs' numbers."""

    def note(self, kind: int, body: bytes) -> None:
        with self._lock:
            if kind == News.GRAPH:
                _, number, waits = _HEAD.unpack_from(body)
                key = digest(self._offers.history, [each.shape.encode() for each in entries_in(body[_HEAD.size :])])
                self._graphs[number] = _Graph(key)
                if self._offers.recalls and not waits:
                    self._unrecalled.setdefault(key, (time.monotonic() + RECALLING_SECONDS, []))[1].append(number)
            elif kind == News.TIMES and (head := _HEAD.unpack_from(body))[0] == Timed.GRAPH and body[_HEAD.size :]:
                self._note_time(head[1], head[2], *struct.unpack("<f", body[_HEAD.size :]))

    def recall(self) -> bool:
        """Send the verdicts that the disk cache has, after their plans. Return whether to look again."""
        with self._lock:
            for key, (until, numbers) in list(self._unrecalled.items()):
                if (kept := _KEPT.get(key)) or time.monotonic() > until:
                    del self._unrecalled[key]
                if kept:
                    self._offers.recall_all()
                    for number in numbers:
                        self._send_first(number, *kept)
            return bool(self._unrecalled)

    def propose(self, number: int, plans: Collection[str], verdict: Verdict) -> None:
        """Give a verdict on a twin of these plans, unless one has been measured."""
        with self._lock:
            graph, names = self._graphs[number], tuple(sorted(plans))
            if (kept := _KEPT.get(graph.key)) is None or kept[1] != names:
                kept = _KEPT.put(graph.key, (int(verdict), names)) if names else (verdict, names)
            self._send_first(number, *kept)

    def send(self, number: int, verdict: int) -> None:
        self._offers.channel.send(Order.TWIN, words(number, verdict))

    def _send_first(self, number: int, verdict: int, plans: tuple[str, ...]) -> None:
        if self._graphs[number].plans is None:
            self._graphs[number].plans = plans
            self.send(number, verdict)

    def _note_time(self, number: int, is_twin: int, milliseconds: float) -> None:
        graph = self._graphs[number]
        graph.seconds[is_twin].append(milliseconds / 1000)
        if sum(map(len, graph.seconds)) == _TIMED_LAUNCHES:
            verdict = Verdict.KEEP if fastest([min(each) for each in graph.seconds]) else Verdict.DROP
            if (kept := _KEPT.get(graph.key)) and kept[1] == graph.plans:
                _KEPT.put(graph.key, (int(verdict), kept[1]))
            self.send(number, verdict)
