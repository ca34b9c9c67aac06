"""The sections of ELF files, both the host's and cubins."""

import io
from collections.abc import Callable

from kfuse.frontends.binaries.fatbin import DamagedError

MAGIC = b"\x7fELF"

_MACHINE, _CUDA = slice(18, 20), (190).to_bytes(2, "little")


def is_cubin(data: bytes) -> bool:
    return data.startswith(MAGIC) and data[_MACHINE] == _CUDA


def sections_of(data: bytes, is_wanted: Callable[[str], object]) -> dict[str, bytes]:
    """Return the contents of the sections that have some names."""
    from elftools.elf.elffile import ELFFile  # slow to import

    try:
        wanted = (each for each in ELFFile(io.BytesIO(data)).iter_sections() if is_wanted(each.name))
        spans = {each.name: (each["sh_offset"], each["sh_size"]) for each in wanted}
    except Exception as error:  # pyelftools lets errors of many kinds through
        raise DamagedError(f"its ELF headers cannot be read: {error}") from None
    if any(start + size > len(data) for start, size in spans.values()):
        raise DamagedError("a section is cut short")
    return {name: data[start : start + size] for name, (start, size) in spans.items()}
