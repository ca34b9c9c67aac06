"""LLVM IR to PTX, and PTX to a cubin. Neither step needs a driver."""

import functools
import re

from cuda.bindings import nvjitlink

from kfuse.backends import assembler
from kfuse.backends.atomic_scopes import keep_system_scope
from kfuse.backends.cache import Source
from kfuse.backends.device import Resources
from kfuse.errors import DeviceError
from kfuse.ir import llvm
from kfuse.ir.model import Module


@functools.cache
def assembler_version() -> tuple[int, int]:
    """Return the CUDA release of nvJitLink, which this loads."""
    try:
        major, minor = nvjitlink.version()
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"GPU code needs nvJitLink: pip install 'cuda-toolkit[nvjitlink]' ({error})") from None
    return major, minor


def emit_ptx(module: Module, architecture: str) -> str:
    capability = int(re.sub(r"\D", "", architecture))
    version = 90 if capability == 110 else 88
    return _with_newest_version(llvm.emit_ptx(keep_system_scope(module, capability), architecture, version))


def _with_newest_version(ptx: str) -> str:
    """Inline assembly may hold instructions that are newer than any version LLVM knows. CUDA 13.n reads PTX 9.n."""
    major, minor = assembler_version()
    if major != 13:
        return ptx
    return re.sub(r"^\.version .*", f".version 9.{minor}", ptx, count=1, flags=re.MULTILINE)


def build(module: Module, architecture: str) -> tuple[bytes, Resources]:
    """Return a kernel's cubin and resources. The planner asks before the device does, and it is compiled once."""
    return _build(Source.of(module), architecture)


@functools.lru_cache(maxsize=256)
def _build(source: Source, architecture: str) -> tuple[bytes, Resources]:
    return assemble(emit_ptx(source.module, architecture), source.module.entry.name, architecture)


def assemble(ptx: str, name: str, architecture: str) -> tuple[bytes, Resources]:
    """Return the cubin of `ptx`, and the resources of its kernel `name`."""
    cubin, log = assembler.assemble(ptx, name, architecture)
    return cubin, _resources(ptx, name, log)


def _resources(ptx: str, name: str, log: str) -> Resources:
    def figure(pattern: str) -> int:
        found = re.search(rf"properties for '?{re.escape(name)}'?:?\n(?:(?!properties for).)*?{pattern}", log, re.S)
        return int(found[1]) if found else 0

    return Resources(
        ptx,
        registers=figure(r"[Uu]sed (\d+) registers"),
        shared_bytes=figure(r"(\d+) bytes smem"),
        local_bytes=max(figure(r"(\d+) bytes stack frame"), figure(r"(\d+) stack")),
        spilled_bytes=figure(r"(\d+) bytes spill stores"),
    )
