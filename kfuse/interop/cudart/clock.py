"""The clock that the program's events read."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    """The host's time, without what kfuse spends on compiling and planning."""

    def __init__(self) -> None:
        self._stopped_for = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._stopped_for

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Leave out the time that a block takes. Such blocks may nest."""
        start = self.now()
        try:
            yield
        finally:
            self._stopped_for += self.now() - start
