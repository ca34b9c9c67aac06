"""Which of a block's accesses are ordered, for sim: vector clocks over the lanes of a warp, and over warps.

Two levels are enough, since a meeting stays within a warp and a barrier takes whole warps. *Signals*, the atomic and
volatile accesses, are followed only roughly, and in doubt order too much: once any thread has polled, all that came
before a thread's last signal or fence is behind everybody.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kfuse.backends.host.code import Slot, Term, each_bit
from kfuse.backends.host.records import Record, State
from kfuse.backends.host.watch import WARPS, watch_of
from kfuse.frontends.architectures import WARP_SIZE
from kfuse.ir.types import I32, I64


class Ordering:
    """Emits the code that keeps and reads the clocks. An access is behind every time greater than its own."""

    def __init__(self, worker: Record) -> None:
        self.code, self.worker, self.watch = worker.code, worker, watch_of(worker)

    def tick(self) -> None:
        self.watch["now"] += 1

    @contextmanager
    def when_unordered(self, time: Term, owner: Term, rank: Term) -> Iterator[None]:
        """Run what is built inside unless an access by the thread `owner` is behind the thread `rank`."""
        code, watch = self.code, self.watch
        with code.when((time >= watch["settled"]) & owner.differs(rank)):
            warp, owners_warp = rank / WARP_SIZE, owner / WARP_SIZE
            by_lane = self._lane_clock(rank, owner % WARP_SIZE).value.where(warp.equals(owners_warp), 0)
            by_signal = watch["published", owner].apply("umax", watch["relayed"]).apply("umin", watch["polled"])
            with code.when(
                (time >= self._warp_clock(warp, owners_warp).value) & (time >= by_lane) & (time >= by_signal)
            ):
                yield

    def meet(self, warp: Term, lanes: Term, done: Term) -> None:
        """Put behind `lanes` the accesses of the lanes `done` and of those that have exited, and each other's past."""
        code, first, now = self.code, warp * WARP_SIZE, self.watch["now"]
        exited = self.worker.part("warps", warp)["lanes", State.EXITED]
        with each_bit(lanes) as lane:
            self.watch["synced", first + lane] = now
        is_whole = lanes.differs(0) & (lanes | exited).equals(-1)
        with code.when(is_whole):
            self._warp_clock(warp, warp).value = now
        with code.when(~is_whole & lanes.differs(0)), code.count(code.constant(I32, WARP_SIZE)) as column:
            latest = code.variable(I64, now.where(((done | exited) >> column & 1).differs(0), 0))
            with each_bit(lanes) as lane:
                _advance(latest, self._lane_clock(first + lane, column).value)
            with each_bit(lanes) as lane:
                self._lane_clock(first + lane, column).value = latest.value

    def arrive(self, warp: Term, barrier: Term) -> None:
        self.meet(warp, warp.like(-1), warp.like(-1))
        with self.code.count(self.code.constant(I32, WARPS)) as other:
            _advance(self._barrier_clock(barrier, other), self._warp_clock(warp, other).value)

    def pass_barrier(self, warp: Term, barrier: Term) -> None:
        self.watch["passed", warp] = now = self.watch["now"]
        with self.code.count(self.code.constant(I32, WARPS)) as other:
            _advance(self._warp_clock(warp, other), self._barrier_clock(barrier, other).value)
        with self.code.count(self.code.constant(I32, WARP_SIZE)) as lane:
            self.watch["synced", warp * WARP_SIZE + lane] = now

    def close(self, barrier: Term, is_for_all: Term) -> None:
        """Other warps may use it next. One for all threads also stands behind the warps that have exited."""
        self.watch["settled"] = self.watch["now"].where(is_for_all, self.watch["settled"])
        with self.code.count(self.code.constant(I32, WARPS)) as other:
            self._barrier_clock(barrier, other).value = 0

    def publish(self, rank: Term) -> None:
        """What the thread has waited for goes along with its own accesses."""
        self.tick()
        self.watch["published", rank] = self.watch["now"]
        _advance(self.watch.slot("relayed"), self.watch["synced", rank])

    def poll(self) -> None:
        self.tick()
        self.watch["polled"] = self.watch["now"]

    def horizons(self, rank: Term) -> tuple[Term, Term]:
        """Return the times from which on no access is behind a thread: of its own warp, and of the others."""
        floor = self.watch["began"].apply("umax", self.watch["polled"])
        own_warp = self.watch["synced", rank].apply("umax", floor)
        return own_warp, self.watch["passed", rank / WARP_SIZE].apply("umax", floor)

    def _lane_clock(self, rank: Term, lane: Term) -> Slot:
        return self.watch.slot(("lane_clocks", rank * WARP_SIZE + lane))

    def _warp_clock(self, warp: Term, other: Term) -> Slot:
        return self.watch.slot(("warp_clocks", warp * WARPS + other))

    def _barrier_clock(self, barrier: Term, warp: Term) -> Slot:
        return self.watch.slot(("barrier_clocks", barrier * WARPS + warp))


def _advance(clock: Slot, time: Term) -> None:
    clock.value = clock.value.apply("umax", time)
