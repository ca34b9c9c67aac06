"""How a command is to be run."""

import enum
from pathlib import Path
from typing import NamedTuple


class Flag(enum.IntFlag):
    """The forwarder's `settings`, as in forwarder.h."""

    FUSES = 1
    WAITS = 2
    SKIPS_SYNCS = 4
    REPORTS = 8
    DEFERS_ALL = 16
    LOGS = 32
    OPENING = 128
    IDLE = 256


class Settings(NamedTuple):
    """Most are the options of `kfuse exec`. Paths are absolute."""

    device: str | None = None
    """`cpu` or a name of `sim`, or None for the machine's GPUs."""
    fuses: bool = True
    waits: bool = False
    skips_syncs: bool = False
    prints_report: bool = False
    html: Path | None = None
    json: Path | None = None
    pickle: Path | None = None
    """Where the command's own process leaves its `Report`, or the `Error` that has ended it."""
    sources: tuple[Path, ...] = ()
    """The files that the program was built from, which have the names of parameters."""
    defers_all: bool = False
    """As `kfuse run` promises: launches on managed memory are held too, and events do not time the waits for plans."""
    verifies: bool = False
    has_terminal: bool = False
    has_only_regions: bool = False
    """For a program that has attached the forwarder itself."""

    @property
    def reports(self) -> bool:
        return bool(self.prints_report or self.html or self.json or self.pickle)
