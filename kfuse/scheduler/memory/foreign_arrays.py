"""Other libraries' arrays among a call's arguments, and the order between their streams and the queue's."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kfuse.backends.cuda.driver import LEGACY_DEFAULT_STREAM
from kfuse.errors import LaunchError
from kfuse.frontends.kernel import Kernel
from kfuse.scheduler import hooks
from kfuse.scheduler.array import Array
from kfuse.scheduler.graphs.param import Param
from kfuse.scheduler.memory import imports
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.protocols import Description, describe

_PLAIN = (Array, int, float, type(None), Kernel, np.generic)


class ForeignArrays:
    """The arrays of one call whose libraries may use them unseen, so that the call cannot be deferred."""

    def __init__(self, scheduler: Owner) -> None:
        self._scheduler = scheduler
        self.kind = ""
        """The type of one of them, or nothing if there are none."""
        self.streams: set[int | None] = set()
        """Those that may use them next. None is any stream."""
        self.finders: set[Callable[[int], int]] = set()
        """Return those streams at a later time, for the libraries that are known."""

    def take(self, argument: Any) -> Any:
        """Return an argument with a kfuse array in place of each other library's."""
        if isinstance(argument, _PLAIN) or type(argument) is np.ndarray:  # a subclass may be in managed memory
            return argument
        if isinstance(argument, tuple):
            taken = list(map(self.take, argument))
            is_unchanged = all(new is old for new, old in zip(taken, argument, strict=True))
            return argument if is_unchanged else getattr(argument, "_make", tuple)(taken)
        if isinstance(argument, Param):
            default = self.take(argument.default)
            return argument if default is argument.default else Param(argument.name, default)
        watch, scheduler = hooks.find(hooks.WATCHED_ARRAYS, argument), self._scheduler
        if isinstance(found := watch(scheduler, argument) if watch else None, Array):
            return found
        description = found or describe(argument, scheduler.stream.handle)
        return argument if description is None else self._import(argument, description)

    def wait_for(self, finders: Iterable[Callable[[int], int]]) -> None:
        """Follow the streams of the libraries whose arrays a graph uses."""
        for finder in finders:
            self.streams.add(stream := finder(self._scheduler.device.ordinal or 0))
            order_streams(self._scheduler, stream, self._scheduler.stream.handle)

    def hand_back(self) -> None:
        """Make their streams wait for what the queue has submitted."""
        for stream in self.streams:
            if stream is None:
                self._scheduler.stream.synchronize()
            else:
                order_streams(self._scheduler, self._scheduler.stream.handle, stream)

    def _import(self, foreign: Any, description: Description) -> Array:
        scheduler, self.kind = self._scheduler, kind_of(foreign)
        address, shape, strides, dtype, keeper, stream, is_read_only = description
        require_reachable(scheduler, address, self.kind)
        ordinal = scheduler.device.ordinal
        if (finder := hooks.find(hooks.CURRENT_STREAMS, foreign)) and ordinal is not None:
            self.finders.add(finder)
            stream = finder(ordinal)
        if scheduler.recorder is None:  # a library may be under capture, and a replay orders streams itself
            self.streams.add(stream)
            if stream is not None:
                order_streams(scheduler, stream, scheduler.stream.handle)
        return imports.wrap(scheduler, address, shape, strides, dtype, keeper, is_read_only=is_read_only)


def kind_of(foreign: object) -> str:
    return f"{type(foreign).__module__.partition('.')[0]}.{type(foreign).__name__}"


def why_at_once(kind: str) -> str:
    return f"it ran at once for the sake of a {kind}; to let it fuse, pass queue.array(x), and flush before using x"


def require_reachable(scheduler: Owner, address: int, kind: str) -> None:
    if not scheduler.device.can_reach(address):
        advice = "make the queue on the array's GPU, or copy the array through the host"
        raise LaunchError(f"the memory of this {kind} cannot be used by a queue on {scheduler.device.name!r}: {advice}")


def order_streams(scheduler: Owner, earlier: int | None, later: int | None) -> None:
    """Make one CUDA stream of a scheduler's device wait for what another has been given so far."""
    if (earlier or LEGACY_DEFAULT_STREAM) != (later or LEGACY_DEFAULT_STREAM):
        scheduler.device.stream(later).follow(scheduler.device.stream(earlier).mark())
