"""What this process has compiled and run."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Stats:
    """What `kfuse.stats()` returns: counts for this process since it started."""

    compiles: int = 0
    """Kernels turned into machine code."""
    disk_hits: int = 0
    """Entries taken from a disk cache."""
    plan_hits: int = 0
    """Submissions that found their plan ready."""
    device_launches: int = 0
    """Kernels run, counted where the device is called."""


COUNTERS = Stats()


def stats() -> Stats:
    """Return a snapshot of this process's counts."""
    return dataclasses.replace(COUNTERS)
