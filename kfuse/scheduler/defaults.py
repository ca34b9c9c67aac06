"""`kfuse.fuse`: a region on the default queue of the current device."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar, overload

from kfuse.backends.registry import find_device
from kfuse.report import Report
from kfuse.report.history import History
from kfuse.scheduler import hooks
from kfuse.scheduler.queue import Queue
from kfuse.scheduler.regions import Region

P = ParamSpec("P")
T = TypeVar("T")

_QUEUES: dict[str, Queue] = {}
os.register_at_fork(after_in_child=_QUEUES.clear)


def default_queue() -> Queue:
    """Return the current device's queue. It starts no workers, since a region may have only others' launches."""
    device = find_device()
    return _QUEUES.get(device.name) or _QUEUES.setdefault(device.name, Queue.__new__(Queue)._open(device))


class _ForwardedRegion(Region[Queue]):
    """A region of the default queue, and of what other libraries launch if the forwarder sees that."""

    __slots__ = ("_forwarded", "_is_forwarded", "_skips_syncs")

    def __init__(self, queue: Queue, enabled: bool, wait: bool | None, skips_syncs: bool) -> None:
        super().__init__(queue, enabled, wait)
        self._skips_syncs = bool(skips_syncs)
        self._forwarded: hooks.Forwarded | None = None

    def __enter__(self) -> Self:
        history, is_on_a_gpu = self._history, self.queue._scheduler.device.is_hardware
        for forward in hooks.FORWARDING:
            self._forwarded = forward(is_on_a_gpu, not history.why_unfused, history.wait, self._skips_syncs)
        with contextlib.ExitStack() as undo:
            if self._forwarded:
                undo.callback(self._forwarded.close)
            else:
                self.queue._warm_up()
            self._is_forwarded = is_on_a_gpu and self._forwarded is not None
            super().__enter__()
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._forwarded:
                self._forwarded.close()
        finally:
            super().__exit__()

    @property
    def report(self) -> Report:
        """What has become of the launches so far. The queue's own come first."""
        if not (others := self._forwarded and self._forwarded.history()):
            return super().report
        both = History(self._history.why_unfused)
        for each in (self._history, others):
            both.extend(each)
            both.suggestions |= each.suggestions
            for cause, times in each.early_submissions.items():
                both.blame(cause, times)
        return Report(both, self.queue._scheduler.device.target.resident_threads)

    def cancel(self) -> None:
        super().cancel()
        if self._forwarded:
            self._forwarded.submit()


class Fusing(contextlib.ContextDecorator):
    """Opens a new region each time it is entered, or its decorated function is called."""

    def __init__(self, enabled: bool, wait: bool | None, skip_syncs: bool = False) -> None:
        self._settings = enabled, wait, skip_syncs
        self._open: dict[int, list[Region[Queue]]] = {}

    def __enter__(self) -> Region[Queue]:
        region = _ForwardedRegion(default_queue(), *self._settings).__enter__()
        self._open.setdefault(threading.get_ident(), []).append(region)
        return region

    def __exit__(self, *_: object) -> None:
        regions = self._open[threading.get_ident()]
        if len(regions) == 1:
            del self._open[threading.get_ident()]
        regions.pop().__exit__()


@overload
def fuse(enabled: bool = True, *, wait: bool | None = None, skip_syncs: bool = False) -> Fusing: ...
@overload
def fuse(enabled: Callable[P, T], *, wait: bool | None = None, skip_syncs: bool = False) -> Callable[P, T]: ...
def fuse(
    enabled: bool | Callable[P, T] = True, *, wait: bool | None = None, skip_syncs: bool = False
) -> Fusing | Callable[P, T]:
    """Return a region for what CuPy, Numba and other libraries launch, and for the default queue (`region.queue`).

    By default, only its first 48 launches wait for a plan. `skip_syncs` is `kfuse exec --skip-syncs`. It is a decorator
    too, with or without parentheses.
    """
    return Fusing(True, wait, skip_syncs)(enabled) if callable(enabled) else Fusing(enabled, wait, skip_syncs)
