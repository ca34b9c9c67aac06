"""LLVM IR to PTX, and PTX to a cubin. Neither step needs a driver."""

import re

from cuda.bindings import nvjitlink

from kfuse.backends.device import Resources
from kfuse.errors import CompileError
from kfuse.ir import llvm
from kfuse.ir.model import Module


def ptx_version(architecture: str) -> int:
    """Return the PTX version to write: the newest that every CUDA 13 assembler and this LLVM know."""
    return 90 if architecture == "sm_110" else 88


def emit_ptx(module: Module, architecture: str) -> str:
    machine = llvm.nvptx_machine(architecture, ptx_version(architecture))
    with llvm.parsed(module, machine) as native:
        llvm.optimize(native, machine)
        return str(machine.emit_assembly(native))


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
