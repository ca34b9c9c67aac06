"""Finds races in shared memory, on sim.

A read *races* if it could as well have seen another value: `ordering` does not order it with a write that changes the
value, or it reads what two such writes have left. Atomic and volatile writes do not race with each other, and a poll
is meant to see either value.

Real kernels have many harmless races, and so do compilers' speculative loads. So this only counts them, and `replay`
then runs the block again in other views, in which those reads get the other value.

Shared memory is watched in *grains* of 1, 2 or 4 bytes, such that no access of the kernel splits one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kfuse.backends.host.code import Code, Slot, Term
from kfuse.backends.host.faults import Access
from kfuse.backends.host.intrinsics import ACCESSED, FENCED
from kfuse.backends.host.ordering import Ordering
from kfuse.backends.host.records import MAX_THREADS, THREAD, WORKER, Record, launch_of, thread_of, worker_of
from kfuse.backends.host.watch import View, watch_of
from kfuse.frontends.architectures import WARP_SIZE
from kfuse.ir.model import Module
from kfuse.ir.types import I32, I64, PTR
from kfuse.ir.values import FALSE, TRUE, Value

WIDEST_GRAIN = 4


class Visit(NamedTuple):
    """An access as a shadow keeps it, in one word."""

    time: Term
    is_signal: Term
    rank: Term

    @classmethod
    def of(cls, word: Term) -> "Visit":
        return cls(word / (2 * MAX_THREADS), (word & MAX_THREADS).differs(0), word.to(I32) % MAX_THREADS)

    @property
    def word(self) -> Term:
        return (self.time * 2 + self.is_signal.to(I64)) * MAX_THREADS + self.rank.to(I64)


class _Grain(NamedTuple):
    number: Term
    shadow: Record
    foresight: Record


def build_hooks(module: Module) -> None:
    """Define what a kernel calls after a watched access, and at a fence."""
    context = {WORKER.name: PTR, THREAD.name: PTR}
    code = Code.define(module, ACCESSED, **context)
    Races(code, watch_of(worker_of(code))["access"]).finish()
    code.ret()
    code = Code.define(module, FENCED, **context)
    Ordering(worker_of(code)).publish(thread_of(code)["rank"])
    code.ret()


class Races:
    """Emits the code around one access of the current thread."""

    def __init__(self, code: Code, access: Term) -> None:
        self.code, self.worker, self.access = code, worker_of(code), access
        self.watch, self.ordering = watch_of(self.worker), Ordering(self.worker)
        self.grain, self.rank = launch_of(self.worker)["grain"], thread_of(code)["rank"]
        self.mask = self.grain.like(-1) >> (self.grain.like(WIDEST_GRAIN) - self.grain) * 8

    def begin(self, address: Term, size: Term) -> None:
        """Before an access to shared memory: look for the races of a read, and show it what the view asks for."""
        code, watch = self.code, self.watch
        shift = self.grain.apply("cttz", FALSE)
        watch["first"] = (address - self.worker["shared"].bits).to(I32) >> shift
        watch["count"], watch["access"] = size.to(I32) >> shift, self.access
        view = watch["view"].where(watch["swaps"] < watch["most_swaps"], View.AS_RUN)
        with self._each_grain() as grain:
            grain.shadow["actual"] = grain.shadow["shown"] = self._value(grain)
            with code.when(~self._has(Access.WRITE) | self._has(Access.UPDATE)):
                self._look_back(grain, view)
            with code.when(~self._has(Access.WRITE)):
                with code.when(view.equals(View.EARLY)):
                    self._look_ahead(grain)
                self._note_read(grain.shadow)
        with code.when(~self._has(Access.WRITE) & view.equals(View.AS_RUN)):
            watch["count"] = 0  # there is nothing to finish

    def finish(self) -> None:
        """After it: take back a value that was only shown, and look for the races of a write."""
        code = self.code
        with self._each_grain() as grain:
            shown = grain.shadow["shown"]
            with code.when(shown.differs(grain.shadow["actual"]) & shown.equals(self._value(grain))):
                self._put(grain, grain.shadow["actual"])
            with code.when(self._has(Access.WRITE)):
                self._note_write(grain)
        self.watch["count"] = 0  # the next access may turn out to be to other memory

    def _look_back(self, grain: _Grain, view: Term) -> None:
        code, shadow, write = self.code, grain.shadow, Visit.of(grain.shadow["write"])

        def doubt(rank: Term, both_write: Value) -> None:
            with code.when(shadow["overwritten"].differs(shadow["actual"])):
                self._count(grain, rank, write.rank, both_write)
                with code.when(view.equals(View.STALE)):
                    self._swap(grain, shadow["overwritten"], rank, write.rank, both_write)

        is_contested = shadow["rival"].differs(0) & (write.time >= self.watch["began"])
        with code.when(is_contested):
            doubt(shadow["rival"] - 1, TRUE)
        with code.when(~is_contested), self._when_racing(write):
            doubt(self.rank, FALSE)

    def _look_ahead(self, grain: _Grain) -> None:
        """The foreseen write must be the next one, and nothing may order this read before it."""
        watch, foresight, began = self.watch, grain.foresight, self.watch["began"]
        writer = foresight["rank"]
        is_lane = (writer / WARP_SIZE).equals(self.rank / WARP_SIZE)
        start = began + foresight["since_sync"].where(is_lane, foresight["since_barrier"])
        is_due = (start <= watch["now"]) & (watch["now"] <= began + foresight["time"])
        is_due &= foresight["replaced"].equals(grain.shadow["actual"])
        with self.code.when(foresight["run"].equals(watch["recorded"]) & writer.differs(self.rank) & is_due):
            self._swap(grain, foresight["value"], self.rank, writer, FALSE)

    def _note_read(self, shadow: Record) -> None:
        last = shadow["read"]
        reader = Visit.of(last).rank
        is_lane = (reader / WARP_SIZE).equals(self.rank / WARP_SIZE)
        shadow["other_lane"] = last.where(is_lane & reader.differs(self.rank), shadow["other_lane"])
        shadow["other_warp"] = shadow["other_warp"].where(is_lane, last)
        shadow["read"] = self._visit().word

    def _note_write(self, grain: _Grain) -> None:
        code, shadow, value = self.code, grain.shadow, self._value(grain)
        changes, last = value.differs(shadow["actual"]), Visit.of(shadow["write"])
        for name in ("read", "other_lane", "other_warp"):
            with code.when(changes), self._when_racing(Visit.of(shadow[name])):
                self._count(grain, Visit.of(shadow[name]).rank, self.rank, FALSE)
                self._foresee(grain, value)
            shadow[name] = 0
        rival = code.variable(I32, 0)
        with self._when_racing(last):
            rival.value = last.rank + 1
        # A write that agrees with one side of a race settles nothing.
        with code.when(changes | rival.value.equals(0) | shadow["rival"].equals(0)):
            shadow["overwritten"] = shadow["actual"]
            shadow["rival"] = rival.value.where(changes, 0)
            shadow["write"] = self._visit().word

    def _foresee(self, grain: _Grain, value: Term) -> None:
        watch, foresight, began = self.watch, grain.foresight, self.watch["began"]
        with self.code.when(watch["view"].equals(View.AS_RUN) & foresight["run"].differs(began)):
            foresight["run"], foresight["time"] = began, watch["now"] - began
            foresight["since_sync"], foresight["since_barrier"] = (t - began for t in self.ordering.horizons(self.rank))
            foresight["rank"], foresight["replaced"], foresight["value"] = self.rank, grain.shadow["actual"], value

    @contextmanager
    def _when_racing(self, other: Visit) -> Iterator[None]:
        with (
            self.ordering.when_unordered(other.time, other.rank, self.rank),
            self.code.when(~(other.is_signal & self._has(Access.SIGNAL))),
        ):
            yield

    def _count(self, grain: _Grain, rank: Term, writer: Term, both_write: Value) -> None:
        with self.code.when(self.watch["view"].equals(View.AS_RUN)):
            self.worker["races"] += 1
            self._describe(grain, rank, writer, both_write)

    def _swap(self, grain: _Grain, value: Term, rank: Term, writer: Term, both_write: Value) -> None:
        self.watch["swaps"] += 1
        self._describe(grain, rank, writer, both_write)
        grain.shadow["shown"] = value
        self._put(grain, value)

    def _describe(self, grain: _Grain, rank: Term, writer: Term, both_write: Value) -> None:
        race = self.watch.part("race")
        race["rank"], race["writer"], race["both_write"] = rank, writer, self.code.resize(both_write, I32)
        race["offset"] = grain.number * self.grain

    def _visit(self) -> Visit:
        """A signal is among what it publishes, and the clock has ticked for that already."""
        is_signal = self._has(Access.SIGNAL)
        return Visit(self.watch["now"] - is_signal.to(I64), is_signal, self.rank)

    def _has(self, flag: Access) -> Term:
        return (self.access & flag).differs(0)

    @contextmanager
    def _each_grain(self) -> Iterator[_Grain]:
        with self.code.count(self.watch["count"]) as step:
            index = self.watch["first"] + step
            yield _Grain(index, self.watch.part("shadows", index), self.watch.part("foresights", index))

    def _word(self, grain: _Grain) -> tuple[Slot, Term]:
        """Return the aligned word that holds a grain, and the grain's first bit in it."""
        offset = grain.number * self.grain
        return Slot(self.worker["shared"] + (offset & -WIDEST_GRAIN), I32), offset % WIDEST_GRAIN * 8

    def _value(self, grain: _Grain) -> Term:
        word, shift = self._word(grain)
        return word.value >> shift & self.mask

    def _put(self, grain: _Grain, value: Term) -> None:
        word, shift = self._word(grain)
        word.value = word.value & ~(self.mask << shift) | value << shift
