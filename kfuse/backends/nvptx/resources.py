"""What the assembler reports of a kernel."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """What the assembler made of a kernel."""

    ptx: str
    registers: int
    shared_bytes: int
    """Static shared memory."""
    local_bytes: int
    """The stack frame of one thread, spills included."""
    spilled_bytes: int = 0


def read_resources(ptx: str, name: str, log: str) -> Resources:
    """Return the figures of the kernel `name` in the assembler's log."""

    def figure(pattern: str) -> int:
        """The log has a section for each function, which starts with "properties for" and its name."""
        found = re.search(rf"properties for '?{re.escape(name)}'?:?\n(?:(?!properties for).)*?{pattern}", log, re.S)
        return int(found[1]) if found else 0

    return Resources(
        ptx,
        registers=figure(r"[Uu]sed (\d+) registers"),
        shared_bytes=figure(r"(\d+) bytes smem"),
        local_bytes=max(figure(r"(\d+) bytes stack frame"), figure(r"(\d+) stack")),
        spilled_bytes=figure(r"(\d+) bytes spill stores"),
    )
