"""The interface that every device implements."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfuse.backends.nvptx.resources import Resources
from kfuse.errors import CompileError, DeviceError, Error
from kfuse.executor.library import StreamState
from kfuse.frontends.kernel import Dim3, Kernel
from kfuse.frontends.listing import Listing
from kfuse.fusion.target import Target
from kfuse.interrupts import finish

ALLOCATION_ALIGNMENT = 256
_MOST_MEMBERS_NAMED = 8
Bytes = NDArray[np.uint8]


@dataclass(eq=False)
class Executable:
    """A kernel as machine code. Each device adds its own handle."""

    name: str
    resources: Resources | None
    """None on the CPU."""


class Original(NamedTuple):
    """A kernel loaded from the PTX that it came in, so that it takes its author's arguments as they are."""

    executable: Executable
    offsets: Sequence[int] | None = None
    """The offsets of its parameters, if they may differ from C's layout."""


class OwnParametersError(CompileError):
    """Normalised code would be wrong on a GPU, since the kernel needs its parameters where a launch puts them."""


class NamedArray(NamedTuple):
    """A pointer parameter of one of the author's kernels, within a call."""

    kernel: str
    name: str
    place: int
    """Where an address in the same allocation stands in the packed arguments."""
    shift: int
    """The distance from that address to the parameter's."""
    itemsize: int
    is_written: bool


class Call(NamedTuple):
    """All of a launch but its arguments."""

    executable: Executable
    grid: Dim3
    block: Dim3
    shared_bytes: int
    argument_bytes: int
    members: tuple[str, ...] = ()
    """The names of the author's kernels that it runs."""
    arrays: Callable[[], Iterable[NamedArray]] = tuple
    """Lists their pointer parameters. It is a function because only a fault needs the answer."""

    @property
    def title(self) -> str:
        """What the message of a fault calls it."""
        if len(self.members) < 2:
            return self.members[0] if self.members else self.executable.name
        names = list(dict.fromkeys(self.members))
        if len(names) > _MOST_MEMBERS_NAMED:
            names[_MOST_MEMBERS_NAMED:] = ["others"]
        return f"{self.executable.name} (fused from {', '.join(names)})"


class Chain:
    """Calls that are made in one go. Their packed arguments come as one string of bytes, each after the last."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.starts = list(itertools.accumulate((call.argument_bytes for call in calls), initial=0))
        self.titles = tuple(call.title for call in calls)

    def split(self, arguments: bytes) -> Iterator[bytes]:
        """Yield each call's own arguments."""
        return (arguments[start:stop] for start, stop in itertools.pairwise(self.starts))


class Replayer:
    """Runs a chain again and again."""

    def __init__(self, stream: "Stream", chain: Chain) -> None:
        self._stream, self._chain, self._state = stream, chain, stream.state

    def run(self, arguments: bytes) -> None:
        before = self._state.launched
        try:
            self._stream.run(self._chain, arguments)
        except BaseException as error:  # a store may have been dropped for the sake of a later kernel
            if self._state.launched > before and not isinstance(error, Error):
                finish(functools.partial(self._go_on, arguments, before))
            raise

    def _go_on(self, arguments: bytes, before: int) -> None:
        if (done := self._state.launched - before) < len(self._chain.calls):
            self._stream.run(Chain(self._chain.calls[done:]), arguments[self._chain.starts[done] :])


class Marker:
    """A point in a stream. In this base class it has been passed already, which suits synchronous devices."""

    @property
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: "Marker") -> float:
        """Return the device's time between two marks from `Stream.timestamp`, which are both done."""
        raise NotImplementedError


class Stream(ABC):
    """A stream of work, which runs in order. A fault is a `DeviceError`, from the call that finds it."""

    handle: int | None = None
    """The CUDA stream."""
    keeper: object = None
    """The user's stream object, which would destroy the CUDA stream if it died."""
    heeds_discards = False
    """Whether `discard` does anything. If not, the scheduler saves itself the calls."""
    scratch = 0
    """The address of the memory that the running plan has borrowed, if any."""

    @functools.cached_property
    def state(self) -> StreamState:
        """Its `launched` counts the kernels of `run`, and is right even if an interrupt ends that."""
        return StreamState()

    @property
    def is_capturing(self) -> bool:
        """Whether a graph is being captured, and work on this stream would become part of it or break it."""
        return False

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return the address of at least one byte of fresh memory, aligned to `ALLOCATION_ALIGNMENT`."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Give memory back once the work submitted so far is done. Finalisers call this, on any thread."""

    @abstractmethod
    def upload(self, address: int, source: Bytes) -> None:
        """Copy contiguous host memory, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, target: Bytes, address: int) -> None:
        """Copy into contiguous host memory, and wait for it."""

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None:
        """Set memory to zero."""

    @abstractmethod
    def run(self, chain: Chain, arguments: bytes) -> None:
        """Run kernels, and count them. Arguments are packed as `ir.types.lay_out` says, and no grid is empty."""

    def replayer(self, chain: Chain, edges: Iterable[tuple[int, int]]) -> Replayer:
        """Return what runs a chain most cheaply. Calls that no path of `edges` joins may run side by side."""
        return Replayer(self, chain)

    def borrow_scratch(self, nbytes: int) -> bool:
        """Return whether `scratch` now has so many bytes."""
        self.return_scratch()
        with contextlib.suppress(DeviceError, MemoryError):
            self.scratch = self.allocate(nbytes)
        return bool(self.scratch)

    def return_scratch(self) -> None:
        address, self.scratch = self.scratch, 0
        if address:
            self.free(address)

    def discard(self, address: int, nbytes: int) -> None:  # noqa: B027
        """Learn that nobody will read what these bytes hold."""

    def mark(self) -> Marker:
        """Return the point after everything submitted so far."""
        return Marker()

    def timestamp(self) -> Marker:
        """Return a mark that knows its time. Only a device that `is_hardware` has those."""
        raise NotImplementedError

    def follow(self, marker: Marker) -> None:
        """Start nothing more until a point in another stream, of any device, has been passed."""
        marker.wait()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for everything submitted."""


class Device(ABC):
    """Compiles kernels and provides streams. There is one object for each device in a process."""

    name: str
    """What selects it, such as `cuda:0`, `cpu` or `sim:sm_90`."""
    description: str
    target: Target
    ordinal: int | None = None
    """The GPU's number, or None if the device's memory is the host's."""
    architecture: str | None = None
    """Such as `sm_90`, if its code goes through NVIDIA's assembler, whose register counts the planner then asks for."""
    is_hardware = False
    """Whether it is a real GPU, which works while the host goes on, and whose times are worth measuring."""

    @property
    def capability(self) -> int | None:
        """What source is compiled for, if the device runs a GPU's code."""
        return self.target.architecture.capability if self.architecture else None

    @abstractmethod
    def stream(self, handle: int | None = None) -> Stream:
        """Return the default stream, or wrap a CUDA stream."""

    @abstractmethod
    def compile(self, listing: Listing) -> Executable:
        """Load a kernel whose parameters are scalars or `byval`, compiling it unless the disk cache has it."""

    def can_reach(self, address: int) -> bool:
        """Whether kernels can use another library's GPU memory at this address."""
        return False

    def chain(self, calls: Sequence[Call]) -> Chain:
        """Prepare some calls for `Stream.run`. A device may return a subclass that launches faster."""
        return Chain(calls)

    def reserve(self, calls: Sequence[Call]) -> None:  # noqa: B027
        """Set aside now what these calls would make the driver stop for."""

    def check(self, call: Call) -> None:  # noqa: B027
        """Refuse a launch that only its machine code shows to be impossible."""

    def native_form_of(self, kernel: Kernel) -> Executable | None:
        """Return a kernel as its own tool has loaded it, if that is what runs as written."""
        return None

    def load_original(self, kernel: Kernel, reason: CompileError) -> Original:
        """Load the PTX of a kernel whose normalised code cannot run, or raise the reason for that."""
        raise reason
