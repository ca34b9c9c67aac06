"""The stream of a device that runs on the host."""

import contextlib
import ctypes
from abc import abstractmethod
from collections.abc import Iterator

from kfuse.backends.device import Bytes, Call, Chain, Executable, Stream
from kfuse.backends.host.executable import HostExecutable
from kfuse.backends.host.faults import KernelFault
from kfuse.backends.host.records import Launch
from kfuse.errors import DeviceError
from kfuse.frontends.kernel import Dim3
from kfuse.interrupts import finish


class HostStream(Stream):
    """A stream whose calls return when they are done."""

    @abstractmethod
    def work(self, executable: HostExecutable, launch: Launch) -> None:
        """Run the blocks of a launch that have not run yet."""

    def room_for(self, nbytes: int) -> int:
        """Return how much memory an allocation takes."""
        return nbytes

    @contextlib.contextmanager
    def using(self, address: int, nbytes: int) -> Iterator[None]:
        """Treat the caller's own memory, of `room_for(nbytes)` bytes, as a fresh allocation."""
        yield

    def launch(self, executable: Executable, grid: Dim3, block: Dim3, shared_bytes: int, arguments: bytes) -> None:
        """Run one kernel. An interrupt finds it either not begun, or done and counted."""
        assert isinstance(executable, HostExecutable)
        launch, launched = executable.prepare(grid, block, shared_bytes, arguments), self.state.launched + 1

        def run() -> None:
            self.work(executable, launch)
            self.state.launched = launched

        try:
            run()
        except KernelFault:
            raise
        except BaseException:
            finish(run)
            raise

    def run(self, chain: Chain, arguments: bytes) -> None:
        start = 0  # `chain.split` would cost a generator for every launch
        for call in chain.calls:
            own = arguments[start : start + call.argument_bytes]
            start += call.argument_bytes
            try:
                self.launch(call.executable, call.grid, call.block, call.shared_bytes, own)
            except KernelFault as fault:
                raise DeviceError(f"kernel {call.title}, {self.explain(fault, call, own)}") from None

    def explain(self, fault: KernelFault, call: Call, arguments: bytes) -> str:
        """Return what went wrong in a call, with whatever the stream can add."""
        return fault.problem

    def upload(self, address: int, source: Bytes) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: Bytes, address: int) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def clear(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)
