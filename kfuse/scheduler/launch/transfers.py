"""Copies and fills. On the device they are kernels like any other, and so can fuse."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfuse.errors import DeviceError, LaunchError
from kfuse.frontends.builtin import copy_kernel, fill_kernel
from kfuse.frontends.kernel import Kernel
from kfuse.scheduler.launch.commands import Arguments, Command, Value
from kfuse.scheduler.launch.launcher import launcher_for
from kfuse.scheduler.memory.allocation import Claim, Owner
from kfuse.scheduler.memory.views import View, allocate

_THREADS = 256
_WIDEST_WORD = 8


def read(view: View) -> NDArray[Any]:
    allocation, (start, stop) = view.start.allocation, view.span
    span = _on_the_host(np.empty, stop - start, np.uint8)
    allocation.owner.flush_for_reading(allocation)
    allocation.owner.stream.synchronize()  # other threads may go on meanwhile
    with allocation.owner.lock:
        if span.size:
            allocation.owner.stream.download(span, allocation.address() + start)
        allocation.owner.addresses.collect()
    if not span.size:
        return np.empty(view.shape, view.dtype)
    elements = np.ndarray(view.shape, view.dtype, span, view.start.offset - start, view.strides)
    return elements if elements.flags.c_contiguous else _on_the_host(elements.copy)


def upload(scheduler: Owner, data: NDArray[Any]) -> tuple[View, Claim]:
    """Return a new row-major array. No pending command knows it, so nothing is submitted."""
    view, claim = allocate(scheduler, data.shape, data.dtype)
    if data.size:
        flat = _on_the_host(np.ascontiguousarray, data).reshape(-1).view(np.uint8)
        scheduler.stream.upload(view.start.allocation.address(), flat)
    return view, claim


def _on_the_host(make: Callable[..., NDArray[Any]], *arguments: Any) -> NDArray[Any]:
    try:
        return make(*arguments)
    except MemoryError as error:
        raise DeviceError(f"out of memory on the host: {error}") from None


def check_alike(target: View | NDArray[Any], source: View | NDArray[Any]) -> None:
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        sides = (f"{side.dtype} of shape {side.shape}" for side in (source, target))
        raise LaunchError("cannot copy {} to {}: shapes and dtypes must match".format(*sides))


def as_elements(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Convert host data, unless that would make an integer of a float, or change a value by more than rounding."""
    try:
        if dtype.kind not in "iubfc":  # records, dates and strings, which NumPy has its own rules for
            return np.asarray(value, dtype)
        given = np.asarray(float(value) if isinstance(value, int) and dtype.kind in "fc" else value)
        with np.errstate(over="raise"):
            if dtype.kind in "fc":
                return given.astype(dtype, casting="same_kind")
            is_integral = given.dtype.kind in "iub" or not given.size
            if is_integral and np.array_equal(converted := given.astype(dtype), given):
                return converted
    except (TypeError, ValueError, OverflowError, FloatingPointError):
        pass
    raise LaunchError(f"{value!r:.60} does not fit in {dtype}")


def copy(scheduler: Owner, target: View, source: View) -> list[Command]:
    check_alike(target, source)
    target.require_writable("the target of a copy")
    target, source = (replace(view, start=view.start.located()) for view in (target, source))
    (start, stop), (source_start, source_stop) = target.span, source.span
    if target.start.allocation is source.start.allocation and start < source_stop and source_start < stop:
        staging = allocate(scheduler, source.shape, source.dtype)[0]
        return copy(scheduler, staging, source) + copy(scheduler, target, staging)
    word, axes = _words(target, source)
    return _launch(scheduler, copy_kernel(word, len(axes)), [target.start, source.start], axes)


def fill(scheduler: Owner, target: View, value: Any) -> list[Command]:
    target.require_writable("the target of a fill")
    element = as_elements(value, target.dtype)
    if element.ndim:
        raise LaunchError(f"fill takes one value, not an array of shape {element.shape}: use copy")
    word, axes = _words(target)
    if word == target.dtype.itemsize:
        return _launch(scheduler, fill_kernel(word, len(axes)), [target.start, element.tobytes()], axes)
    repeated = replace(upload(scheduler, element)[0], shape=target.shape, strides=(0,) * len(target.shape))
    return copy(scheduler, target, repeated)


def _words(*views: View) -> tuple[int, list[tuple[int, ...]]]:
    """Return the widest word that divides every element, and the fewest axes of words: an extent and each stride."""
    itemsize = views[0].dtype.itemsize
    word = math.gcd(_WIDEST_WORD, itemsize, *(step for view in views for step in (view.start.offset, *view.strides)))
    given = zip(views[0].shape, *(view.strides for view in views), strict=True)
    axes = [(itemsize // word, *[word] * len(views))]
    for extent, *strides in sorted(given, key=lambda axis: abs(axis[1])):
        inner_extent, *inner_strides = axes[-1]
        if inner_extent == 1:
            axes[-1] = (extent, *strides)
        elif extent == 1 or strides == [inner_extent * stride for stride in inner_strides]:
            axes[-1] = (extent * inner_extent, *inner_strides)
        else:
            axes.append((extent, *strides))
    return word, axes


def _launch(scheduler: Owner, kernel: Kernel, operands: list[Value], axes: list[tuple[int, ...]]) -> list[Command]:
    count = math.prod(axis[0] for axis in axes)
    encode = functools.partial(int.to_bytes, length=8, byteorder="little", signed=True)
    numbers = [encode(number) for number in (count, *(number for axis in axes for number in axis))]
    return Arguments.of(launcher_for(kernel, scheduler), operands + numbers).commands(-(-count // _THREADS), _THREADS)
