"""Keeps what Numba does by itself in order with the queues of its GPU.

Before a call of Numba's, the queues submit what is pending and its stream waits for theirs; afterwards they wait for
its stream. A launch that is caught thus never needs to ask what Numba did last, and those on one stream can fuse.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from cuda.bindings import driver as cu

from kfuse.backends.cuda.driver import LEGACY_DEFAULT_STREAM, current_gpu
from kfuse.backends.device import Device, Marker
from kfuse.errors import LaunchError
from kfuse.scheduler.device_state import DeviceState, gpu_states, state_of
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.foreign_arrays import order_streams

# The kinds of access, as a report gives them for the cause of an early submission.
READ = "Numba's read"
WRITE = "Numba's write"
LAUNCH = "Numba's own launch"
WAIT = "Numba's synchronisation"
EVENT = "Numba's event or callback"
EXPORT = "Numba's export"
_UNRECORDABLE = {
    READ: "a Numba array cannot be read while a graph is recorded, since nothing has run: replay it first",
    WRITE: "Numba's copies and fills cannot be recorded in a graph: use queue.copy or queue.fill",
    LAUNCH: "this launch of Numba's cannot be recorded in a graph: spell it kernel[grid, block](...)",
}


class _Thread(threading.local):
    is_unwatched = False


THREAD = _Thread()


@dataclass
class _Progress:
    """How far a queue has got. It is replaced whenever the queue submits more."""

    submitted: int
    marker: Marker | None = None
    """Stands behind all that has been submitted."""
    joined: set[int] = field(default_factory=set)
    """The streams that the queue has followed since."""


_PROGRESS: weakref.WeakKeyDictionary[Owner, _Progress] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Let this thread call Numba for work that needs no ordering, or that the caller orders."""
    before, THREAD.is_unwatched = THREAD.is_unwatched, True
    try:
        yield
    finally:
        THREAD.is_unwatched = before


def are_in_order(stream: int) -> bool:
    """Whether every queue has submitted all that it has, to the default stream, and Numba is to use that too."""
    return stream <= LEGACY_DEFAULT_STREAM and not any(
        each.regions or each.has_pending or each.recorder or (each.stream.handle or 0) > LEGACY_DEFAULT_STREAM
        for each in _all_schedulers()
    )


def before(access: str, stream: int, device: Device | None = None) -> None:
    """Submit what is pending on a device, or on every GPU, and make the stream that Numba is about to use wait."""
    for state in gpu_states() if device is None else [state_of(device)]:
        if state.recording is not None and access in _UNRECORDABLE:
            raise LaunchError(_UNRECORDABLE[access])
        for scheduler in _schedulers(state):
            scheduler.flush(access)
            lead(scheduler, stream)


def after(stream: int) -> None:
    """Make every queue wait for the stream that Numba has just used."""
    for scheduler in _all_schedulers():
        follow(scheduler, stream)


def submit(access: str) -> None:
    """Submit what every queue has pending."""
    for scheduler in _all_schedulers():
        scheduler.flush(access)


def finish(access: str) -> None:
    """Submit what is pending, and wait for all that the queues have submitted."""
    for scheduler in _all_schedulers():
        scheduler.flush(access)
        _marker(scheduler).wait()


def release_memory() -> None:
    """Give Numba back the memory of dropped arrays that the GPU is done with."""
    for state in gpu_states():
        with state.lock:
            state.addresses.collect()


def is_recording() -> bool:
    return any(state.recording is not None for state in gpu_states())


def lead(scheduler: Owner, stream: int) -> None:
    """Make a stream wait for what a queue has submitted, but not for streams that the queue has followed since."""
    if scheduler.submitted and _needs_event(scheduler, stream) and not (marker := _marker(scheduler)).done:
        scheduler.device.stream(stream).follow(marker)


def follow(scheduler: Owner, stream: int) -> None:
    """Make a queue wait for what a stream has so far."""
    if _needs_event(scheduler, stream):
        order_streams(scheduler, stream, scheduler.stream.handle)


def join(scheduler: Owner, stream: int) -> None:
    """Follow a stream once in each batch of launches."""
    if stream not in (joined := _progress(scheduler).joined):
        follow(scheduler, stream)
        joined.add(stream)


def is_capturing(stream: int) -> bool:
    """An event between such a stream and another would break its capture."""
    return stream > LEGACY_DEFAULT_STREAM and bool(cu.cuStreamIsCapturing(stream)[1])


def _needs_event(scheduler: Owner, stream: int) -> bool:
    """Whether ordering a stream with a queue's takes an event, and can have one."""
    lower, higher = sorted((scheduler.stream.handle or LEGACY_DEFAULT_STREAM, stream or LEGACY_DEFAULT_STREAM))
    if lower == higher or scheduler.device.ordinal is None or scheduler.device.ordinal != current_gpu():
        return False
    if is_capturing(lower) or is_capturing(higher):
        return False
    is_blocking = not cu.cuStreamGetFlags(higher)[1]  # CUDA itself orders those with the default stream
    return not (lower == LEGACY_DEFAULT_STREAM and is_blocking)


def _progress(scheduler: Owner) -> _Progress:
    progress = _PROGRESS.get(scheduler)
    if progress is None or progress.submitted != scheduler.submitted:
        progress = _PROGRESS[scheduler] = _Progress(scheduler.submitted)
    return progress


def _marker(scheduler: Owner) -> Marker:
    with scheduler.lock:
        progress = _progress(scheduler)
        progress.marker = progress.marker or scheduler.stream.mark()
        return progress.marker


def _all_schedulers() -> list[Owner]:
    return [scheduler for state in gpu_states() for scheduler in _schedulers(state)]


def _schedulers(state: DeviceState) -> list[Owner]:
    with state.lock:
        return list(state.schedulers)
