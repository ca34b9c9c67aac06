"""Sends `kernel[grid, block](...)` and `forall` to the queue of the region or recording that this thread is in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kfuse.errors import CompileError, DeviceError, LaunchError
from kfuse.frontends.numba import Untakeable, name_of
from kfuse.interop.guests import forwarder
from kfuse.interop.guests import numba as guest
from kfuse.interop.numba import launches, private, streams
from kfuse.interop.numba.arrays import NOTE
from kfuse.interop.numba.fallback import run_for_a_foreign_array, run_through_numba, without_a_gpu
from kfuse.interop.numba.host_arrays import HostArrays
from kfuse.scheduler import regions
from kfuse.scheduler.array import Array
from kfuse.scheduler.graphs.param import defaults
from kfuse.scheduler.memory.foreign_arrays import ForeignArrays
from kfuse.scheduler.scheduler import NO_EVENTS, Scheduler

_FOR_ALL_THREADS = 256
_EVERYDAY = frozenset({Array, bool, int, float, complex, np.int32, np.int64, np.float32, np.float64})
_OUTSIDE: list[Callable[[], Scheduler | None]] = []
_WATCH_ARRAYS: list[Callable[[], None]] = []


class _ArgumentCountError(LaunchError, TypeError):
    """Numba raises a `TypeError` for this."""


def install(watch_arrays: Callable[[], None]) -> None:
    """Intercept Numba's launches. Those that no queue catches pass through."""
    _WATCH_ARRAYS.append(watch_arrays)
    private.intercept_launches(_catch)
    private.intercept(private.FOR_ALL, _for_all)


def catch_outside_regions(find: Callable[[], Scheduler | None]) -> None:
    """Give the launches that no region catches to the queue that `find` returns, if it returns one."""
    _OUTSIDE[:] = [find]


def _catcher(args: tuple[Any, ...]) -> Scheduler | None:
    """Launches are left to the forwarder until a queue has to do with Numba, as by an array of its own."""
    if (scheduler := regions.innermost() or (_OUTSIDE[0]() if _OUTSIDE else None)) and guest.is_launching:
        if forwarder.THREAD.regions and not _has_kfuse_array(args):
            return None
        _WATCH_ARRAYS[0]()
    return scheduler


def _has_kfuse_array(args: tuple[Any, ...]) -> bool:
    for each in args:
        if isinstance(each, (Array, tuple)) and (isinstance(each, Array) or _has_kfuse_array(each)):
            return True
    return False


def _catch(dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> bool:
    """Return whether a launch was taken. If not, Numba runs it."""
    if (scheduler := _catcher(args)) is None or streams.THREAD.is_unwatched:
        return False
    stream = configuration.stream_handle
    if stream == (scheduler.stream.handle or 0) or scheduler.device.ordinal is None or scheduler.recorder:
        # There is no second stream to keep in order: it is the queue's own, or there is no GPU, or nothing runs yet.
        _launch(scheduler, dispatcher, args, configuration)
        return True
    if streams.is_capturing(stream):  # the user is building a CUDA graph
        return False
    streams.join(scheduler, stream)
    _launch(scheduler, dispatcher, args, configuration)
    if not scheduler.has_pending:  # it has run at once; otherwise Numba's next call on the stream does this
        streams.lead(scheduler, stream)
    return True


def _for_all(original: Any, tasks: Any, *args: Any) -> None:
    """Choose the block size for `forall`. Numba would compile the kernel, to ask the GPU for one."""
    if _catcher(args) is None or streams.THREAD.is_unwatched or not tasks.ntasks:
        original(tasks, *args)
        return
    dispatcher = private.for_any_types(tasks.dispatcher)
    bounds = dispatcher.targetoptions.get("launch_bounds") or _FOR_ALL_THREADS
    threads = tasks.thread_per_block or min(bounds[0] if isinstance(bounds, tuple) else bounds, _FOR_ALL_THREADS)
    dispatcher[-(-tasks.ntasks // threads), threads, tasks.stream, tasks.sharedmem](*args)


def _launch(scheduler: Scheduler, dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> None:
    """Give a launch to the queue, or else to Numba. Its host arrays are copied in and out."""
    plain, is_everyday = _as_noted(args)
    if not is_everyday and run_for_a_foreign_array(scheduler, configuration, args):
        return
    if host := None if is_everyday else HostArrays(scheduler):
        plain = list(map(host.take, plain))
    try:
        if configuration.pre_launch_callbacks:
            raise Untakeable.because(name_of(dispatcher), "it has callbacks that run before each launch")
        grid, block, shared_bytes = configuration.griddim, configuration.blockdim, configuration.sharedmem
        copied = plain if host is None else host.copy_in(dispatcher, plain)
        launches.launch(scheduler, dispatcher, grid, block, shared_bytes, copied, NO_EVENTS)
    except (CompileError, LaunchError) as error:
        if isinstance(error, DeviceError) or (type(error) is CompileError and _compiles(scheduler, dispatcher, plain)):
            raise  # it belongs to an earlier launch, which this one has forced out
        failure = error
    else:
        if host is not None:
            host.copy_back()
        return
    if scheduler.device.ordinal is None:
        raise _as_in_numba(scheduler, dispatcher, len(args), failure)
    # Numba either runs it after all, or raises the error that its users know.
    if not isinstance(failure, Untakeable):
        failure = Untakeable.because(name_of(dispatcher), str(failure).partition("\n")[0].removesuffix(":"))
    run_through_numba(scheduler, configuration, str(failure), args, tuple(plain), NO_EVENTS)


def _as_noted(args: tuple[Any, ...]) -> tuple[list[Any], bool]:
    """Return the arguments with the arrays that earlier launches have wrapped, and whether none needs a closer look."""
    plain, is_everyday = [], True
    for each in args:
        if type(each) in _EVERYDAY:
            plain.append(each)
        elif (note := getattr(each, NOTE, None)) is not None and not note.watch.is_exported:
            plain.append(note.array)
        elif isinstance(each, tuple):
            items, are_everyday = _as_noted(each)
            plain.append(tuple.__new__(type(each), items))
            is_everyday &= are_everyday
        else:
            plain.append(each)
            is_everyday = False
    return plain, is_everyday


def _compiles(scheduler: Scheduler, dispatcher: Any, args: list[Any]) -> bool:
    try:
        launches.specialization_for(dispatcher, ForeignArrays(scheduler).take(tuple(defaults(args))))
    except CompileError:
        return False
    return True


def _as_in_numba(scheduler: Scheduler, dispatcher: Any, count: int, failure: Exception) -> BaseException:
    """Return the error for a failed launch where there is no GPU, and so no Numba to raise its own."""
    if isinstance(failure, Untakeable):
        return without_a_gpu(scheduler, failure)
    if isinstance(failure, CompileError):
        return failure.__cause__ or failure
    return failure if count == dispatcher.py_func.__code__.co_argcount else _ArgumentCountError(str(failure))
