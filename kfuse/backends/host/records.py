"""The structures that Python, the runtime and lowered kernels share."""

from __future__ import annotations

import ctypes
import enum
import threading
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any

from kfuse.backends.host.code import Code, Operand, Slot, Term
from kfuse.frontends.architectures import WARP_SIZE
from kfuse.ir.types import I32, I64, PTR, Type
from kfuse.ir.values import Local, Value

MAX_THREADS = 1024
BARRIERS = 16
HINTS = 64
"""How many sites of accesses remember their last allocation apart from each other."""
POISON = 0x7FFB
"""Repeated, these 16 bits are a NaN in every float format, a huge integer and an impossible address."""

WORKER, THREAD = Local(PTR, "kfuse.worker"), Local(PTR, "kfuse.thread")
"""The first two parameters of every lowered function."""


class State(enum.IntEnum):
    """Why a thread gave control back to the scheduler."""

    READY = 0  # only to let others run
    EXITED = 1
    MEETING = 2  # waits for other lanes of its warp
    SYNCING = 3  # at a barrier, which it will wait for
    ARRIVING = 4  # at a barrier, which it will not wait for


class Fault(enum.IntEnum):
    """Why a kernel failed, and what the worker's `details` then hold."""

    NONE = 0
    TRAP = enum.auto()
    ASSERTION = enum.auto()  # details: text, file, line, function
    DEADLOCK = enum.auto()
    STALL = enum.auto()  # details: address
    STACK_OVERFLOW = enum.auto()
    MISALIGNED = enum.auto()  # details, here and below: address, size, `Access`, alignment, site
    OUT_OF_BOUNDS = enum.auto()
    READ_ONLY_CONFLICT = enum.auto()


def fields(of: type, names: str) -> list[tuple[str, type]]:
    return [(name, of) for name in names.split()]


class Launch(ctypes.Structure):
    """One launch, shared by the workers that run it."""

    _fields_ = (
        *fields(c_uint32, "nctaid_x nctaid_y nctaid_z ntid_x ntid_y ntid_z dynamic_shared total_shared"),
        ("arguments", ctypes.c_char_p),
        ("argument_bytes", c_uint64),
        ("run_block", c_void_p),  # void (worker)
        ("start_thread", c_void_p),  # i64 (worker, thread), if `run_block` is the scheduler
        ("vprintf", c_void_p),
        *fields(c_uint64, "frame_bytes blocks"),
        *fields(c_uint64, "chunk next_turn"),  # workers take `chunk` turns at a time
        # The rest is for sim. Turn `t` runs block `(t + block_shift) * block_stride % blocks`.
        *fields(c_uint64, "seed block_shift block_stride"),
        *fields(c_void_p, "allocations variables"),  # arrays of `Extent`, the first of them sorted
        *fields(c_uint64, "allocation_count variable_count number"),
        ("trace", c_void_p),  # an array of `TracedAccess`, or null
        *fields(c_uint64, "trace_capacity trace_length"),  # the length goes on counting when the array is full
        ("grain", c_uint32),  # the unit in which `races` watches shared memory, or 0 if there is none to watch
        *fields(c_uint32, "filler is_replay"),  # the 16 bits that shared memory starts with; whether to run one block
    )
    helpers: tuple[threading.Lock, ...] = ()
    """A lock for each other thread that was asked to work on it, which that holds meanwhile."""
    disputed: tuple[int, int] | None = None
    """The turn and the seed of a block whose races are being judged."""


class TracedAccess(ctypes.Structure):
    """An access to an allocation."""

    _fields_ = (
        *fields(c_uint32, "ctaid_x ctaid_y ctaid_z tid_x tid_y tid_z"),
        *fields(c_uint64, "address size writes"),
    )


class Extent(ctypes.Structure):
    """Memory that sim lets a kernel touch. An allocation is followed by as many bytes of marks."""

    _fields_ = (*fields(c_uint64, "start size"), ("marks_era", c_uint64))


class Thread(ctypes.Structure):
    """One of a block's threads. Its rank is its linear index in the block."""

    _fields_ = (
        *fields(c_uint32, "tid_x tid_y tid_z rank state"),
        ("needed", c_uint32),  # the lanes that a meeting waits for, or the thread count of a barrier (0 for all)
        ("key", c_uint64),  # equal among the lanes of one meeting; or the number of a barrier
        ("offered", c_uint64),  # what the thread brings to a meeting or a barrier
        ("shown", c_uint64),  # what it brought to its last meeting: peers read this while `offered` changes
        *fields(c_uint32, "peers ballot"),  # who came to that meeting, and which of them did not offer zero
        ("frame", c_void_p),
        ("local_bytes", c_uint64),  # what its callers use, as `stack` counts it
        *fields(c_uint64, "polled polled_at idle_polls"),  # for sim: what it saw last, at which progress, how often
    )


class Warp(ctypes.Structure):
    _fields_ = (
        ("lanes", c_uint32 * len(State)),  # a mask for each state; lanes that do not exist have exited
        *fields(c_uint32, "parked barrier"),  # the lanes that have been counted at a barrier, and its number
        *fields(c_uint32, "votes voters"),  # the outcome of the last barrier
    )


class Barrier(ctypes.Structure):
    _fields_ = (*fields(c_uint32, "arrived needed votes voters"),)


class Worker(ctypes.Structure):
    """What one host thread needs to run blocks, one at a time."""

    _fields_ = (
        *fields(c_void_p, "launch shared frames watch"),
        *fields(c_uint64, "stack_top host_stack"),  # where kernels run, and where the caller's own stack is free
        ("random", c_uint64),
        *fields(c_uint64, "turn seed races"),  # for sim, of the current block: `random` at its start, and a count
        ("progress", c_uint64),  # for sim: counts the accesses that are not the same poll again
        *fields(c_uint32, "ctaid_x ctaid_y ctaid_z live_warps fault faulty_rank"),
        ("details", c_uint64 * 5),
        ("escape", c_uint64 * 64),  # a jmp_buf
        ("hints", c_uint32 * HINTS),  # the allocation that each access hit last
        ("barriers", Barrier * BARRIERS),
        ("warps", Warp * (MAX_THREADS // WARP_SIZE)),
        ("order", c_uint32 * MAX_THREADS),
        ("threads", Thread * MAX_THREADS),
    )


_SCALARS: dict[type, Type] = {c_uint32: I32, c_uint64: I64, c_void_p: PTR, ctypes.c_char_p: PTR}
Key = str | tuple[str, Value | int]


class Record:
    """One of the structures above, as generated code sees it: `record["field"]`, or `record["array", index]`."""

    def __init__(self, layout: type[ctypes.Structure], address: Term) -> None:
        self.layout, self.address, self.code = layout, address, address.code

    def __getitem__(self, key: Key) -> Term:
        return self.slot(key).value

    def __setitem__(self, key: Key, value: Operand) -> None:
        self.slot(key).value = value

    def slot(self, key: Key) -> Slot:
        address, of = self.locate(key)
        return Slot(address, _SCALARS[of])

    def fixed(self, key: Key) -> Term:
        """Read a field that does not change while a block runs, which lets LLVM hoist the load out of loops."""
        slot = self.slot(key)
        return self.code.term(self.code.load(slot.type, slot.address, invariant=True))

    def part(self, name: str, index: Value | int | None = None) -> Record:
        """Return an inner structure, or an element of an array of them."""
        address, of = self.locate(name if index is None else (name, index))
        return Record(of, address)

    def neighbour(self, distance: Term) -> Record:
        """Return the record that stands a signed `distance` further on in the same array."""
        return Record(self.layout, self.address + distance.to(I64, signed=True) * ctypes.sizeof(self.layout))

    def locate(self, key: Key) -> tuple[Term, type]:
        """Return a field's address and its ctypes type."""
        name, index = (key, None) if isinstance(key, str) else key
        of: Any = next(field[1] for field in self.layout._fields_ if field[0] == name)
        address = self.address + getattr(self.layout, name).offset
        if index is None:
            return address, of
        element = of._type_
        position = index if isinstance(index, int) else self.code.term(index).to(I64)
        return address + position * ctypes.sizeof(element), element


def worker_of(code: Code) -> Record:
    return Record(Worker, code.term(WORKER))


def thread_of(code: Code) -> Record:
    return Record(Thread, code.term(THREAD))


def launch_of(worker: Record) -> Record:
    return Record(Launch, worker.fixed("launch"))


def threads_per_block(launch: Record) -> Term:
    return launch.fixed("ntid_x") * launch.fixed("ntid_y") * launch.fixed("ntid_z")
