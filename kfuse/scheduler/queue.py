"""Queues."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kfuse.backends.device import Device
from kfuse.backends.registry import find_device
from kfuse.errors import DeviceError, LaunchError
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.program import Program
from kfuse.planner import compilers, starting
from kfuse.scheduler import hooks
from kfuse.scheduler.array import Array, element_type, view_of
from kfuse.scheduler.device_state import ForkedLock
from kfuse.scheduler.event import Event
from kfuse.scheduler.graphs.graph import Graph
from kfuse.scheduler.graphs.param import Param, defaults
from kfuse.scheduler.launch import transfers, variables
from kfuse.scheduler.launch.arguments import lay_out
from kfuse.scheduler.launch.binder import LaunchBuilder, take_apart
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.foreign_arrays import ForeignArrays
from kfuse.scheduler.memory.views import allocate
from kfuse.scheduler.regions import Region, why_unfused
from kfuse.scheduler.repeat import launch_again
from kfuse.scheduler.scheduler import NO_EVENTS, Scheduler

Extents = int | Sequence[int]


class Queue:
    """Runs kernels in order on one device.

    `device` is `"cuda"`, `"cuda:1"`, `"cpu"`, `"sim"` or `"sim:sm_80"`; by default `KFUSE_DEVICE`, or else the current
    GPU, or else the CPU. `stream` is a CUDA stream of any library, or its handle; by default the default stream.
    """

    def __init__(self, device: str | None = None, *, stream: Any = None) -> None:
        self._open(find_device(device), stream)
        self._warm_up()

    def _open(self, found: Device, stream: Any = None) -> Self:
        if stream is not None and found.ordinal is None:
            raise DeviceError(f"{found.name!r} has no CUDA streams: leave out stream=")
        self._scheduler = Scheduler(found, found.stream(None if stream is None else _stream_handle(stream)))
        self._scheduler.stream.keeper = stream
        return self

    def _warm_up(self) -> None:
        starting.warm_up()
        compilers.warm_up(1, assemblers=bool(self._scheduler.device.architecture))

    @property
    def device(self) -> str:
        """The device's full name, such as `"cuda:0"`."""
        return self._scheduler.device.name

    def __repr__(self) -> str:
        return f"kfuse.Queue({self.device!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not isinstance(self._scheduler.lock, ForkedLock):
            self.close()

    def close(self) -> None:
        """Submit what is pending, and wait for it, as leaving `with queue:` does. Its arrays stay usable."""
        self.wait()

    def array(self, data: Any) -> Array:
        """Return a copy of host data on the device, or the very memory of an array that is on this GPU already."""
        data = ForeignArrays(self._scheduler).take(data)
        if isinstance(data, Array) and view_of(data, "data").start.allocation.owner.device is self._scheduler.device:
            return data
        host = _on_host(data)
        element_type(host.dtype)
        with self._scheduler.lock:
            return Array(*transfers.upload(self._scheduler, host), is_dense=True)

    def empty(self, shape: Extents, dtype: DTypeLike = np.float64) -> Array:
        """Return an array without values. It takes no memory until a kernel needs it there."""
        view, claim = allocate(self._scheduler, _shape(shape), element_type(dtype))
        return Array(view, claim, is_dense=True)

    def zeros(self, shape: Extents, dtype: DTypeLike = np.float64) -> Array:
        """Return an array of zeros. One that is made while recording is cleared by each replay."""
        array = Array(*allocate(self._scheduler, _shape(shape), element_type(dtype), zeroed=True), is_dense=True)
        if self._scheduler.recording:
            self.fill(array, np.zeros((), array.dtype))
        return array

    def empty_like(self, model: Any) -> Array:
        """Return `empty` with another array's shape and dtype."""
        return self.empty(*_shape_and_dtype(model))

    def zeros_like(self, model: Any) -> Array:
        """Return `zeros` with another array's shape and dtype."""
        return self.zeros(*_shape_and_dtype(model))

    def variable(self, program: Program, name: str, dtype: DTypeLike, shape: Extents | None = None) -> Array:
        """Return a program's `__device__` or `__constant__` variable. Without a shape it is one row of elements."""
        if not isinstance(program, Program):
            raise LaunchError(f"variable takes a Program, not a {type(program).__name__}")
        layout = element_type(dtype), None if shape is None else _shape(shape)
        with self._scheduler.lock:
            variable = program._variable(name, self._scheduler.device.capability)
            return Array(variables.view_of(variable, self._scheduler, *layout), None, is_dense=True)

    def launch(
        self,
        kernel: Any,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        after: Iterable[Event] = NO_EVENTS,
    ) -> Event:
        """Run a `Kernel`, a Numba kernel or a CuPy `RawKernel`: at once, or when the region that defers it ends.

        Scalars are copied now.
        """
        scheduler = self._scheduler
        try:
            binders = kernel._per_device[scheduler.device].binders
        except (AttributeError, KeyError, TypeError):
            pass
        else:
            if after is NO_EVENTS and (event := launch_again(scheduler, binders, grid, block, shared_bytes, args)):
                return event
        foreign = None if type(kernel) is Kernel else hooks.find(hooks.LAUNCHES, kernel)
        if foreign and (outcome := foreign(scheduler, kernel, grid, block, shared_bytes, args, after)) is not None:
            if isinstance(outcome, Event):
                return outcome
            return self.launch(outcome, grid, block, *args, shared_bytes=shared_bytes, after=after)
        leaves: list[Any] = []
        build = LaunchBuilder(lay_out, take_apart(args, leaves))
        return scheduler.submit(build, (kernel, grid, block, shared_bytes, *leaves), after)

    def copy(self, dst: Any, src: Any, *, after: Iterable[Event] = NO_EVENTS) -> Event:
        """Copy between arrays of one shape and dtype. Either may be on the host, and they may overlap."""
        if not isinstance(dst, np.ndarray):
            return self._scheduler.submit(_copy, (dst, src), after)
        src = ForeignArrays(self._scheduler).take(defaults([src])[0])
        transfers.check_alike(dst, view_of(src, "the source of a copy to the host"))
        if not dst.flags.writeable:
            raise LaunchError("the target of a copy is a read-only NumPy array")
        if after is not NO_EVENTS:
            self._scheduler.submit(lambda _: [], (), after).wait()
        dst[...] = src.numpy()
        return Event(self._scheduler, -1)

    def fill(self, dst: Array | Param, value: Any, *, after: Iterable[Event] = NO_EVENTS) -> Event:
        """Set every element to one value."""
        return self._scheduler.submit(_fill, (dst, value), after)

    def discard(self, *arrays: Array | Param) -> None:
        """Say that nobody will read what these arrays hold after the launches so far. They can be written again."""
        views = []
        for each in arrays:
            if type(each) is Array:
                views.append(each._view)
            else:
                views.append(view_of(ForeignArrays(self._scheduler).take(defaults([each])[0]), "what is discarded"))
        self._scheduler.discard(views, arrays)

    def flush(self) -> None:
        """Submit what is pending."""
        self._scheduler.flush("flush()")

    def wait(self) -> None:
        """Submit what is pending, and wait for everything."""
        self._scheduler.flush("a wait")
        self._scheduler.stream.synchronize()
        with self._scheduler.lock:
            self._scheduler.addresses.collect()

    def fusion(self, enabled: bool = True, *, wait: bool | None = True) -> Region[Queue]:
        """Return a context in which launches are deferred and fused, or with `enabled=False`, run one by one.

        With `wait=False`, launches whose plan is not ready run as written, and it is made meanwhile. With `wait=None`,
        on a GPU, only the first 48 launches wait.
        """
        return Region(self, enabled, wait)

    def record(self, fuse: bool = True) -> Graph:
        """Return a context in which this thread's commands are written down and not run, to be replayed later."""
        return Graph(self._scheduler, why_unfused(fuse))


def _copy(scheduler: Scheduler, dst: Any, src: Any) -> list[Command]:
    target = view_of(dst, "the target of a copy")
    if isinstance(src, Array):
        return transfers.copy(scheduler, target, src._view)
    transfers.check_alike(target, host := _on_host(src))
    return transfers.copy(scheduler, target, transfers.upload(scheduler, host)[0])


def _fill(scheduler: Scheduler, dst: Any, value: Any) -> list[Command]:
    return transfers.fill(scheduler, view_of(dst, "the target of a fill"), value)


def _on_host(data: Any) -> NDArray[Any]:
    try:
        return np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LaunchError(f"the {type(data).__name__} cannot be read as an array on the host: {error}") from None


def _shape(given: Any) -> tuple[int, ...]:
    if type(given) is int and given >= 0:
        return (given,)
    try:
        shape = tuple(map(operator.index, given)) if isinstance(given, Iterable) else (operator.index(given),)
    except TypeError:
        raise LaunchError(f"a shape is an integer or several, not {given!r:.60}") from None
    if min(shape, default=0) < 0:
        raise LaunchError(f"the shape {shape} has a negative extent")
    return shape


def _shape_and_dtype(model: Any) -> tuple[Any, Any]:
    try:
        return model.shape, model.dtype
    except AttributeError:
        raise LaunchError(f"a {type(model).__name__} has no shape and dtype to copy: pass an array") from None


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "ptr", getattr(stream, "cuda_stream", stream)))
    except (TypeError, ValueError):
        raise DeviceError(f"stream= takes a CUDA stream or its handle, not {stream!r:.60}") from None
