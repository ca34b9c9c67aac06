"""The compile cache: the same IR is turned into machine code once, and loaded once on each device."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence

from kfuse import workers
from kfuse.backends.device import Device, Executable
from kfuse.cache import Shelf
from kfuse.frontends.listing import Listing
from kfuse.ir import jit
from kfuse.ir.model import Module

_RUNTIME: Shelf[tuple[bytes, Sequence[str]]] = Shelf("runtime")
_MOST_LOADED = 1024
_LOADED: dict[tuple[Device, Listing], Executable] = {}
"""The least recently used comes first. Finalisers remove entries at any moment, so each step on it is atomic."""


def compile_cached(device: Device, listing: Listing) -> Executable:
    executable = _LOADED.pop((device, listing), None) or device.compile(listing)
    _LOADED[device, listing] = executable
    for key in list(_LOADED)[:1] if len(_LOADED) > _MOST_LOADED else ():
        _LOADED.pop(key, None)
    return executable


def forget_compiled(executables: Collection[Executable]) -> None:
    for key, executable in _LOADED.copy().items() if executables else ():
        if executable in executables:
            _LOADED.pop(key, None)


def compile_ahead(device: Device, listings: Iterable[Listing]) -> None:
    """Do in parallel what `compile_cached` is about to be asked for. A failure comes again when it is."""
    if len(distinct := list(dict.fromkeys(listings))) > 1:
        is_host = device.ordinal is None
        workers.run_each(functools.partial(compile_cached, device) if is_host else device.assemble, distinct)


def load_own_code(name: str, build: Callable[[], Module]) -> tuple[jit.Library, Sequence[str]]:
    """Return a piece of kfuse's own native code, and the functions that it defines."""

    def compile_it() -> tuple[bytes, Sequence[str]]:
        module = build()
        return jit.compile_optimized(module), [each.name for each in module.functions.values() if each.blocks]

    machine_code, functions = _RUNTIME.fetch((name, jit.host_machine()), compile_it)
    return jit.Library(machine_code, functions, {}), functions
