"""Kernels that run as the PTX that they came in."""

import functools
import struct

from kfuse.errors import CompileError
from kfuse.frontends.binaries import elf
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.module_variables import variables_reached
from kfuse.frontends.ptx import parse_ptx

_RECORD, _PARAMETER = struct.Struct("<BBH"), struct.Struct("<4xHH")
_SIZED = 4  # the format of a record that a body follows
_PARAMETER_TAGS = (0x17, 0x45)  # the second is for kernels with over 4 KiB of parameters

parse_cached = functools.lru_cache(maxsize=1)(parse_ptx)
"""Each kernel comes with its whole module's PTX, so the last tree is kept for the next kernel."""


def ptx_of(kernel: Kernel, reason: CompileError) -> str:
    """Return the PTX, or raise the reason for wanting it."""
    if kernel.original_ptx is None:
        raise reason
    if variables := variables_reached(parse_cached(kernel.original_ptx), kernel.symbol):
        problem = f"it would have a copy of {variables[0]} of its own: pass the variable as an argument"
        raise CompileError(f"{reason}\nIf {kernel.name} ran as it is, {problem}", file=reason.file, line=reason.line)
    return kernel.original_ptx


def parameter_offsets(cubin: bytes, symbol: str) -> list[int]:
    """Return where the machine code has each parameter.

    They are aligned within their constant bank, and start at a multiple of only 16 there. So it is not C's layout.
    """
    (records,) = elf.sections_of(cubin, f".nv.info.{symbol}".__eq__).values()
    offsets, position = {}, 0
    while position < len(records):
        form, tag, size = _RECORD.unpack_from(records, position)
        position += _RECORD.size
        if tag in _PARAMETER_TAGS:
            number, offset = _PARAMETER.unpack_from(records, position)
            offsets[number] = offset
        position += size if form == _SIZED else 0
    return [offsets[number] for number in range(len(offsets))]
