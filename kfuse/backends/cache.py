"""The compile cache: the same IR is turned into machine code once, and loaded once on each device."""

import functools
from collections.abc import Iterable

from kfuse import workers
from kfuse.backends.device import Device, Executable
from kfuse.backends.nvptx import codegen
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


def forget_compiled(device: Device, listings: Iterable[Listing]) -> None:
    """Let go of some kernels, so that they are unloaded once their last user is gone."""
    for listing in listings:
        _LOADED.pop((device, listing), None)


def compile_ahead(device: Device, listings: Iterable[Listing]) -> None:
    """Do, on any thread and in parallel, what `compile_cached` needs no driver for. Errors are left for it to raise."""
    workers.run_each(functools.partial(_compile_without_driver, device), list(dict.fromkeys(listings)))


def _compile_without_driver(device: Device, listing: Listing) -> None:
    if device.ordinal is None:
        compile_cached(device, listing)
    elif device.architecture:
        codegen.build(listing, device.architecture)
