"""Decides whether a CUDA graph of the program's gets a fused twin, and keeps it. graphs.c builds it."""

import enum

from kfuse.cache import Shelf
from kfuse.interop.driver.commands import Piece, Seen
from kfuse.interop.driver.context import Context
from kfuse.interop.driver.messages import Channel, Order, words
from kfuse.scheduler.plans.noise import fastest
from kfuse.scheduler.plans.ready import ReadyPlan

_TIMED_LAUNCHES = 8  # as in graphs.c
_IS_FASTER: Shelf[bool] = Shelf("twin")


class Verdict(enum.IntEnum):
    TRY = 2
    KEEP = 3
    DROP = 4


class Twin:
    def __init__(self, number: int, context: Context, channel: Channel) -> None:
        self._number, self._context, self._channel = number, context, channel
        self._entries: list[Seen] = []
        self._plans: set[str] = set()
        self._seconds: tuple[list[float], list[float]] = [], []
        """Of the original, and of the twin."""

    def study(self, entries: list[Seen]) -> None:
        """Order the plans. `advance` goes on from there."""
        self._entries = entries
        for run in self._context.translator.runs_in(entries):
            self._context.study(run, self._offer, has_start=True, has_end=True, at_first_sight=True)

    def advance(self) -> None:
        """Once no order is under way, ask for those that had to wait, or else tell the forwarder to build."""
        if self._entries and not self._context.orders:
            self.study(self._entries)
        if not self._entries or self._context.orders:
            return
        self._entries, is_faster = [], _IS_FASTER.get(self._key) if self._context.device.is_hardware else True
        self.decide(
            Verdict.DROP if not self._plans or is_faster is False else Verdict.KEEP if is_faster else Verdict.TRY
        )

    def note_time(self, is_twin: int, seconds: float) -> None:
        self._seconds[is_twin].append(seconds)
        if sum(map(len, self._seconds)) == _TIMED_LAUNCHES:
            is_faster = _IS_FASTER.put(self._key, bool(fastest([min(each) for each in self._seconds])))
            self.decide(Verdict.KEEP if is_faster else Verdict.DROP)

    def decide(self, verdict: Verdict) -> None:
        self._channel.send(Order.TWIN, words(self._number, verdict))

    @property
    def _key(self) -> object:
        return sorted(self._plans), self._context.device.description

    def _offer(self, piece: Piece, plan: ReadyPlan) -> None:
        if (entrant := self._context.offer(piece, plan)) and entrant.contest.gains:
            self._plans.add(plan.name)
