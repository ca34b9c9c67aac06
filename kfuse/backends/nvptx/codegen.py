"""LLVM IR to PTX, and PTX to a cubin. Neither step needs a driver."""

import functools
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

import cachetools

from kfuse.backends.nvptx import assembler
from kfuse.backends.nvptx.atomic_scopes import keep_system_scope
from kfuse.backends.nvptx.narrow_stores import truncate_before_storing
from kfuse.backends.nvptx.resources import Resources, read_resources
from kfuse.cache import Shelf, toolkit
from kfuse.errors import DeviceError
from kfuse.frontends.listing import Listing
from kfuse.ir import llvm
from kfuse.ir.dumps import dump
from kfuse.ir.model import Module


class Cubin(NamedTuple):
    data: bytes
    resources: Resources
    is_stored: bool = False
    """Whether it came from the disk cache."""


_CUBINS: Shelf[Cubin] = Shelf("cubin", Cubin, Resources)
_RECENT: cachetools.LRUCache[tuple[Listing, str], Cubin] = cachetools.LRUCache(256)
_LOCK = threading.Lock()


@functools.cache
def toolchain(architecture: str) -> object:
    """Return what a cubin depends on beside its source and kfuse itself."""
    return architecture, toolkit.located("nvJitLink", assembler.library_path)


@functools.cache
def assembler_version() -> tuple[int, int]:
    """Return the CUDA release of nvJitLink."""
    try:
        return assembler.version()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"GPU code needs nvJitLink: pip install 'cuda-toolkit[nvjitlink]' ({error})") from None


def emit_ptx(module: Module, architecture: str) -> str:
    """Return optimised PTX for an architecture such as `sm_90`."""
    capability = int(re.sub(r"\D", "", architecture))
    version = 90 if capability == 110 else 88  # PTX 8.8 has every architecture but that one
    ptx = llvm.emit_ptx(keep_system_scope(module, capability), architecture, version)
    ptx = _with_newest_version(truncate_before_storing(ptx))
    dump(module.entry.name, "ptx", ptx)
    return ptx


def _with_newest_version(ptx: str) -> str:
    """Inline assembly may hold instructions that are newer than any version LLVM knows. CUDA 13.n reads PTX 9.n."""
    major, minor = assembler_version()
    if major != 13:
        return ptx
    return re.sub(r"^\.version .*", f".version 9.{minor}", ptx, count=1, flags=re.MULTILINE)


@cachetools.cached(_RECENT, key=lambda *key: key, lock=_LOCK)
def build(listing: Listing, architecture: str, /) -> Cubin:
    """Return a kernel's cubin. It is remembered, since it is assessed first and loaded later."""
    return _cubin(listing.digest, lambda: emit_ptx(listing.module, architecture), listing.name, architecture)


def remember(listing: Listing, architecture: str, cubin: Cubin) -> None:
    """Take a cubin that another process has built."""
    with _LOCK:
        _RECENT[listing, architecture] = cubin


def build_ptx(ptx: str, name: str, architecture: str) -> Cubin:
    """Return the cubin of PTX as it stands, for a kernel that cannot be lifted."""
    return _cubin(ptx, lambda: ptx, name, architecture)


def _cubin(source: str, ptx: Callable[[], str], name: str, architecture: str) -> Cubin:
    """`source` identifies the code in the disk cache, and `ptx` is called only if it is not there."""
    key = source, name, toolchain(architecture)
    if (cubin := _CUBINS.get(key)) is None:
        cubin = Cubin(*assemble(ptx(), name, architecture))
        _CUBINS.put(key, cubin._replace(is_stored=True))
    return cubin


def assemble(ptx: str, name: str, architecture: str) -> tuple[bytes, Resources]:
    """Return the cubin of `ptx`, and the resources of its kernel `name`."""
    cubin, log = assembler.assemble(ptx, name, architecture)
    return cubin, read_resources(ptx, name, log)
