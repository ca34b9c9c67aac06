"""A queue's use of Numba's private run time. Importing this raises `ImportError` unless Numba is as expected."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.core import Stream
from numba import cuda

from kfuse.frontends.kernel import Dim3
from kfuse.frontends.numba.internals import find, require_known_release
from kfuse.interop.guests import numba as guest

require_known_release()
if cuda.config.ENABLE_CUDASIM:
    raise ImportError("NUMBA_ENABLE_CUDASIM is set")

Place = tuple[Any, str]
"""A class or a module, and the name of a function or a property in it."""


def _place(module: str, name: str) -> Place:
    find(module, name)  # it must be there
    owner, _, attribute = name.rpartition(".")
    return find(module, owner), attribute


_DRIVER, _ARRAYS = "cudadrv.driver", "cudadrv.devicearray"

CALL = _place("dispatcher", "CUDADispatcher.call")
FOR_ALL = _place("dispatcher", "ForAll.__call__")
LAUNCHES = [_place("dispatcher", "_Kernel.launch")]
TO_HOST, FROM_HOST = _place(_DRIVER, "device_to_host"), _place(_DRIVER, "host_to_device")
WITHIN_DEVICE = _place(_DRIVER, "device_to_device")
READS = [TO_HOST]
WRITES = [FROM_HOST, WITHIN_DEVICE, _place(_DRIVER, "device_memset"), _place(_DRIVER, "MemoryPointer.memset")]
WAITS = [_place(_DRIVER, "Stream.synchronize")]
EVENTS = [_place(_DRIVER, name) for name in ("Event.record", "Event.wait", "Stream.add_callback")]
SYNCHRONIZE = _place("", "synchronize")
ENSURE_CONTEXT = _place("cudadrv.devices", "_Runtime.ensure_context")
GET_CONTEXT = _place("cudadrv.devices", "_Runtime.get_or_create_context")
CONTEXT_SYNCHRONIZE = _place(_DRIVER, "Context.synchronize")
CONTEXT_RESET = _place(_DRIVER, "Context.reset")
ALLOCATE = _place(_DRIVER, "Context.memalloc")
IPC_HANDLE = _place(_DRIVER, "Context.get_ipc_handle")
TO_DEVICE = _place(_ARRAYS, "auto_device")
INTERFACE = _place(_ARRAYS, "DeviceNDArrayBase.__cuda_array_interface__")
POINTER = _place(_ARRAYS, "DeviceNDArrayBase.device_ctypes_pointer")

DeviceArray = find(_ARRAYS, "DeviceNDArrayBase")
NumbaStream, host_address = find(_DRIVER, "Stream"), find(_DRIVER, "host_pointer")
_DeviceNDArray, _DeviceRecord = find(_ARRAYS, "DeviceNDArray"), find(_ARRAYS, "DeviceRecord")
_MemoryPointer, _AutoFreePointer = find(_DRIVER, "MemoryPointer"), find(_DRIVER, "AutoFreePointer")
_Dispatcher, _Configuration = CALL[0], find("dispatcher", "_LaunchConfiguration")
_PerformanceWarning = find("core.errors", "NumbaPerformanceWarning")
_call = getattr(*CALL)
"""Numba's own launch, with whatever has wrapped it before `intercept_launches`."""


def intercept(place: Place, hook: Callable[..., Any]) -> None:
    """Have each call go to `hook`, with the original function in front of its arguments."""
    found = inspect.getattr_static(*place)
    original = found.fget if isinstance(found, property) else found
    assert original is not None

    @functools.wraps(original)
    def hooked(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    setattr(*place, property(hooked) if isinstance(found, property) else hooked)


def intercept_launches(catch: Callable[[Any, tuple[Any, ...], Any], bool]) -> None:
    """Offer each launch, as a dispatcher, arguments and a configuration, to `catch`. It says whether it took it."""
    global _call
    _call = getattr(*CALL)

    @functools.wraps(_call)
    def call(self: Any, args: tuple[Any, ...], launch_config: Any) -> None:
        if not catch(self, args, launch_config):
            _call(self, args, launch_config)

    # Numba keeps its configurations, so each is asked for its stream's handle only once.
    _Configuration.stream_handle = functools.cached_property(lambda configuration: handle_of(configuration.stream))
    _Configuration.stream_handle.__set_name__(_Configuration, "stream_handle")
    setattr(*CALL, call)


def stream_finder(place: Place) -> Callable[[tuple[Any, ...], dict[str, Any]], int]:
    """Return what tells, from a call's arguments and keywords, the stream that it works on."""
    names = list(inspect.signature(getattr(*place)).parameters)
    position = names.index("stream" if "stream" in names else "self")
    return lambda given, keywords: handle_of(given[position] if position < len(given) else keywords.get("stream", 0))


def handle_of(stream: Any) -> int:
    """Return a stream's CUDA handle. What is no stream counts as the default one, and Numba then complains of it."""
    return int(stream.__cuda_stream__()[1]) if hasattr(stream, "__cuda_stream__") else 0


# Launches


def configuration(dispatcher: Any, grid: Dim3, block: Dim3, stream: int, shared_bytes: int) -> Any:
    """Return `dispatcher[grid, block, stream, shared_bytes]`, without its warning about small grids."""
    made = object.__new__(_Configuration)
    made.dispatcher, made.griddim, made.blockdim = dispatcher, grid, block
    made.stream, made.sharedmem = Stream.from_handle(stream), shared_bytes
    made.pre_launch_callbacks, made._kernel_launch_config_sensitive = [], None
    return made


def launch_on(stream: int, model: Any, args: tuple[Any, ...]) -> None:
    """Have Numba launch what a configuration says, on a given stream."""
    dispatcher = model.dispatcher
    made = configuration(dispatcher, model.griddim, model.blockdim, stream, model.sharedmem)
    made.pre_launch_callbacks = model.pre_launch_callbacks
    _call(dispatcher, args, made)


def launch_directly(configuration: Any, args: tuple[Any, ...]) -> None:
    """Launch Numba's own kernel on another library's arrays, without offering the launch to a queue."""
    guest.launch_directly(configuration.dispatcher, args, configuration, _call)


def for_any_types(dispatcher: Any) -> Any:
    """Return the dispatcher that `forall` uses: it compiles for any types, even if the kernel lists signatures."""
    if dispatcher._can_compile or dispatcher.specialized:
        return dispatcher
    if "_for_any_types" not in vars(dispatcher):
        dispatcher._for_any_types = _Dispatcher(dispatcher.py_func, targetoptions=dispatcher.targetoptions)
    return dispatcher._for_any_types


# Arrays


def is_device_array(value: Any) -> bool:
    """Whether this is Numba's and has device memory. A slice of a managed or mapped array has only the class."""
    return isinstance(value, DeviceArray) and "gpu_data" in vars(value)


def warn_of_host_array() -> None:
    if cuda.config.CUDA_WARN_ON_IMPLICIT_COPY and not cuda.config.DISABLE_PERFORMANCE_WARNINGS:
        message = "Host array used in CUDA kernel will incur copy overhead to/from device."  # users' filters know it
        warnings.warn(_PerformanceWarning(message), stacklevel=1)


def memory_of(array: Any) -> Any:
    """Return what keeps an array's memory alive. It does not refer to the array."""
    return array.gpu_data


def address_of(memory: Any) -> int:
    return int(memory.device_pointer)


def allocation_of(memory: Any) -> Any:
    """Return all of an allocation if Numba made it in plain device memory, and None for any other memory."""
    owner = getattr(memory, "owner", None)
    return owner if type(owner) is _AutoFreePointer else None


def device_array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return a Numba array on memory that Numba does not own."""
    memory = _MemoryPointer(cuda.current_context(), cu.CUdeviceptr(address), 0)
    if dtype.names and not shape:
        return _DeviceRecord(dtype, gpu_data=memory)
    return _DeviceNDArray(shape, strides, dtype, gpu_data=memory)
