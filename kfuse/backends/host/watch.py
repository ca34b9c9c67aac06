"""What sim remembers about a block in order to find its races. `races` has the overview.

Times come from one clock that never goes back, so what earlier blocks have left here needs no clearing.
"""

import ctypes
import enum
from ctypes import c_uint32, c_uint64

from kfuse.backends.host.records import BARRIERS, MAX_THREADS, Record, fields
from kfuse.frontends.architectures import WARP_SIZE
from kfuse.fusion.target import CPU

WARPS = MAX_THREADS // WARP_SIZE
JOURNAL_CAPACITY = 16 << 20


class View(enum.IntEnum):
    """What a read sees of a write that it races with."""

    AS_RUN = 0  # whatever the order of the threads brings
    STALE = 1  # it misses a write that came before it
    EARLY = 2  # it sees a write that came after it


class Shadow(ctypes.Structure):
    """The recent accesses to one grain of shared memory. Each is a `races.Visit`."""

    _fields_ = (
        *fields(c_uint64, "write read"),
        *fields(c_uint64, "other_lane other_warp"),  # the last reads before `read` by other threads
        ("overwritten", c_uint32),  # what `write` replaced
        ("rival", c_uint32),  # if that value's write raced with `write`, its thread's rank plus one
        *fields(c_uint32, "actual shown"),  # during an access: what was there, and what the access gets to see
    )


class Foresight(ctypes.Structure):
    """The first write to a grain that raced with an earlier read. Its times count from the start of its run."""

    _fields_ = (
        *fields(c_uint64, "run time"),  # when that run began, and when the write came
        *fields(c_uint64, "since_sync since_barrier"),  # from when on nothing orders its warp, or others, before it
        *fields(c_uint32, "rank replaced value"),
    )


class Race(ctypes.Structure):
    _fields_ = (*fields(c_uint32, "rank writer offset both_write"),)


class Watch(ctypes.Structure):
    """The race detector's state for one worker. Its pages take no memory until they are used."""

    _fields_ = (
        *fields(c_uint64, "now began"),
        ("settled", c_uint64),  # all before this is behind every thread
        ("recorded", c_uint64),  # when the last run in the view `AS_RUN` began
        ("view", c_uint32),
        *fields(c_uint64, "swaps most_swaps"),  # how many reads have been shown another value, and how many may be
        ("race", Race),  # the last one that was found, or in another view the last one that was swapped
        *fields(c_uint32, "first count access"),  # the grains of the access that is under way
        # For `ordering`. In the tables, a row says up to when each lane's or warp's accesses are behind its owner.
        ("lane_clocks", c_uint64 * (MAX_THREADS * WARP_SIZE)),
        ("warp_clocks", c_uint64 * (WARPS * WARPS)),
        ("barrier_clocks", c_uint64 * (BARRIERS * WARPS)),
        *fields(c_uint64 * MAX_THREADS, "synced published"),
        ("passed", c_uint64 * WARPS),
        *fields(c_uint64, "polled relayed"),
        ("shadows", Shadow * CPU.shared_bytes),
        ("foresights", Foresight * CPU.shared_bytes),
        ("journal_length", c_uint64),  # it goes on counting when the journal is full
        ("journal", c_uint64 * JOURNAL_CAPACITY),
    )


def watch_of(worker: Record) -> Record:
    return Record(Watch, worker.fixed("watch"))
