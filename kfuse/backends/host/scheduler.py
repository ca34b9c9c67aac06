"""The part of the runtime that runs a block's threads one by one, and lets them wait for each other.

A block runs in rounds. In each, every ready thread runs until it exits or suspends; then every meeting (of lanes of one
warp) and every barrier that is complete releases its threads. Results are published only between rounds, so a released
thread always reads them before they can change.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kfuse.backends.host.code import Code, Slot, Term, each_bit
from kfuse.backends.host.faults import fail
from kfuse.backends.host.ordering import Ordering
from kfuse.backends.host.records import (
    BARRIERS,
    Barrier,
    Fault,
    Record,
    State,
    Warp,
    Worker,
    launch_of,
    threads_per_block,
)
from kfuse.backends.host.watch import View, watch_of
from kfuse.frontends.architectures import WARP_SIZE
from kfuse.ir.model import Module
from kfuse.ir.types import I1, I8, I32, I64, PTR, VOID
from kfuse.ir.values import FALSE, TRUE

SCHEDULE = "kfuse.schedule"


def build_scheduler(module: Module, *, hostile: bool) -> None:
    """Define `SCHEDULE`. A hostile one shuffles the threads, poisons shared memory, and notes what is ordered."""
    code = Code.define(module, SCHEDULE, worker=PTR)
    block = _Block(Record(Worker, code.arguments[0]), hostile)
    block.reset()
    if hostile:
        block.worker["progress"] += 1  # polls of the block before do not count
        block.poison_shared_memory()
        block.begin_watch()
    started, ready = code.variable(I1, FALSE), code.variable(I1, TRUE)
    with code.repeat(lambda: ready.value, "round"):
        if hostile:
            block.shuffle()
        block.run_ready_threads(started.value)
        started.value = TRUE
        block.count_live_warps()
        with code.when(block.worker["live_warps"].equals(0)):
            code.ret()
        ready.value = block.release()
    block.report_deadlock()
    code.unreachable()


def _lowest(mask: Term) -> Term:
    return mask.apply("cttz", FALSE)


class _Block:
    """Builds the steps of `SCHEDULE`. Each method emits code that does what its name says."""

    def __init__(self, worker: Record, hostile: bool) -> None:
        self.hostile = hostile
        self.worker, self.code, self.launch = worker, worker.code, launch_of(worker)
        self.threads = threads_per_block(self.launch)
        self.warps = (self.threads + (WARP_SIZE - 1)) / WARP_SIZE

    def reset(self) -> None:
        code, worker = self.code, self.worker
        self._clear("barriers", code.constant(I32, ctypes.sizeof(Barrier) * BARRIERS))
        self._clear("warps", self.warps * ctypes.sizeof(Warp))
        with code.count(self.warps) as index:
            warp, lanes = worker.part("warps", index), (self.threads - index * WARP_SIZE).apply("umin", WARP_SIZE)
            present = lanes.like(-1) >> (lanes.like(WARP_SIZE) - lanes)
            warp["lanes", State.READY], warp["lanes", State.EXITED] = present, ~present
        rank, frames, frame_bytes = code.variable(I32, 0), worker["frames"], self.launch["frame_bytes"]
        with (
            code.count(self.launch["ntid_z"]) as z,
            code.count(self.launch["ntid_y"]) as y,
            code.count(self.launch["ntid_x"]) as x,
        ):
            thread = worker.part("threads", rank.value)
            thread["tid_x"], thread["tid_y"], thread["tid_z"], thread["rank"] = x, y, z, rank.value
            thread["frame"] = frames + rank.value.to(I64) * frame_bytes
            worker["order", rank.value] = rank.value
            rank.value += 1

    def _clear(self, array: str, size: Term) -> None:
        self.code.call(VOID, "llvm.memset.p0.i32", self.worker.locate(array)[0], self.code.constant(I8, 0), size, FALSE)

    def poison_shared_memory(self) -> None:
        shared = self.worker["shared"]
        with self.code.count((self.launch["total_shared"] + 7) / 8) as index:
            Slot(shared + index * 8, I64).value = self.launch["filler"].to(I64) * 0x0001_0001_0001_0001

    def begin_watch(self) -> None:
        with self.code.when(self.launch["grain"].differs(0)):
            watch = watch_of(self.worker)
            watch["now"] = watch["began"] = watch["settled"] = now = watch["now"] + 1
            watch["recorded"] = now.where(watch["view"].equals(View.AS_RUN), watch["recorded"])
            watch["journal_length"] = watch["count"] = 0

    def _order(self, note: Callable[[Ordering], None]) -> None:
        if self.hostile:
            with self.code.when(self.launch["grain"].differs(0)):
                note(Ordering(self.worker))

    def shuffle(self) -> None:
        """Fisher and Yates's shuffle, driven by the high bits of Knuth's linear congruential generator."""
        worker = self.worker
        with self.code.count(self.threads) as index:
            worker["random"] = state = worker["random"] * 6364136223846793005 + 1442695040888963407
            other = (state >> 32) * (index + 1).to(I64) >> 32
            worker["order", index], worker["order", other] = worker["order", other], worker["order", index]

    def run_ready_threads(self, started: Term) -> None:
        code, worker = self.code, self.worker
        with code.count(self.threads) as turn:
            rank = worker["order", turn]
            warp, bit = worker.part("warps", rank / WARP_SIZE), rank.like(1) << rank % WARP_SIZE
            with code.when((warp["lanes", State.READY] & bit).differs(0)):
                thread = worker.part("threads", rank)
                warp["lanes", State.READY] ^= bit
                thread["state"] = State.EXITED  # unless it suspends
                with code.when(started):
                    code.call(VOID, "llvm.coro.resume", thread["frame"])
                with code.when(~started):
                    code.call(I64, self.launch["start_thread"], worker.address, thread.address)
                warp["lanes", thread["state"]] |= bit

    def count_live_warps(self) -> None:
        self.worker["live_warps"] = 0
        with self.code.count(self.warps) as index:
            self.worker["live_warps"] += self.worker.part("warps", index)["lanes", State.EXITED].differs(-1).to(I32)

    def release(self) -> Term:
        """Complete what can be completed, and return whether any thread is ready."""
        code, worker = self.code, self.worker
        self._order(Ordering.tick)
        with code.count(self.warps) as index:
            self._keep_in_step(index)
        with code.count(self.warps) as index:
            self._complete_meetings(index)
            self._arrive(index)
        with code.count(code.constant(I32, BARRIERS)) as number:  # an exit can complete a barrier too
            self._open_if_complete(number)
        ready = code.variable(I32, 0)
        with code.count(self.warps) as index:
            ready.value |= worker.part("warps", index)["lanes", State.READY]
        return ready.value.differs(0)

    def _keep_in_step(self, index: Term) -> None:
        """Lanes that only let others run, as at a volatile access, go on behind their whole warp."""
        self._order(lambda ordering: ordering.meet(index, self._warp(index)[0]["lanes", State.READY], index.like(-1)))

    def _warp(self, index: Term) -> tuple[Record, Record]:
        """Return a warp and its first thread."""
        return self.worker.part("warps", index), self.worker.part("threads", index * WARP_SIZE)

    def _complete_meetings(self, index: Term) -> None:
        """Group the waiting lanes by their keys, and release each group that lacks no live lane."""
        code, (warp, first) = self.code, self._warp(index)
        unseen = code.variable(I32, warp["lanes", State.MEETING])
        with code.repeat(lambda: unseen.value.differs(0)):
            leader = first.neighbour(_lowest(unseen.value))
            peers = self._lanes_where(first, unseen.value, lambda thread: thread["key"].equals(leader["key"]))
            unseen.value &= ~peers
            with code.when((leader["needed"] & ~(peers | warp["lanes", State.EXITED])).equals(0)):
                ballot = self._ballot(first, peers)
                with each_lane(first, peers) as (thread, _):
                    thread["shown"], thread["peers"], thread["ballot"] = thread["offered"], peers, ballot
                warp["lanes", State.MEETING] &= ~peers
                warp["lanes", State.READY] |= peers
                self._order(lambda ordering: ordering.meet(index, peers, peers))

    def _arrive(self, index: Term) -> None:
        """As on a GPU, a warp arrives once all its live lanes have, and then counts as a whole warp."""
        warp, first = self._warp(index)
        syncing, arriving = warp["lanes", State.SYNCING], warp["lanes", State.ARRIVING]
        lanes = syncing | arriving
        with self.code.when(lanes.differs(0) & (lanes | warp["lanes", State.EXITED]).equals(-1)):
            leader = first.neighbour(_lowest(lanes))
            with self.code.when(
                self._lanes_where(first, lanes, lambda thread: thread["key"].equals(leader["key"])).equals(lanes)
            ):
                number = leader["key"].to(I32) % BARRIERS
                barrier = self.worker.part("barriers", number)
                barrier["needed"] = leader["needed"]
                barrier["arrived"] += WARP_SIZE
                barrier["votes"] += self._ballot(first, lanes).apply("ctpop")
                barrier["voters"] += lanes.apply("ctpop")
                warp["parked"], warp["barrier"] = syncing, number
                warp["lanes", State.SYNCING] = warp["lanes", State.ARRIVING] = 0
                warp["lanes", State.READY] |= arriving
                self._order(lambda ordering: ordering.arrive(index, number))
                self._open_if_complete(number)

    def _open_if_complete(self, number: Term) -> None:
        code, barrier = self.code, self.worker.part("barriers", number)
        needed = barrier["needed"].unless(barrier["needed"].equals(0), self.worker["live_warps"] * WARP_SIZE)
        with code.when(barrier["arrived"].differs(0) & (barrier["arrived"] >= needed)):
            with code.count(self.warps) as index:
                warp = self.worker.part("warps", index)
                with code.when(warp["parked"].differs(0) & warp["barrier"].equals(number)):
                    warp["lanes", State.READY] |= warp["parked"]
                    warp["parked"], warp["votes"], warp["voters"] = 0, barrier["votes"], barrier["voters"]
                    self._order(lambda ordering: ordering.pass_barrier(index, number))
            self._order(lambda ordering: ordering.close(number, barrier["needed"].equals(0)))
            barrier["arrived"] = barrier["votes"] = barrier["voters"] = 0

    def report_deadlock(self) -> None:
        with self.code.count(self.warps) as index:
            live = ~self.worker.part("warps", index)["lanes", State.EXITED]
            with self.code.when(live.differs(0)):
                fail(self.worker, index * WARP_SIZE + _lowest(live), Fault.DEADLOCK)

    def _ballot(self, first: Record, lanes: Term) -> Term:
        return self._lanes_where(first, lanes, lambda thread: thread["offered"].differs(0))

    def _lanes_where(self, first: Record, lanes: Term, holds: Callable[[Record], Term]) -> Term:
        found = self.code.variable(I32, 0)
        with each_lane(first, lanes) as (thread, lane):
            found.value |= holds(thread).to(I32) << lane
        return found.value


@contextmanager
def each_lane(first: Record, lanes: Term) -> Iterator[tuple[Record, Term]]:
    """Run what is built inside for the thread and the number of each lane in a mask. `first` is lane 0."""
    with each_bit(lanes) as lane:
        yield first.neighbour(lane), lane
