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
from kfuse.interop.guests.numba_arguments import Arguments, Form, Layout, UnusualError

SUPPORTED_SERIES = "0.30"
_MOST_FORMS = 256
_MISSES_BETWEEN_TRIES = 32
_NO_CONTEXT = 201
_ANY, _ONLY_READS, _NOT_KNOWN_YET = range(3)

is_launching = True
"""Off once a queue watches Numba's arrays, since it must then see each of Numba's launches."""


class _Known(NamedTuple):
    kernel: Any
    handle: int
    layout: Layout
    table_offsets: list[int]


_KNOWN: weakref.WeakKeyDictionary[Any, dict[Form, _Known | None]] = weakref.WeakKeyDictionary()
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
        if is_launching and (forwarder.THREAD.regions or forwarder.IS_PRELOADED):
            launch_directly(self, args, launch_config, launch)
        else:
            launch(self, args, launch_config)

    dispatchers.call = call


def launch_directly(dispatcher: Any, args: tuple[Any, ...], configuration: Any, numbas: Callable[..., None]) -> None:
    """Call the driver, or else `numbas` launch. Without the forwarder, an argument must be another library's array."""
    if (status := _try_to_launch(dispatcher, args, configuration)) != 0:
        numbas(dispatcher, args, configuration)  # which raises the error that its users know
    if status and status != _NO_CONTEXT:
        raise RuntimeError(f"an earlier launch has failed with CUDA's error {status}")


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
    library, stream = forwarder.library(), int(configuration.stream.handle)
    try:
        arguments = Arguments(stream, args)
        if (known := _find(dispatcher, args, arguments, configuration)) is None:
            return None
        if arguments.tables and not arguments.only_numba:  # another library may count on Numba's wait
            return None
        if _ANY in (uses := [library.kfuse_use_of(known.handle, offset) for offset in known.table_offsets]):
            return None
        arguments.upload_tables(known.kernel)
        packed = known.layout.pack(known.handle, configuration, stream, arguments.values)
    except (UnusualError, struct.error):
        return None
    if _NOT_KNOWN_YET not in uses:
        if arguments.only_numba:
            library.kfuse_await_opening()
        return _launcher()(packed)
    status = library.kfuse_read_back(None, 0, 0, arguments.stream)  # or the copy would wait for a plan
    if status := status or _launcher()(packed):
        return int(status)
    status, is_changed = arguments.download_tables(library.kfuse_read_back)
    if is_changed:
        _KNOWN[dispatcher][arguments.form] = None
    return status


@functools.cache
def _launcher() -> Callable[[bytes], int]:
    """The driver's name leads to the forwarder, if there is one."""
    return functools.partial(forwarder.hooks().kfuse_launch_packed, ctypes.CDLL("libcuda.so.1").cuLaunchKernel)


def _find(dispatcher: Any, args: tuple[Any, ...], arguments: Arguments, configuration: Any) -> _Known | None:
    kernels, form = _KNOWN.get(dispatcher) or _KNOWN.setdefault(dispatcher, {}), arguments.form
    compiled = dict.values(dispatcher.overloads)  # an OrderedDict's own would hash each signature
    if (known := kernels.get(form)) and known.kernel in compiled:
        return known
    if known is None and form in kernels:
        return None
    if len(kernels) == _MOST_FORMS:
        kernels.clear()
    kernels[form] = None
    layout = Layout(form)
    try:
        if (kernel := _kernel_for(dispatcher, args, configuration)) is None:
            return None
        if kernel.debug or kernel.cooperative or kernel.extensions or getattr(kernel, "launch_config_sensitive", False):
            return None
        handle = int(kernel._codelibrary.get_cufunc().handle)
    except Exception:  # Numba's own launch will meet it again
        return None
    kernels[form] = _Known(kernel, handle, layout, [layout.offsets[index] for index, _ in arguments.tables])
    return kernels[form]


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
