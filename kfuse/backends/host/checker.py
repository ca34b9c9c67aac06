"""The runtime function `CHECK`, which sim calls before every memory access. `checks` inserts the calls.

A launch must not write what it also reads with a read-only load (`ld.global.nc`). To find that, each byte of an
allocation has a *mark* of one byte: the number of the last launch that did either, and a bit that says which. The
numbers repeat after an *era* of `_ERA` launches, so an allocation's marks are wiped at its first use in a new era.

A thread that polls the same value again and again, while no thread of its block makes any other access, is stalled.
"""

from kfuse.backends.host.code import Code, Slot, Term
from kfuse.backends.host.faults import MOST_IDLE_POLLS, SPACE_SHIFT, Access, fail
from kfuse.backends.host.intrinsics import CHECK, in_local_memory, in_shared_memory
from kfuse.backends.host.journal import note_write
from kfuse.backends.host.ordering import Ordering
from kfuse.backends.host.races import Races
from kfuse.backends.host.records import (
    HINTS,
    THREAD,
    WORKER,
    Extent,
    Fault,
    Record,
    TracedAccess,
    launch_of,
    thread_of,
    worker_of,
)
from kfuse.backends.host.watch import watch_of
from kfuse.ir.model import Module
from kfuse.ir.types import GENERIC, I8, I32, I64, LOCAL, PTR, SHARED, VOID
from kfuse.ir.values import FALSE, integer

_ERA = 127


def build_check(module: Module) -> None:
    """Define `CHECK`, which returns if an access is allowed, and fails the kernel if not."""
    context = {WORKER.name: PTR, THREAD.name: PTR}
    code = Code.define(module, CHECK, **context, address=I64, size=I64, access=I32, alignment=I32, site=I32)
    _Check(code).build()


class _Check:
    """Builds the body of `CHECK`."""

    def __init__(self, code: Code) -> None:
        self.code, self.worker = code, worker_of(code)
        self.launch = launch_of(self.worker)
        self.address, self.size, self.access, self.alignment, self.site = code.arguments[2:]

    def build(self) -> None:
        code, first, last = self.code, self.address, self.address + self.size - 1
        with code.when(self.size.equals(0)):
            code.ret()
        with code.when((first & (self.alignment.to(I64) - 1)).differs(0)):
            self._fail(Fault.MISALIGNED)
        with code.when(self._has(Access.SIGNAL | Access.POLL) & self.launch["grain"].differs(0)):
            self._signal()
        space = self.access >> SPACE_SHIFT
        with code.when(space.differs(SHARED) & space.differs(LOCAL)):
            self._return_if_allocated()
            variables = Record(Extent, self.launch["variables"])
            with (
                code.count(self.launch["variable_count"]) as index,
                code.when(self._within(variables.neighbour(index))),
            ):
                self._journal()
                self._accept()
        in_arguments = first - self.launch["arguments"].bits
        with code.when((in_arguments < self.launch["argument_bytes"]) & ~self._has(Access.WRITE)):
            code.ret()
        for number, holds in ((SHARED, in_shared_memory), (LOCAL, in_local_memory)):
            with code.when((space.equals(number) | space.equals(GENERIC)) & holds(code, first) & holds(code, last)):
                if number == SHARED:
                    with code.when(self._has(Access.WATCHED)):
                        Races(code, self.access).begin(self.address, self.size)
                self._accept()
        self._fail(Fault.OUT_OF_BOUNDS)

    def _fail(self, fault: Fault) -> None:
        details = self.address, self.size, self.access, self.alignment, self.site
        fail(self.worker, thread_of(self.code)["rank"], fault, *details)
        self.code.unreachable()

    def _has(self, flags: Access) -> Term:
        return (self.access & flags).differs(0)

    def _signal(self) -> None:
        ordering = Ordering(self.worker)
        with self.code.when(self._has(Access.POLL)):
            ordering.poll()
        with self.code.when(self._has(Access.SIGNAL)):
            ordering.publish(thread_of(self.code)["rank"])

    def _journal(self) -> None:
        with self.code.when(self._has(Access.WRITE) & self.launch["grain"].differs(0)):
            note_write(watch_of(self.worker), self.address, self.size)

    def _accept(self) -> None:
        """Return from the check, unless the thread is stalled. Any access but an unchanged poll is progress."""
        code, worker, thread = self.code, self.worker, thread_of(self.code)
        with code.when(~self._has(Access.POLL)):
            worker["progress"] += 1
            code.ret()
        seen = self.address << 8 | Slot(self.address.cast("inttoptr", PTR), I8).value.to(I64)  # the low byte counts
        worker["progress"] += seen.differs(thread["polled"]).to(I64)
        thread["idle_polls"] = (thread["idle_polls"] + 1).where(worker["progress"].equals(thread["polled_at"]), 0)
        thread["polled"], thread["polled_at"] = seen, worker["progress"]
        with code.when(thread["idle_polls"] >= MOST_IDLE_POLLS):
            self._fail(Fault.STALL)
        code.ret()

    def _trace(self) -> None:
        """Add the access to the launch's trace."""
        length, thread = self.launch["trace_length"], thread_of(self.code)
        self.launch["trace_length"] = length + 1
        with self.code.when(length < self.launch["trace_capacity"]):
            entry = Record(TracedAccess, self.launch["trace"]).neighbour(length)
            for axis in "xyz":
                entry[f"ctaid_{axis}"], entry[f"tid_{axis}"] = self.worker[f"ctaid_{axis}"], thread[f"tid_{axis}"]
            entry["address"], entry["size"] = self.address, self.size
            entry["writes"] = (self.access & Access.WRITE).to(I64)

    def _within(self, extent: Record) -> Term:
        offset = self.address - extent["start"]
        return (offset < extent["size"]) & (self.size <= extent["size"] - offset)

    def _return_if_allocated(self) -> None:
        """Try the allocation that this access hit last, then search. The table starts with an empty extent at 0."""
        code, table = self.code, Record(Extent, self.launch["allocations"])
        count, hint = self.launch["allocation_count"].to(I32), self.worker.slot(("hints", self.site % HINTS))
        low = code.variable(I32, hint.value.where(hint.value < count, 0))
        with code.when(~self._within(table.neighbour(low.value))):
            low.value, high = 0, code.variable(I32, count)
            with code.repeat(lambda: high.value - low.value > 1):
                middle = (low.value + high.value) >> 1
                below = table.neighbour(middle)["start"] <= self.address
                low.value, high.value = middle.where(below, low.value), high.value.where(below, middle)
            hint.value = low.value
        allocation = table.neighbour(low.value)
        with code.when(self._within(allocation)):
            with code.when(self._has(Access.MARKED)):
                self._mark(allocation)
            with code.when(self.launch["trace_capacity"].differs(0)):
                self._trace()
            self._journal()
            self._accept()

    def _mark(self, allocation: Record) -> None:
        """Mark the bytes, and fail if this launch has left the opposite mark on one."""
        code, number, length = self.code, self.launch["number"], allocation["size"]
        with code.when(allocation["marks_era"].differs(number / _ERA + 1)):
            allocation["marks_era"] = number / _ERA + 1
            all_marks = (allocation["start"] + length).cast("inttoptr", PTR)
            code.call(VOID, "llvm.memset.p0.i64", all_marks, integer(I8, 0), length, FALSE)
        mine = (number % _ERA + 1).to(I8) << 1 | (self.access & Access.WRITE).to(I8)
        marks = (self.address + length).cast("inttoptr", PTR)
        with code.count(self.size) as index:
            mark = Slot(marks + index, I8)
            with code.when(mark.value.equals(mine ^ 1)):
                self._fail(Fault.READ_ONLY_CONFLICT)
            mark.value = mine
