"""Where `interop` plugs in. Tables are keyed by the top-level package of a foreign object's class."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from kfuse.frontends.kernel import Kernel
from kfuse.report.history import History
from kfuse.scheduler.array import Array
from kfuse.scheduler.event import Event
from kfuse.scheduler.graphs.recording import Capture, Recording
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.protocols import Description

T = TypeVar("T")

ForeignLaunch = Callable[[Any, Any, Any, Any, Any, Sequence[Any], Iterable[Event]], Event | Kernel | None]
"""Takes a scheduler, a kernel, the grid, the block, the shared bytes, the arguments and `after`. Returns the launch's
event, or a `Kernel` to launch instead, or None if the object is no kernel."""


LAUNCHES: dict[str, ForeignLaunch] = {}
WATCHED_ARRAYS: dict[str, Callable[[Owner, Any], Array | Description | None]] = {}
"""Wrap a device array whose every access can be seen, so that launches on it may be deferred. Others of that library
may be described."""
CURRENT_STREAMS: dict[str, Callable[[int], int]] = {}
"""Return the stream on which a library now works, given a GPU's number."""
ON_OPENING: list[Callable[[bool], None]] = []
"""Run before each region and recording, and are told whether the forwarder takes part in it. They must be quick."""
CAPTURES: list[Callable[[Recording], Capture | None]] = []
"""Start to collect a library's work as a recording opens. Only the first that returns something does."""


class Forwarded(Protocol):
    """What other libraries launch while a `kfuse.fuse()` region is open."""

    def close(self) -> None: ...
    def submit(self) -> None: ...
    def history(self) -> History | None: ...


FORWARDING: list[Callable[[bool, bool, bool | None, bool], Forwarded | None]] = []
"""Takes whether the queue is on a GPU, whether it fuses, `wait` and `skip_syncs`."""


def find(table: Mapping[str, T], foreign: object) -> T | None:
    """Return the entry for the package of an object's class, or of one of its bases."""
    packages = (each.__module__.partition(".")[0] for each in type(foreign).__mro__)
    return next((table[package] for package in packages if package in table), None)
