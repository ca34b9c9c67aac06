"""CuPy's private API, but for its cuBLAS: finding the source of its kernels, and what its captured work needs."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cupy

from kfuse.interop.guests.cupy import ADDED_OPTIONS, SUPPORTED_RELEASE, is_plain

_OWN_MEMOS = {"ufunc": "_kernel_memo", "ElementwiseKernel": "_elementwise_kernel_memo"}


class Source(NamedTuple):
    """What `Program.from_cuda` needs to compile a module as CuPy does."""

    code: str
    options: tuple[str, ...]
    instantiate: tuple[str, ...]


class _Found(Exception):
    """Ends a compilation that was started only to see its source."""


_SOURCES: dict[int, tuple[Any, Source | None]] = {}
"""By a module's handle, which stays that module's since it is kept here."""
_FORGOTTEN: list[Any] = []  # the user's own graphs may still run these kernels
_THREAD = threading.local()


def is_supported() -> bool:
    return bool(cupy.__version__.partition(".")[0] == SUPPORTED_RELEASE)


def source_of_module(handle: int) -> Source | None:
    """Return None for a library's machine code, and for what only CuPy can compile."""
    return _SOURCES.get(handle, (None, None))[1]


def source_of_raw_kernel(kernel: Any) -> Source | None:
    """Return None for machine code, and for what only CuPy can compile."""
    if not is_supported():
        return None
    state = kernel.__getstate__()
    names = ("options", "backend", "translate_cucomplex", "enable_cooperative_groups", "jitify", "name_expressions")
    return _prepared_source(state["code"], *(state[name] for name in names))


def watch_compilations() -> None:
    """From now on, learn the source of every kernel that CuPy runs, also of those that it has run before."""
    if is_supported():  # otherwise no source is known, and all runs as it was captured
        _learn_earlier_modules()


def fft_plans() -> list[Any]:
    """Return the cached FFT plans. They own tables that their kernels read, and the cache may drop them."""
    return [node.plan for _, node in cupy.fft.config.get_plan_cache()]


@functools.cache
def _install_hook() -> None:
    """Wrap the one function through which CuPy compiles, to note each module's source."""
    compile_module = cupy.cuda.compiler._compile_module_with_cache

    @functools.wraps(compile_module)
    def compile_and_note(code: str, options: Iterable[str] = (), **settings: Any) -> Any:
        names = tuple(settings.get("name_expressions") or ())
        source = Source(code, (*options, *ADDED_OPTIONS), names) if is_plain(settings) else None
        if getattr(_THREAD, "stops_at_source", False):
            raise _Found(source)
        module = compile_module(code, options, **settings)
        if isinstance(module, cupy.cuda.Module):
            _SOURCES[module.ptr] = module, source
        return module

    cupy.cuda.compiler._compile_module_with_cache = compile_and_note


def _prepared_source(
    code: str | None, options: Any, backend: str, translates: bool, cooperates: bool, jitify: bool, names: Any
) -> Source | None:
    """Let CuPy prepare a raw kernel's source and options, and stop it there. That needs no GPU."""
    if code is None:
        return None
    _install_hook()
    _THREAD.stops_at_source = True
    try:
        cupy._core.core.compile_with_cache(
            code, options, None, False, backend, translates, cooperates, names, None, jitify
        )
    except _Found as found:
        source: Source | None = found.args[0]
        return source
    finally:
        _THREAD.stops_at_source = False
    return None


@functools.cache
def _learn_earlier_modules() -> None:
    """Make CuPy fetch its own kernels anew. Raw modules hold the user's variables, so they stay, and are looked at."""
    _install_hook()
    raw_closure = gc.get_referents(cupy._core.raw._get_raw_module)[0]
    for (_, (code, _, *settings, _), *_), module in _memo_in(raw_closure).copy().items():
        _SOURCES.setdefault(module.ptr, (module, _prepared_source(code, *settings)))
    for memo in _memos(type(raw_closure)):
        for key in [key for key, value in memo.copy().items() if isinstance(value, cupy.cuda.Function)]:
            _FORGOTTEN.append(memo.pop(key))


def _memos(closure_type: type) -> Iterator[dict[Any, Any]]:
    """Yield every dictionary in which CuPy remembers compiled functions."""
    owners = {getattr(cupy, name): memo for name, memo in _OWN_MEMOS.items()}
    for each in gc.get_objects():
        if type(each) is closure_type:
            yield _memo_in(each)
        for owner, memo in owners.items():
            if issubclass(type(each), owner):
                yield getattr(each, memo) or {}


def _memo_in(closure: Any) -> dict[Any, Any]:
    """Return the dictionary of a `cupy.memoize` closure, which Cython does not expose by name."""
    return next((each for each in gc.get_referents(closure) if type(each) is dict), {})
