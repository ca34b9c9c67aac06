"""Numba's own kernels, launched so that the forwarder can fuse them.

Numba's launch takes longer than most kernels do, orders streams with events, and copies each host array in and out.
Where none of that can make a difference, this calls the driver without it. Any other launch is Numba's.
"""

import ctypes
import functools
import importlib.metadata
import struct
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from kfuse.interop.guests import forwarder
from kfuse.interop.guests.numba_arguments import Arguments, UnusualError

SUPPORTED_SERIES = "0.30"
_MOST_FORMS = 256
_MISSES_BETWEEN_TRIES = 32
_NO_CONTEXT = 201
_ANY, _ONLY_READS, _NOT_KNOWN_YET = range(3)
_END, _BUFFER, _BUFFER_SIZE = range(3)
_LIST = struct.Struct("6Q")

is_launching = True
"""Off once a queue watches Numba's arrays, since it must then see each of Numba's launches."""


class _Known(NamedTuple):
    kernel: Any
    handle: int
    pack: Callable[..., bytes]
    table_offsets: list[int]


_KNOWN: weakref.WeakKeyDictionary[Any, dict[tuple[object, ...], _Known | None]] = weakref.WeakKeyDictionary()
_MISSES: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""How many of a dispatcher's launches in a row were left to Numba."""


def install() -> None:
    cuda = sys.modules["numba.cuda"]
    if not forwarder.library() or cuda.config.ENABLE_CUDASIM:
        return
    found = next((each.version for each in importlib.metadata.distributions(name="numba-cuda")), "not installed")
    if not found.startswith(f"{SUPPORTED_SERIES}."):
        return
    forwarder.library().kfuse_expect_kernels()
    _offer_sources(importlib.import_module("numba.cuda.codegen").CUDACodeLibrary)
    _intercept_launches(importlib.import_module("numba.cuda.dispatcher").CUDADispatcher)


def _offer_sources(libraries: Any) -> None:
    load = libraries.get_cufunc

    @functools.wraps(load)
    def offer_and_load(code: Any) -> Any:
        if code._cufunc_cache or code._linking_files or code._entry_name is None:
            return load(code)
        code.get_cubin()
        options = [f"-maxrregcount={code._max_registers}"] if code._max_registers else []
        language, made = ("ltoir", code.get_ltoir()) if code._lto else ("ptx", code.get_asm_str().encode())
        with forwarder.compiling(bytes(made), language=language, options=options, has_arrays=True):
            return load(code)

    libraries.get_cufunc = offer_and_load


def _intercept_launches(dispatchers: Any) -> None:
    launch = dispatchers.call

    @functools.wraps(launch)
    def call(self: Any, args: tuple[Any, ...], launch_config: Any) -> None:
        is_fusing = is_launching and (forwarder.THREAD.regions or forwarder.IS_PRELOADED)
        status = _try_to_launch(self, args, launch_config) if is_fusing else None
        if status != 0:
            launch(self, args, launch_config)  # which raises the error that its users know
        if status and status != _NO_CONTEXT:
            raise RuntimeError(f"an earlier launch has failed with CUDA's error {status}")

    dispatchers.call = call


def _try_to_launch(dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> int | None:
    """A try costs much of what Numba's launch does, so one that keeps failing is rarely repeated."""
    misses = _MISSES.pop(dispatcher, 0) if _MISSES else 0
    is_due = misses < _MISSES_BETWEEN_TRIES or not misses % _MISSES_BETWEEN_TRIES
    if (status := _launch(dispatcher, args, configuration) if is_due else None) is None:
        _MISSES[dispatcher] = misses + 1
    return status


def _launch(dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> int | None:
    """Return the driver's answer, or None if the launch is left to Numba."""
    if configuration.pre_launch_callbacks or dispatcher._launch_config_sensitive:
        return None
    library, arguments = forwarder.library(), Arguments(stream := int(configuration.stream.handle))
    try:
        forms = tuple(map(arguments.add, args))
        if (known := _find(dispatcher, forms, args, arguments, configuration)) is None:
            return None
        uses = [library.kfuse_use_of(known.handle, offset) for offset in known.table_offsets]
        if uses and (_ANY in uses or not arguments.only_numba):  # another library may count on Numba's wait
            return None
        arguments.upload_tables(known.kernel)
        data = known.pack(*arguments.values)
    except (UnusualError, struct.error):
        return None
    if _NOT_KNOWN_YET not in uses:
        if arguments.only_numba:
            library.kfuse_await_opening()
        return _call_driver(known.handle, configuration, stream, data)
    status = library.kfuse_read_back(None, 0, 0, arguments.stream)  # or the copy would wait for a plan
    if (status := status or _call_driver(known.handle, configuration, stream, data)) != 0:
        return status
    status, is_changed = arguments.download_tables(library.kfuse_read_back)
    if is_changed:
        _KNOWN[dispatcher][forms] = None
    return status


def _call_driver(handle: int, configuration: Any, stream: int, data: bytes) -> int | None:
    room = _room_for(len(data))()  # the driver's list, the size, and the arguments
    start = ctypes.addressof(room)
    room.raw = _LIST.pack(_BUFFER, start + _LIST.size, _BUFFER_SIZE, start + _LIST.size - 8, _END, len(data)) + data
    shape = *configuration.griddim, *configuration.blockdim, configuration.sharedmem
    if not 0 <= min(shape) <= max(shape) < 1 << 31:
        return None
    return int(forwarder.library().cuLaunchKernel(handle, *shape, stream, 0, room if data else None))


@functools.cache
def _room_for(argument_bytes: int) -> Any:
    """ctypes would make the type anew after each garbage collection."""
    return ctypes.c_char * (_LIST.size + argument_bytes)


def _find(
    dispatcher: Any, forms: tuple[object, ...], args: tuple[Any, ...], arguments: Arguments, configuration: Any
) -> _Known | None:
    kernels = _KNOWN.get(dispatcher) or _KNOWN.setdefault(dispatcher, {})
    compiled = dict.values(dispatcher.overloads)  # an OrderedDict's own would hash each signature
    if forms in kernels and ((known := kernels[forms]) is None or known.kernel in compiled):
        return known
    if len(kernels) == _MOST_FORMS:
        kernels.clear()
    kernels[forms] = None
    try:
        if (kernel := _kernel_for(dispatcher, args, configuration)) is None:
            return None
        if kernel.debug or kernel.cooperative or kernel.extensions or getattr(kernel, "launch_config_sensitive", False):
            return None
        handle = int(kernel._codelibrary.get_cufunc().handle)
    except Exception:  # Numba's own launch will meet it again
        return None
    layout = arguments.codes
    offsets = [struct.calcsize(f"{layout[:index]}0Q") for index, _ in arguments.tables]
    kernels[forms] = _Known(kernel, handle, struct.Struct(layout).pack, offsets)
    return kernels[forms]


def _kernel_for(dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> Any:
    """Return the one that Numba would take, unless it would have to choose or to convert an argument."""
    types = tuple(map(dispatcher.typeof_pyval, args))
    if dispatcher._can_compile and not dispatcher.specialized:
        if types not in dispatcher.overloads:
            _compile(dispatcher, args, configuration)
        return dispatcher.overloads.get(types)
    if kernel := dispatcher.overloads.get(types):
        return kernel
    if len(dispatcher.overloads) != 1:
        return None
    ((declared, kernel),) = dispatcher.overloads.items()
    pairs = zip(types, declared, strict=True)  # `float64[:]` takes an array of any layout
    return kernel if all(a == b or (hasattr(a, "layout") and a.copy(layout="A") == b) for a, b in pairs) else None


def _compile(dispatcher: Any, args: tuple[Any, ...], configuration: Any) -> None:
    """As Numba's launch does, since an extension may ask for the launch's configuration meanwhile."""
    keyword, earlier = sys.modules["numba.cuda.dispatcher"]._LAUNCH_CONFIG_KW, configuration._push_args(args)
    try:
        dispatcher._cuda_call(*args, **{keyword: configuration})
    finally:
        configuration._pop_args(earlier)
