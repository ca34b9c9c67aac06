"""The compile cache: the same IR is turned into machine code once, and loaded once on each device."""

import functools
from collections.abc import Collection, Iterable

from kfuse import workers
from kfuse.backends.device import Device, Executable
from kfuse.frontends.listing import Listing

_MOST_LOADED = 1024
_LOADED: dict[tuple[Device, Listing], Executable] = {}
"""The least recently used comes first. Finalisers remove entries at any moment, so each step on it is atomic."""


def compile_cached(device: Device, listing: Listing) -> Executable:
    """Return a kernel as the device has loaded it, loading it first if need be."""
    executable = _LOADED.pop((device, listing), None) or device.compile(listing)
    _LOADED[device, listing] = executable
    if len(_LOADED) > _MOST_LOADED:
        for oldest in list(_LOADED)[:1]:
            _LOADED.pop(oldest, None)
    return executable


def forget_compiled(executables: Collection[Executable]) -> None:
    """Let go of some kernels, so that they are unloaded once their last user is gone."""
    if not executables:
        return
    for key, executable in _LOADED.copy().items():
        if executable in executables:
            _LOADED.pop(key, None)


def compile_ahead(device: Device, listings: Iterable[Listing]) -> None:
    """Do in parallel what `compile_cached` is about to be asked for. Errors are left for that call to raise."""
    distinct = list(dict.fromkeys(listings))
    if len(distinct) < 2:
        return
    if device.ordinal is None:
        workers.run_each(functools.partial(compile_cached, device), distinct)
    else:  # loading needs the driver, so it is left to the caller's thread
        workers.run_each(device.assemble, distinct)
