"""Stops isl after a stretch of processor time.

isl counts its operations but not the length of its numbers, so a rare question takes minutes within its budget: one
is to invert `(2059 * i + 1009) % 10007`. Ending the process would lose the whole plan, and islpy holds the GIL
meanwhile. A POSIX timer can still call `isl_ctx_abort`, from a thread of the C library. Where that cannot be set
up, only the count of operations bounds the work.
"""

import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import islpy as isl

_SIGEV_THREAD = 2
_TELLTALE = 0x5EED_1234
_C = ctypes.CDLL(None)


class _Notice(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("manner", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 40),
    )


@functools.cache
def _notice() -> _Notice | None:
    """islpy does not tell a context's address, so it is read from the wrapper, and trusted only once it is checked."""
    context, limit = isl.DEFAULT_CONTEXT, isl.DEFAULT_CONTEXT.get_max_operations()
    try:
        context.set_max_operations(_TELLTALE)
        with Path("/proc/self/mem").open("rb", buffering=0) as memory:  # a bad address is an error here, not a crash

            def number(address: int, size: int) -> int:
                return int.from_bytes(os.pread(memory.fileno(), size, address), "little")

            address = number(id(context) + number(id(context) + object.__basicsize__, 4), 8)
            if all(number(address + 8 * word, 8) != _TELLTALE for word in range(64)):
                return None
        abort = ctypes.CDLL(isl._isl.__file__).isl_ctx_abort
        return _Notice(address, 0, _SIGEV_THREAD, ctypes.cast(abort, ctypes.c_void_p))
    except (OSError, OverflowError, AttributeError):
        return None
    finally:
        context.set_max_operations(limit)


class _Timer:
    """Counts one thread's own time, so that a busy machine refuses no more than an idle one."""

    def __init__(self) -> None:
        self.process, self._handle, notice = os.getpid(), ctypes.c_void_p(), _notice()
        self.works = False
        if notice is not None and hasattr(_C, "timer_create"):
            clock = time.CLOCK_THREAD_CPUTIME_ID
            self.works = _C.timer_create(clock, ctypes.byref(notice), ctypes.byref(self._handle)) == 0
        if self.works:
            weakref.finalize(self, _delete, self._handle, self.process).atexit = False

    def set(self, seconds: float) -> None:
        if self.works:
            _C.timer_settime(self._handle, 0, (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9), 10**9)), None)

    def left(self) -> float:
        """Return the seconds until it fires, or zero if it is not set."""
        times = (ctypes.c_long * 4)()
        if self.works:
            _C.timer_gettime(self._handle, times)
        return float(times[2] + times[3] / 1e9)


def _delete(handle: ctypes.c_void_p, process: int) -> None:
    if os.getpid() == process:  # a forked child inherits no timer
        _C.timer_delete(handle)


_PER_THREAD = threading.local()


def _own_timer() -> _Timer:
    timer = getattr(_PER_THREAD, "timer", None)
    if timer is None or timer.process != os.getpid():
        timer = _PER_THREAD.timer = _Timer()
    return timer


def allow(seconds: float) -> None:
    """Let isl work, until this thread has run for `seconds` more. Zero sets no limit."""
    _own_timer().set(seconds)
    isl.DEFAULT_CONTEXT.resume()


@contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """Let the work inside take only so much of the time that is allowed. It sets no limit where there is none."""
    timer = _own_timer()
    if (held_back := timer.left() - seconds) <= 0:
        yield
        return
    timer.set(seconds)
    try:
        yield
    finally:
        timer.set(held_back + timer.left())
