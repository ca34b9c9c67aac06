"""Decides when a queue's commands go out.

Outside a region each runs at once. Where the caller waits for plans, all are held until a flush. Where nobody waits,
a launch is held only while it follows a known plan, and a `Watcher` looks for more. Either way, a stretch of a known
loop goes out as soon as it is complete, so that the device works while the host goes on.
"""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from kfuse.backends.device import Device, Stream
from kfuse.counters import COUNTERS
from kfuse.report.history import History
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.allocation import AllocationError
from kfuse.scheduler.memory.views import View
from kfuse.scheduler.plans.cache import wait_for
from kfuse.scheduler.plans.index import Prefix
from kfuse.scheduler.plans.keys import part_at
from kfuse.scheduler.plans.stretches import SHORT, Stretch
from kfuse.scheduler.plans.trace import Trace
from kfuse.scheduler.plans.watcher import Watcher
from kfuse.scheduler.submitter import Submitter, Work

MOST_PENDING = 4096
_NOTHING = Prefix()  # an empty trie, which no launch follows
_MOST_RETRIED = 16  # of the launches that led to no plan, the last may start another
_MOST_MISSES = 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 64, 16_384  # launches

Lock = AbstractContextManager[object]


class OpenRegion(History):
    """A region's history, and how it waits for plans."""

    __slots__ = ("wait", "waits_until")
    wait: bool | None
    waits_until: float
    """The number of its first launch that does not wait."""


class Dispatcher(Submitter):
    """Holds a queue's commands while they may fuse.

    The caller holds the device's lock, except for the methods that are given it: they free it while they wait.
    """

    __slots__ = ("_next_look", "_prefix", "_waits", "is_due")  # `repeat` reads these

    def __init__(self, device: Device, stream: Stream) -> None:
        self.regions: list[OpenRegion] = []
        """Those that are open, innermost last."""
        super().__init__(device, stream, self.regions)
        self.fuses = self._waits = False
        self.is_due = False
        """Whether `advance` has something to do."""
        self._watcher, self._next_look = Watcher(self.planning), math.inf
        self._root = self._prefix = _NOTHING
        self._start = 0
        """The pending commands from here on lead from `_root` to `_prefix`. That is a hint: the matcher decides."""
        self._misses, self._pause, self._resumes_at, self._plans_seen = 0, _SHORTEST_PAUSE, 0, 0

    # Regions

    def open(self, region: OpenRegion) -> None:
        is_gpu = self.planning.device.is_hardware
        patience = SHORT if region.wait is None and is_gpu else 0 if region.wait is False else math.inf
        region.waits_until = self.pending.first + patience
        self.regions.append(region)
        self._start_batch()

    def close(self, region: OpenRegion) -> None:
        try:
            if self.pending.commands:  # left by an interrupt
                self.run_as_written()
        finally:
            self.regions.remove(region)
            self._start_batch()

    # Commands

    def accept(self, command: Command) -> int:
        """Hold a command or run it, and return its number. The caller then calls `advance` if that `is_due`."""
        pending = self.pending
        commands = pending.commands
        number = pending.first + len(commands)
        if number >= self._next_look:
            self._look(command, number)
        config = command.config
        if (prefix := self._prefix.following.get(config)) is not None:
            commands.append(command)
            self._prefix = prefix
            if prefix.ends_a_stretch or not (self._waits or prefix.following):
                self.is_due = True
        elif self._waits:
            commands.append(command)
            self._prefix = prefix = self._root.following.get(config, self._root)
            self._start = len(commands) - (prefix is not self._root)
        elif commands:
            commands.append(command)
            self._prefix, self.is_due = _NOTHING, True
        else:
            try:
                command.run(self._stream)
            except AllocationError:
                if not self.fuses:
                    raise
                commands.append(command)
                self._wait_from_now()
                return number
            pending.first += 1
            for region in self.regions:
                region.add(config.without_a_plan if self.fuses else config.as_written)
        return number

    def order_next(self, earlier: Sequence[int]) -> None:
        """Put the next command behind those with these numbers."""
        first, position = self.pending.first, len(self.pending.commands)
        self.pending.orderings += [(number - first, position) for number in earlier if number >= first]
        if not self._waits:
            self._watcher.note_orderings(earlier, first + position)

    def discard(self, lock: Lock, views: Iterable[View]) -> None:
        if not self._waits:
            self._watcher.note_discards(views)
        if position := len(self.pending.commands):
            discards = self.pending.discards
            discards += zip(itertools.repeat(position), views)
            if len(discards) >= MOST_PENDING * 16:
                self.flush(lock, "a full batch")
        elif self._stream.heeds_discards:
            self.forget(views)

    # Submitting

    def flush(self, lock: Lock, cause: str | None, *, fuse: bool = True, ending: OpenRegion | None = None) -> None:
        """Submit what is pending. `cause` says what forced that, to every region but one that is `ending`."""
        with lock:
            if self.fuses and not self._waits:
                self._watcher.end_batch(is_last=ending is not None)
            elif not self.pending.commands:
                return
            if count := len(self.pending.commands):
                for region in self.regions:
                    if cause and region is not ending:
                        region.blame(cause)
                if not fuse:
                    self.run_as_written()
                elif self._prefix.plans and (known := self.match(self._prefix, 0, count, is_flush=True)):
                    self.run_known(*known, waits=self._waits)
                elif not self._waits:
                    self._run_unless_known(is_flush=True)
            if not self.pending.commands:
                if ending is None:
                    self._start_batch()
                else:
                    self.close(ending)
                return
            work = self.prepare()
        self._wait_and_run(lock, work)

    def advance(self, lock: Lock) -> None:
        """Submit what has become complete, or too much."""
        with lock:
            self.is_due, count = False, len(self.pending.commands)
            if not self._waits:
                self._run_unless_known(is_flush=False)
                return
            if count >= MOST_PENDING:
                for region in self.regions:
                    region.blame("a full batch")
                work = self.prepare(keep=MOST_PENDING // 16)  # their step may be incomplete, and its temporaries alive
            elif not self._prefix.ends_a_stretch:
                return
            elif not self._start:
                if self._run_if_known(self._prefix, count, looks_further=True):
                    self._find_prefix()
                return
            elif self.match(self._prefix, self._start, count):
                work = self.prepare(stop=self._start)  # what came before the loop
            else:
                return
        self._wait_and_run(lock, work)
        if self._prefix.ends_a_stretch and not self._start:
            self.advance(lock)

    def _wait_and_run(self, lock: Lock, work: Work) -> None:
        wait_for(work.found)
        with lock:
            if not work.is_for(self.pending):  # another thread has been at work, and now waits in turn
                self.planning.receive(work.found)
                work = self.prepare()
                wait_for(work.found)
            try:
                self.run(work, waits=True)
            finally:
                self._find_prefix()

    def _run_if_known(self, prefix: Prefix, count: int, *, looks_further: bool) -> bool:
        """Run the first commands, which lead to `prefix`, if they have a plan. That may leave the last ones pending."""
        if known := self.match(prefix, 0, count):
            self.run_known(*known, waits=self._waits)
            return True
        if not looks_further or not (self._waits or self._watcher.has_time):
            return False
        begun, work = time.perf_counter(), Work(self.pending)
        part = part_at(Trace.of(self.pending), Stretch(0, prefix.plans[0].key.length if prefix.plans else count, count))
        if (plan := (self.planning.cache.get if self._waits else self._watcher.ask_for)(part.key)) is None:
            self._watcher.charge(begun)
            return False
        work.parts, work.found = [part], [plan]
        COUNTERS.plan_hits += 1
        self.run(work, waits=self._waits)
        return True

    def _run_unless_known(self, *, is_flush: bool) -> None:
        """Where nobody waits: run what has a plan by that, and what can have none as written."""
        has_missed = False
        while commands := self.pending.commands:
            first, (prefix, count) = self.pending.first, self._walk()
            may_grow = count == len(commands) and not is_flush
            is_complete = prefix.ends_a_stretch or (not may_grow and bool(prefix.plans or count == len(commands)))
            if (is_complete or (may_grow and not prefix.following)) and self._run_if_known(
                prefix, count, looks_further=is_complete
            ):
                self._misses, self._pause = 0, _SHORTEST_PAUSE
                if prefix.ends_a_stretch:
                    self._watcher.note_stretch(first, self.pending.first)
                continue
            if may_grow and (prefix.following or not is_complete):
                break
            if count and not has_missed:
                has_missed = True
                self._note_miss()
            try:
                is_hopeless = is_flush or self._root is _NOTHING
                self.run_without_a_plan(len(commands) if is_hopeless else max(len(commands) - _MOST_RETRIED, 1))
            except AllocationError:
                self._wait_from_now()
                return
        self._find_prefix()

    # Modes

    def _start_batch(self) -> None:
        """Nothing is pending. Take on the ways of the innermost region."""
        region = self.regions[-1] if self.regions else None
        if region is None or region.why_unfused:
            self.fuses = self._waits = False
            self._root = self._prefix = _NOTHING
            self._next_look = math.inf
            return
        first = self.pending.first
        self.fuses, self._waits, self._start = True, first < region.waits_until, 0
        if self._waits:
            self._root = self._prefix = self.planning.index.root
            full = first + MOST_PENDING - 1
            self._next_look = full if full < region.waits_until else region.waits_until
        else:
            self._watcher.start_batch(self.pending)
            self._resume_if_due(first)
            self._prefix = self._root

    def _look(self, command: Command, number: int) -> None:
        """Do what is not worth a test at every launch: notice a full batch or the end of waiting, and watch."""
        if self._waits and self.regions and number < (waits_until := self.regions[-1].waits_until):
            full = self.pending.first + MOST_PENDING - 1
            self.is_due |= number >= full
            self._next_look = min(full, waits_until)
            return
        if self._waits:
            self._waits, self._prefix = False, _NOTHING if self._start else self._prefix
            self._watcher.start_batch(self.pending)
        if number >= self._watcher.due:
            self._watcher.note(command, number)
        self._resume_if_due(number)

    def _wait_from_now(self) -> None:
        """Running as written needs more memory than there is, and a plan may need less."""
        self.regions[-1].waits_until, self._waits, self._next_look = math.inf, True, 0
        self._root = self.planning.index.root
        self._find_prefix()

    def _note_miss(self) -> None:
        """Holding launches in vain costs time, so after some misses in a row none is held for a while."""
        self._misses += 1
        if self._misses >= _MOST_MISSES:
            self._root, self._resumes_at = _NOTHING, self.pending.first + self._pause
            self._misses, self._pause, self._next_look = 0, min(2 * self._pause, _LONGEST_PAUSE), 0

    def _resume_if_due(self, number: int) -> None:
        index = self.planning.index
        if index.additions != self._plans_seen:
            self._plans_seen, self._resumes_at = index.additions, 0
        is_paused = number < self._resumes_at
        self._root = _NOTHING if is_paused else index.root
        self._next_look = min(self._watcher.due, self._resumes_at if is_paused else math.inf)
        if not self.pending.commands:
            self._prefix = self._root

    def _walk(self) -> tuple[Prefix, int]:
        """Return how far the pending commands follow known plans, and how many do."""
        prefix = self._root
        for count, command in enumerate(self.pending.commands):
            if (following := prefix.following.get(command.config)) is None:
                return prefix, count
            prefix = following
        return prefix, len(self.pending.commands)

    def _find_prefix(self) -> None:
        """Set `_prefix` and `_start` anew, after some commands have gone out."""
        prefix, count = self._walk()
        pending = len(self.pending.commands)
        self._prefix, self._start = (prefix, 0) if count == pending else (self._root, pending)
