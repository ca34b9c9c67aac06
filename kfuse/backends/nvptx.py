"""LLVM IR to PTX, and PTX to a cubin. Neither step needs a driver."""

import functools
import re

from cuda.bindings import nvjitlink

from kfuse.backends.atomic_scopes import keep_system_scope
from kfuse.backends.cache import Source
from kfuse.backends.device import Resources
from kfuse.errors import CompileError, DeviceError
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
    machine = llvm.nvptx_machine(architecture, 90 if capability == 110 else 88)
    with llvm.parsed(keep_system_scope(module, capability), machine) as native:
        llvm.optimize(native, machine)
        return _with_newest_version(machine.emit_assembly(native))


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
    options = [f"-arch={architecture}", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        data = ptx.encode() + b"\0"
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, data, len(data), name)
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            log = _fetch(linker, "error_log").decode(errors="replace").rstrip("\0") or str(error)
            raise CompileError(f"{name} cannot be assembled for {architecture}:\n{log}", log=log) from None
        log = _fetch(linker, "info_log").decode(errors="replace")
        return _fetch(linker, "linked_cubin"), _resources(ptx, name, log)
    finally:
        nvjitlink.destroy(linker)


def _fetch(linker: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, buffer)
    return bytes(buffer)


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
