"""The program's one queue: what is pending in it, and which calls have to wait for that.

All streams are this queue. Running their work in the order of the calls is one of the orders that CUDA allows.
"""

import ctypes
import io
import sys
from typing import NamedTuple

from kfuse.interop.cudart.clock import Clock
from kfuse.scheduler import hooks
from kfuse.scheduler.graphs.recording import Build
from kfuse.scheduler.launch.commands import Command, LaunchConfig
from kfuse.scheduler.memory.allocation import Allocation
from kfuse.scheduler.queue import Queue

MOST_HELD_BYTES = 256 << 20
"""How much memory may be kept only for the sake of pending commands."""

_LIBC = ctypes.CDLL(None)


class Task(NamedTuple):
    """A command, and what the host must know of it."""

    command: Command
    reach: frozenset[Allocation | None]
    """What it may touch. None stands for any memory."""
    is_visible: bool
    """Whether the host can tell that it has run without a copy: it prints, or uses memory that the host reads."""


class Work:
    """The queue of the process, with a summary of what its pending commands touch. `defers` is false without fusion."""

    def __init__(self, queue: Queue, defers: bool) -> None:
        self.queue, self.scheduler, self.defers = queue, queue._scheduler, defers
        self.device, self.stream = self.scheduler.device, self.scheduler.stream
        self.clock = Clock()
        hooks.AROUND_PLANNING.append(self.clock.stopped)
        self._reach: set[Allocation | None] = set()
        self._is_visible = False
        self._held: list[Allocation] = []
        self._held_bytes = 0
        # Kernels on cpu and sim print to Python's stdout. Their text is held back until a wait, as a GPU's is.
        sys.stdout = self._printed = io.StringIO()

    def add(self, task: Task) -> None:
        command, reach, is_visible = task
        self._is_visible |= is_visible
        if self.defers:
            self._reach |= reach
        self.scheduler.accept(command)

    def add_transfer(self, build: Build, *operands: object, is_visible: bool) -> None:
        """`build` is `transfers.copy` or `transfers.fill`, which may have a kernel to make."""
        with self.clock.stopped():
            commands = build(self.scheduler, *operands)
        for command in commands:
            self.prepare(command.config)
            self.add(Task(command, frozenset(command.allocations), is_visible))

    def prepare(self, config: LaunchConfig) -> None:
        """Compile a kernel that is about to run as written, while the clock stands still."""
        if not self.defers:
            with self.clock.stopped():
                _ = config.call

    def may_touch(self, allocation: Allocation) -> bool:
        """Whether a pending command may read or write an allocation."""
        return allocation in self._reach or None in self._reach

    def can_hold(self, nbytes: int) -> bool:
        return self._held_bytes + nbytes <= MOST_HELD_BYTES

    def hold(self, allocation: Allocation) -> None:
        """Keep memory that the program no longer has until what is pending, which need not name it, is submitted."""
        if self.may_touch(allocation):
            self._held.append(allocation)
            self._held_bytes += allocation.state.size
            if not self.can_hold(0):
                self.submit("freed memory piling up")

    def submit(self, cause: str | None) -> None:
        """Submit what is pending. `cause` is for the report."""
        self.scheduler.flush(cause)
        self._reach.clear()
        self._held.clear()
        self._held_bytes = 0

    def wait(self, cause: str | None) -> None:
        """Submit what is pending, wait for it, and pass on what it has printed."""
        self.submit(cause)
        self.queue.wait()
        self._is_visible = False
        self.show_output()

    def seem_to_wait(self, cause: str) -> None:
        """Stand in for the wait in a call that needs no result. It can be left out if the host could not tell."""
        if self._is_visible:
            self.wait(cause)

    def show_output(self) -> None:
        """Put what kernels have printed behind what the host has, in the buffer of C's stdout."""
        if self._printed.tell():
            data = self._printed.getvalue().encode()
            self._printed.seek(0)
            self._printed.truncate()
            size = ctypes.c_size_t
            _LIBC.fwrite(data, size(1), size(len(data)), ctypes.c_void_p.in_dll(_LIBC, "stdout"))
