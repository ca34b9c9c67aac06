"""Numba's device arrays. Launches on them may wait, because Numba's every use of them is seen here first."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from kfuse.backends.cuda.driver import LEGACY_DEFAULT_STREAM, gpu_count
from kfuse.interop.numba import private, streams
from kfuse.interop.numba.host_memory import HostMemory
from kfuse.scheduler import regions
from kfuse.scheduler.array import Array
from kfuse.scheduler.memory import imports
from kfuse.scheduler.memory.allocation import Owner
from kfuse.scheduler.memory.foreign_arrays import require_reachable
from kfuse.scheduler.memory.protocols import Description

NOTE = "_kfuse"
"""The attribute in which a Numba array keeps a `Note`, and an allocation its `Watch`."""
_CALLER = 2  # frames from a hook to the code that called Numba


class Watch:
    """What is known of one of Numba's allocations."""

    def __init__(self) -> None:
        self.is_wrapped = False
        """Whether kfuse has made an array of it, and so may have launches on it."""
        self.is_exported = False
        """Whether its address has been given to someone whose accesses cannot be seen."""


class Note(NamedTuple):
    """What a Numba array has become, so that the next launch need not wrap it again."""

    array: Array
    watch: Watch


def watch(scheduler: Owner, array: Any) -> Array | Description | None:
    """Return a kfuse array if launches on a Numba array may be deferred, and otherwise its description.

    Numba's own array interface would garble that. Return None for what is no device array.
    """
    if not private.is_device_array(array):
        return None
    note: Note | None = vars(array).get(NOTE)
    if note and not note.watch.is_exported and note.array._view.start.allocation.owner.device is scheduler.device:
        return note.array
    memory, stream = private.memory_of(array), private.handle_of(array.stream)
    if isinstance(memory, HostMemory):
        wrapped = memory.as_array(scheduler, tuple(array.shape), tuple(array.strides), array.dtype)
        vars(array)[NOTE] = Note(wrapped, Watch())
        return wrapped
    address, allocation = private.address_of(memory), private.allocation_of(memory)
    layout = address, tuple(array.shape), tuple(array.strides), array.dtype
    state = Watch() if allocation is None else _watch_of(allocation)
    if array.size and (allocation is None or state.is_exported):
        return Description(*layout, memory, stream or LEGACY_DEFAULT_STREAM)
    if address:
        require_reachable(scheduler, address, "Numba array")
    for earlier in {0, stream}:
        streams.follow(scheduler, earlier)
    if array.size:  # with all of Numba's allocation imported first, slices of it never need to be merged
        start = private.address_of(allocation)
        whole = imports.allocation_for(scheduler, start, start + allocation.size, memory)  # noqa: F841 (it must live on)
    wrapped, state.is_wrapped = imports.wrap(scheduler, *layout, memory), True
    vars(array)[NOTE] = Note(wrapped, state)
    return wrapped


def install() -> None:
    """Intercept each of Numba's calls that touches a stream or gives an address away."""
    kinds = {
        streams.READ: private.READS,
        streams.WRITE: private.WRITES,
        streams.LAUNCH: private.LAUNCHES,
        streams.WAIT: private.WAITS,
        streams.EVENT: private.EVENTS,
    }
    for access, places in kinds.items():
        for place in places:
            private.intercept(place, functools.partial(_in_order, access, private.stream_finder(place)))
    private.intercept(private.SYNCHRONIZE, _synchronize)
    private.intercept(private.CONTEXT_SYNCHRONIZE, _synchronize_context)
    private.intercept(private.CONTEXT_RESET, _reset_context)
    private.intercept(private.ALLOCATE, _allocate)
    private.intercept(private.TO_DEVICE, _to_device)
    private.intercept(private.INTERFACE, _interface)
    private.intercept(private.POINTER, _pointer)
    private.intercept(private.IPC_HANDLE, _ipc_handle)


def _watch_of(allocation: Any) -> Watch:
    state: Watch = vars(allocation).get(NOTE) or vars(allocation).setdefault(NOTE, Watch())
    return state


# Work and waits


def _in_order(access: str, find_stream: Callable[..., int], original: Any, /, *given: Any, **keywords: Any) -> Any:
    """Run a call of Numba's after all that the queues have, and before what they get next."""
    if streams.THREAD.is_unwatched or streams.are_in_order(stream := find_stream(given, keywords)):
        return original(*given, **keywords)
    streams.before(access, stream)
    try:
        return original(*given, **keywords)
    finally:
        if access != streams.WAIT:
            streams.after(stream)


def _synchronize(original: Any) -> None:
    """Code that was written for a GPU calls this in a region on the CPU too."""
    if (scheduler := regions.innermost()) is not None and scheduler.device.ordinal is None:
        scheduler.flush(streams.WAIT)
        scheduler.stream.synchronize()
        if not gpu_count():
            return
    original()


def _synchronize_context(original: Any, context: Any) -> None:
    if streams.THREAD.is_unwatched:
        original(context)
    elif streams.is_recording():  # waiting for every stream would break the capture of CuPy's work
        cuda.default_stream().synchronize()
    else:
        streams.submit(streams.WAIT)
        original(context)
        streams.release_memory()


def _reset_context(original: Any, context: Any) -> None:
    streams.finish(streams.WAIT)
    original(context)


def _allocate(original: Any, *given: Any, **keywords: Any) -> Any:
    """Dropped arrays that kfuse still holds may be what Numba has no room for."""
    streams.release_memory()
    return original(*given, **keywords)


def _to_device(original: Any, obj: Any, stream: Any = 0, *given: Any, **keywords: Any) -> Any:
    """No pending launch knows a new array, so making one submits nothing."""
    is_on_host = isinstance(obj, np.ndarray | np.generic | int | float | complex) and not private.is_device_array(obj)
    if streams.THREAD.is_unwatched or not is_on_host:
        return original(obj, stream, *given, **keywords)
    with streams.unwatched():
        made = original(obj, stream, *given, **keywords)
    streams.after(private.handle_of(stream))
    return made


# Exports


def _interface(original: Any, array: Any) -> Any:
    """Reading the array interface is an export, unless Numba only asks whether there is one."""
    if sys._getframe(_CALLER).f_code is not cuda.is_cuda_array.__code__ and private.is_device_array(array):
        _export(private.memory_of(array), private.handle_of(array.stream))
    return original(array)


def _pointer(original: Any, array: Any) -> Any:
    """Taking the pointer is an export, unless Numba itself does it."""
    if not sys._getframe(_CALLER).f_globals.get("__name__", "").startswith("numba.") and private.is_device_array(array):
        _export(private.memory_of(array), private.handle_of(array.stream))
    return original(array)


def _ipc_handle(original: Any, context: Any, memory: Any) -> Any:
    _export(memory, 0)
    return original(context, memory)


def _export(memory: Any, stream: int) -> None:
    """From now on, launches on this memory run at once. Those so far may have been meant for any stream."""
    if isinstance(memory, HostMemory):
        raise AttributeError("a Numba array on 'cpu' or 'sim' has no address that a GPU could use")
    if (allocation := private.allocation_of(memory)) is not None:
        state = _watch_of(allocation)
        is_first, state.is_exported = not state.is_exported, True
        if not state.is_wrapped and is_first:
            return
        if is_first:
            streams.finish(streams.EXPORT)
    if not streams.THREAD.is_unwatched:
        streams.before(streams.EXPORT, stream)
