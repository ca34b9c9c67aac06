"""Kernels that kfuse cannot take run through Numba, in the queue's order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

from numba import cuda

from kfuse.backends.cuda.driver import LEGACY_DEFAULT_STREAM, current_gpu
from kfuse.frontends.numba import Untakeable, name_of
from kfuse.frontends.numba.internals import supply_row_stack
from kfuse.fusion.refusal import Reason
from kfuse.interop.numba import launches, private, streams
from kfuse.scheduler import hooks
from kfuse.scheduler.array import Array
from kfuse.scheduler.event import Event
from kfuse.scheduler.graphs.param import Param
from kfuse.scheduler.launch.foreign import ForeignKernel, run_foreign
from kfuse.scheduler.launch.launcher import dimensions
from kfuse.scheduler.memory.foreign_arrays import kind_of, order_streams, why_at_once
from kfuse.scheduler.scheduler import Scheduler


def launch(
    scheduler: Scheduler,
    dispatcher: Any,
    grid: Any,
    block: Any,
    shared_bytes: Any,
    args: Sequence[Any],
    after: Iterable[Event],
) -> Event | None:
    """What `queue.launch` does with a Numba kernel."""
    try:
        return launches.launch(scheduler, dispatcher, grid, block, shared_bytes, args, after)
    except Untakeable as refusal:
        if scheduler.device.ordinal is None:
            raise without_a_gpu(scheduler, refusal) from refusal.__cause__
        why = str(refusal)
    grid, block = dimensions(grid, "grid"), dimensions(block, "block")
    if 0 in grid:
        return scheduler.submit(lambda _: [], (), after)
    shared_bytes = dimensions(shared_bytes, "shared_bytes", 1)[0]
    configuration = private.configuration(dispatcher, grid, block, scheduler.stream.handle or 0, shared_bytes)
    return run_through_numba(scheduler, configuration, why, tuple(args), tuple(args), after)


def run_for_a_foreign_array(scheduler: Scheduler, configuration: Any, args: tuple[Any, ...]) -> bool:
    """Run Numba's own kernel if it could not wait anyway, and all is on one stream. Return whether it has run.

    Taking in another library's arrays would cost several times Numba's own launch.
    """
    ordinal, streams_used, kind = scheduler.device.ordinal, {scheduler.stream.handle, configuration.stream_handle}, ""
    if ordinal is None or scheduler.recorder or any(isinstance(each, Array | Param | tuple) for each in args):
        return False
    for each in args:
        if current_stream := hooks.find(hooks.CURRENT_STREAMS, each):
            streams_used.add(current_stream(ordinal))
            kind = kind_of(each)
    if not kind or len({each or LEGACY_DEFAULT_STREAM for each in streams_used}) > 1 or current_gpu() != ordinal:
        return False

    def run(*_: object) -> None:
        with streams.unwatched():
            private.launch_directly(configuration, args)

    supply_row_stack()
    shape, name = (configuration.griddim, configuration.blockdim), name_of(configuration.dispatcher)
    run_foreign(scheduler, ForeignKernel(name, *shape, why_at_once(kind), run, Reason.FOREIGN_ARRAY), (), ())
    return True


def without_a_gpu(scheduler: Scheduler, refusal: Untakeable) -> Untakeable:
    return Untakeable(f"{refusal}. Leaving it to Numba needs a GPU, and this queue is on {scheduler.device.name!r}")


def run_through_numba(
    scheduler: Scheduler,
    configuration: Any,
    why: str,
    args: tuple[Any, ...],
    plain: tuple[Any, ...],
    after: Iterable[Event],
) -> Event:
    """Have Numba launch a kernel in the queue's order.

    `args` are what the user gave, and `plain` the same without hints such as `cuda.In`, so that the scheduler sees
    their arrays.
    """
    ordinal, is_recorded = scheduler.device.ordinal, scheduler.recorder is not None

    def for_numba(given: Any, taken: Any) -> Any:
        """Return the user's argument, or a Numba array on the memory of the kfuse array that was made of it."""
        if isinstance(given, tuple):
            return getattr(given, "_make", tuple)(map(for_numba, given, taken))
        given = given.default if isinstance(given, Param) else given
        value = given.value if isinstance(given, cuda.In | cuda.Out) else given
        is_foreign = isinstance(taken, Array) and not private.is_device_array(value)
        # Numba would make a capturing stream wait for the stream of another library's array.
        if isinstance(value, Array) or (is_recorded and is_foreign):
            address = taken.__cuda_array_interface__["data"][0]
            return private.device_array(address, taken.shape, taken.strides, taken.dtype)
        return given

    def run(stream: int, taken: Sequence[Any]) -> None:
        with streams.unwatched(), contextlib.nullcontext() if current_gpu() == ordinal else cuda.gpus[ordinal]:
            arguments = for_numba(args, taken)
            # Numba takes host arrays only on some streams, so outside a recording it keeps the one that the user gave.
            own = stream if is_recorded else configuration.stream_handle
            order_streams(scheduler, stream, own)
            try:
                private.launch_on(own, configuration, arguments)
            finally:
                order_streams(scheduler, own, stream)

    supply_row_stack()
    foreign = ForeignKernel(name_of(configuration.dispatcher), configuration.griddim, configuration.blockdim, why, run)
    return run_foreign(scheduler, foreign, plain, after)
