"""Queues, and the regions in which they fuse."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kfuse.backends.registry import find_device
from kfuse.errors import DeviceError, LaunchError
from kfuse.frontends.kernel import Kernel
from kfuse.scheduler import transfers
from kfuse.scheduler.arguments import convert_arguments
from kfuse.scheduler.array import Array, element_type, view_of
from kfuse.scheduler.event import Event
from kfuse.scheduler.history import History
from kfuse.scheduler.launcher import launcher_for
from kfuse.scheduler.memory import allocate
from kfuse.scheduler.report import Report
from kfuse.scheduler.scheduler import NO_EVENTS, Scheduler

Extents = int | Sequence[int]


class Queue:
    """Runs kernels in order on one device.

    `device` is `"cuda"`, `"cuda:1"`, `"cpu"`, `"sim"` or `"sim:sm_80"`; by default `KFUSE_DEVICE`, or else the current
    GPU, or else the CPU. `stream` is a CUDA stream of any library, or its handle; by default the default stream.
    """

    def __init__(self, device: str | None = None, *, stream: Any = None) -> None:
        found = find_device(device)
        if stream is not None and found.ordinal is None:
            raise DeviceError(f"{found.name!r} has no CUDA streams: leave out stream=")
        self._scheduler = Scheduler(found, found.stream(None if stream is None else _stream_handle(stream)))
        self._scheduler.stream.keeper = stream

    @property
    def device(self) -> str:
        """The device's full name, such as `"cuda:0"`."""
        return self._scheduler.device.name

    def __repr__(self) -> str:
        return f"kfuse.Queue({self.device!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def array(self, data: Any) -> Array:
        """Return a copy of host data on the device."""
        if isinstance(data, Array) and view_of(data, "data").start.allocation.owner.device is self._scheduler.device:
            return data
        host = _on_host(data)
        element_type(host.dtype)
        return Array(*transfers.upload(self._scheduler, host), is_dense=True)

    def empty(self, shape: Extents, dtype: DTypeLike = np.float64) -> Array:
        """Return an array without values. It takes no memory until a kernel needs it there."""
        return Array(*allocate(self._scheduler, _shape(shape), element_type(dtype)), is_dense=True)

    def zeros(self, shape: Extents, dtype: DTypeLike = np.float64) -> Array:
        """Return an array of zeros."""
        return Array(*allocate(self._scheduler, _shape(shape), element_type(dtype), zeroed=True), is_dense=True)

    def empty_like(self, model: Any) -> Array:
        """Return `empty` with another array's shape and dtype."""
        return self.empty(*_shape_and_dtype(model))

    def zeros_like(self, model: Any) -> Array:
        """Return `zeros` with another array's shape and dtype."""
        return self.zeros(*_shape_and_dtype(model))

    def launch(
        self,
        kernel: Kernel,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        after: Iterable[Event] = NO_EVENTS,
    ) -> Event:
        """Run a kernel: at once, or when the region that defers it ends. Scalars are copied now."""
        if not isinstance(kernel, Kernel):
            raise LaunchError(f"launch takes a kernel, such as program['name'], and not a {type(kernel).__name__}")
        launcher = launcher_for(kernel, self._scheduler)
        shape = launcher.shape(grid, block, shared_bytes)
        return self._scheduler.submit(shape, launcher.inputs(convert_arguments(kernel, args)), after)

    def copy(self, dst: Any, src: Any) -> Event:
        """Copy between arrays of one shape and dtype. Either may be on the host, and they may overlap."""
        if isinstance(dst, np.ndarray):
            transfers.check_alike(dst, view_of(src, "the source of a copy to the host"))
            if not dst.flags.writeable:
                raise LaunchError("the target of a copy is a read-only NumPy array")
            dst[...] = src.numpy()
            return Event(self._scheduler, -1)
        target = view_of(dst, "the target of a copy")
        if isinstance(src, Array):
            return transfers.copy(self._scheduler, target, view_of(src, "the source"))
        return transfers.write(self._scheduler, target, _on_host(src))

    def fill(self, dst: Array, value: Any) -> Event:
        """Set every element to one value."""
        return transfers.fill(self._scheduler, view_of(dst, "the target of a fill"), value)

    def discard(self, *arrays: Array) -> None:
        """Say that nobody will read what these arrays hold after the launches so far. They can be written again."""
        for view in [view_of(array, "what is discarded") for array in arrays]:
            self._scheduler.discard(view)

    def flush(self) -> None:
        """Submit what is pending."""
        self._scheduler.flush("flush()")

    def wait(self) -> None:
        """Submit what is pending, and wait for everything."""
        self._scheduler.flush("a wait")
        self._scheduler.stream.synchronize()

    def fusion(self, enabled: bool = True) -> Region:
        """Return a context in which launches are deferred and fused, or with `enabled=False`, run one by one."""
        return Region(self, enabled)


class Region:
    """A `with queue.fusion():` block. Regions nest, and the inner setting wins."""

    def __init__(self, queue: Queue, enabled: bool) -> None:
        self.queue = queue
        self._scheduler = queue._scheduler
        self._history = History(_why_unfused(enabled))
        self.report = Report(self._history)

    def __enter__(self) -> Self:
        self._scheduler.open_region(self._history)
        return self

    def __exit__(self, *_: object) -> None:
        self._scheduler.close_region(self._history)

    def cancel(self) -> None:
        """Run what is pending, unfused."""
        self._scheduler.flush("cancel()", fuse=False)


def is_fusion_disabled() -> bool:
    return os.environ.get("KFUSE_DISABLE", "0") not in ("", "0")


def _why_unfused(enabled: bool) -> str:
    if not enabled:
        return "fusion is off"
    return "KFUSE_DISABLE is set" if is_fusion_disabled() else ""


def _on_host(data: Any) -> NDArray[Any]:
    try:
        return np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LaunchError(f"the {type(data).__name__} cannot be read as an array on the host: {error}") from None


def _shape(given: Any) -> tuple[int, ...]:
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
