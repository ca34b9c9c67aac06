"""A launch that is spelled like an earlier one, in C. In Python it would cost a program as much as the launch saves."""

import ctypes
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfuse.errors import LaunchError
from kfuse.scheduler.array import Array
from kfuse.scheduler.dispatcher import Dispatcher
from kfuse.scheduler.event import Event
from kfuse.scheduler.launch.binder import Binder
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.memory.allocation import Allocation, Pointer
from kfuse.scheduler.plans.index import Prefix
from kfuse.scheduler.scheduler import Scheduler
from kfuse.scheduler.submitter import Submitter

_UNUSUAL = (AttributeError, TypeError, ValueError, OverflowError, struct.error, LaunchError)
_SLOTS = {
    Array: "_pointer",
    Pointer: "offset allocation",
    Allocation: "owner handle",
    Event: "_scheduler _number",
    Pending: "first commands",
    Prefix: "following ends_a_stretch",
    Submitter: "pending",
    Dispatcher: "is_due _next_look _prefix _waits",
    Scheduler: "lock recordings dispatcher",
}


def _load() -> Any:
    library = ctypes.PyDLL(str(Path(__file__).with_name("librepeat.so")))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("kfuse_make_launch", library))
    slots = [vars(kind)[name] for kind, names in _SLOTS.items() for name in names.split()]
    methods = "__enter__", "release", "accept", "advance"
    return make((None, True, _UNUSUAL, Command, Event, *methods, *slots))


launch_again: Callable[[Scheduler, list[Binder], Any, Any, Any, tuple[Any, ...]], Event | None] = _load()
"""Takes a grid, a block, shared bytes and arguments. Returns None, having done nothing, if no binder knows them."""
