"""Runs work at once, and keeps from the program what it would learn from a GPU only by waiting."""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from kfuse.backends.device import Device
from kfuse.backends.host.stream import HostStream
from kfuse.errors import DeviceError
from kfuse.interop.emulator.abi import Status, require
from kfuse.interop.emulator.host import STDERR, STDOUT, Host

_FAULTS = {
    ": assertion `": Status.CUDA_ERROR_ASSERT,
    ": misaligned ": Status.CUDA_ERROR_MISALIGNED_ADDRESS,
    ", outside ": Status.CUDA_ERROR_ILLEGAL_ADDRESS,
}
"""The words by which the faults of cpu and sim are told apart."""


class Step(Protocol):
    """A launch, a copy or a fill."""

    def run(self, engine: "Engine") -> None: ...


class Engine:
    """The one stream behind all streams of all devices. The order of the calls is one that CUDA allows."""

    def __init__(self, device: Device, host: Host) -> None:
        stream = device.stream()
        assert isinstance(stream, HostStream)
        self.device, self.stream, self.host = device, stream, host
        self.around_work: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
        self._fault: DeviceError | None = None
        self._status = 0
        """The fault's code, once the program has waited for it."""
        self._complaints: set[str] = set()
        self._stopped_for = 0.0
        sys.stdout = self._printed = io.StringIO()  # where kernels print

    def run(self, step: Step) -> None:
        self.check()
        if self._fault is None:
            with contextlib.ExitStack() as stack:
                for around in self.around_work:
                    stack.enter_context(around())
                try:
                    step.run(self)
                except DeviceError as fault:
                    self._fault = fault

    def check(self) -> None:
        """Fail if a wait has found a fault. As on a GPU, the process never recovers."""
        require(not self._status, self._status)

    def wait(self) -> None:
        self.report()
        self.check()

    def report(self) -> None:
        """Pass on what kernels have printed, and how one has failed."""
        if self._printed.tell():
            self.host.print(self._printed.getvalue(), STDOUT)
            self._printed.seek(0)
            self._printed.truncate()
        if self._fault and not self._status:
            self.complain(message := str(self._fault))
            codes = (code for words, code in _FAULTS.items() if words in message)
            self._status = next(codes, Status.CUDA_ERROR_LAUNCH_FAILED)

    def complain(self, message: str) -> None:
        """Say what an error code cannot, but once, since a loop may not look at the code."""
        if message not in self._complaints:
            self._complaints.add(message)
            self.host.print(f"kfuse: {message}\n", STDERR)

    def now(self) -> float:
        """Return the seconds on the clock that events read."""
        return time.perf_counter() - self._stopped_for

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Stop the clock. Such blocks may nest."""
        start = self.now()
        try:
            yield
        finally:
            self._stopped_for += self.now() - start
