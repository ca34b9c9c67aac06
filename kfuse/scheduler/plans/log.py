"""`KFUSE_LOG`: one line on stderr for each plan, once it is known what became of it, or else at exit."""

import sys
import time
import weakref

from kfuse.report.wording import clipped, counted, printable
from kfuse.scheduler.plans.keys import PlanKey
from kfuse.settings import is_on

_START = time.monotonic()


class PlanLog:
    """The line of one plan, whose clock starts when that is asked for."""

    def __init__(self, key: PlanKey) -> None:
        self._asked = time.monotonic()
        names = dict.fromkeys(config.launcher.kernel.name for config in key.configs)
        what = f"plan for {counted(key.length, 'launch')} ({clipped(printable(', '.join(names)))})"
        self._parts = [f"{what}: asked for at {self._asked - _START:.2f} s", "not ready at exit"]
        self._print = weakref.finalize(self, _print, self._parts) if is_on("KFUSE_LOG") else lambda: None

    def note_arrival(self, _answer: object) -> None:
        self._parts[1:] = [f"took {time.monotonic() - self._asked:.2f} s", "kept, but never measured"]

    def close(self, outcome: str = "") -> None:
        """Only the first call prints."""
        self._parts[-1] = outcome or self._parts[-1]
        self._print()


def _print(parts: list[str]) -> None:
    print("kfuse:", ", ".join(parts), file=sys.stderr, flush=True)
