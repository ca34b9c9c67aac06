"""The part of a `kfuse.fuse()` region that the forwarder has: all that other libraries launch, from any thread."""

import contextlib
import ctypes
import pickle
import threading
import warnings

from kfuse.interop.driver.settings import Flag
from kfuse.interop.guests import forwarder, lines
from kfuse.report.history import History
from kfuse.settings import is_on

_CURES = "import kfuse before any other library that uses the GPU, or run the program under `kfuse exec`"
_LOCK = threading.RLock()
_OPEN: list["ForwardedRegion"] = []
"""The last decides."""


class ForwardedRegion:
    """A `hooks.Forwarded`. It is open once it is made."""

    def __init__(self, fuses: bool, wait: bool | None, skips_syncs: bool) -> None:
        self._flags = Flag.REPORTS | Flag.IDLE
        if fuses:
            waiting = Flag.WAITS if wait or is_on("KFUSE_VERIFY") else Flag.OPENING * (wait is None)
            self._flags = Flag(Flag.REPORTS | Flag.FUSES | waiting | Flag.SKIPS_SYNCS * skips_syncs)
        self._hooks, self._thread = contextlib.ExitStack(), threading.get_ident()
        self._last: int | None = None
        self._known: tuple[int, History] | None = None
        with _LOCK:
            self._first = forwarder.library().kfuse_switch(self._flags, False)
            _OPEN.append(self)
        if not forwarder.THREAD.regions:
            for enter in (lines.located, *forwarder.WHILE_FUSING):
                self._hooks.enter_context(enter())
        forwarder.THREAD.regions += 1

    def close(self) -> None:
        with _LOCK:
            _OPEN.remove(self)
            self._last = forwarder.library().kfuse_switch(_OPEN[-1]._flags if _OPEN else 0, True)
        if self._thread == threading.get_ident():  # its hooks cannot be reached from another, and do no harm
            forwarder.THREAD.regions -= 1
            self._hooks.close()
        if is_on("KFUSE_VERIFY"):
            self.history()  # which raises what has been found

    def submit(self) -> None:
        with _LOCK:
            if _OPEN:
                forwarder.library().kfuse_switch(_OPEN[-1]._flags, False)

    def history(self) -> History | None:
        last = forwarder.library().kfuse_mark() if self._last is None else self._last
        if last <= self._first:
            return None
        if self._known is None or self._known[0] != last:
            answers: list[bytes] = []
            take = forwarder.TAKER(lambda start, size: answers.append(ctypes.string_at(start, size)))
            forwarder.library().kfuse_report(self._first, last, take)
            if not answers:
                _warn("kfuse's planning process has ended, so other libraries' launches run unfused and unreported")
                return None
            history, failure = pickle.loads(answers[0])
            self._known = last, history
            if failure:
                raise failure
        return self._known[1]


class Forwarding:
    """A `hooks.FORWARDING`. `why_not` is what `attach` has returned."""

    def __init__(self, why_not: str) -> None:
        self._why_not = why_not

    def __call__(self, is_on_a_gpu: bool, fuses: bool, wait: bool | None, skips_syncs: bool) -> ForwardedRegion | None:
        if forwarder.library():
            while fuses and forwarder.PROBLEMS:
                _warn(forwarder.PROBLEMS.pop())
            return ForwardedRegion(fuses, wait, skips_syncs)
        if is_on_a_gpu and fuses and self._why_not:
            why, self._why_not = self._why_not, ""
            _warn(f"{why}, so the launches of CuPy, Triton and other libraries go unseen: {_CURES}")
        return None


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)
