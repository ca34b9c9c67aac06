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
from kfuse.backends.nvptx.packed_products import split_packed_products
from kfuse.backends.nvptx.resources import Resources, read_resources
from kfuse.cache import Shelf, toolkit
from kfuse.errors import CompileError, DeviceError
from kfuse.frontends.architectures import architecture_of
from kfuse.frontends.listing import Listing
from kfuse.ir import llvm
from kfuse.ir.dumps import dump
from kfuse.ir.model import Module
from kfuse.workers import WorkerKilledError


class Cubin(NamedTuple):
    data: bytes
    resources: Resources
    is_stored: bool = False
    """Whether it came from the disk cache."""


_PTX_VERSION = 90
_KNOWN_TO_LLVM = (50, 75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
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


def emit_ptx(module: Module, target: str) -> str:
    """Return optimised PTX for a target such as `sm_90` or `sm_90a`."""
    capability = _capability_of(target)
    known = target.replace(str(capability), str(max(each for each in _KNOWN_TO_LLVM if each <= capability)))
    ptx = llvm.emit_ptx(keep_system_scope(module, capability), known, _PTX_VERSION)
    ptx = ptx.replace(f"\n.target {known}", f"\n.target {target}", 1)
    return _with_newest_version(split_packed_products(truncate_before_storing(ptx)))


def _capability_of(target: str) -> int:
    return int(re.sub(r"\D", "", target))


def _with_newest_version(ptx: str) -> str:
    """Inline assembly may hold instructions that are newer than any version LLVM knows. CUDA 13.n reads PTX 9.n."""
    major, minor = assembler_version()
    if major != 13:
        return ptx
    return re.sub(r"^\.version .*", f".version 9.{minor}", ptx, count=1, flags=re.MULTILINE)


@cachetools.cached(_RECENT, key=lambda *key: key, lock=_LOCK)
def build(listing: Listing, architecture: str, /) -> Cubin:
    """Return a kernel's cubin. It is remembered, since it is assessed first and loaded later."""
    return _cubin(listing.digest, lambda target: emit_ptx(listing.module, target), listing.name, architecture)


def remember(listing: Listing, architecture: str, cubin: Cubin) -> None:
    """Take a cubin that another process has built."""
    with _LOCK:
        _RECENT[listing, architecture] = cubin


def build_ptx(ptx: str, name: str, architecture: str) -> Cubin:
    """Return the cubin of PTX as it stands, for a kernel that cannot be lifted."""
    return _cubin(ptx, lambda _: ptx, name, architecture)


def _cubin(source: str, ptx_for: Callable[[str], str], name: str, architecture: str) -> Cubin:
    """`source` identifies the code in the disk cache, and `ptx_for` is called only if it is not there."""
    key = source, name, toolchain(architecture)
    if (cubin := _CUBINS.get(key)) is None:
        cubin = _assemble_for_any(ptx_for, name, *architecture_of(_capability_of(architecture)).targets)
        _CUBINS.put(key, cubin._replace(is_stored=True))
    return cubin


def _assemble_for_any(ptx_for: Callable[[str], str], name: str, target: str, *others: str) -> Cubin:
    """Try the targets in turn, since only the assembler knows which instructions need an `a` target.

    The plain one comes first, because its PTX also suits later GPUs.
    """
    try:
        dump(name, "ptx", ptx := ptx_for(target))
        return Cubin(*assemble(ptx, name, target))
    except CompileError as error:
        if not others or isinstance(error, WorkerKilledError):
            raise
    return _assemble_for_any(ptx_for, name, *others)


def assemble(ptx: str, name: str, architecture: str) -> tuple[bytes, Resources]:
    """Return the cubin of `ptx`, and the resources of its kernel `name`."""
    cubin, log = assembler.assemble(ptx, name, architecture)
    return cubin, read_resources(ptx, name, log)
