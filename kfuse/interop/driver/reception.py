"""Receives a process: it gets what earlier runs have left at once, and a `Session` once the compiler is loaded.

Loading takes a second or two, and slows a program that the host bounds meanwhile. So it waits until it can be of use.
A command that has not run before gets it as soon as kernels are in sight, since its own start then hides the loading.
"""

import contextlib
import mmap
import os
import socket
import sys
import threading
from pathlib import Path

from kfuse import garbage, workers
from kfuse.cache import Shelf, installation
from kfuse.interop.driver import daemon
from kfuse.interop.driver.messages import HAS_LAYOUT, WORD, Channel, News
from kfuse.interop.driver.offers import Offers
from kfuse.interop.driver.reporting import Reporter
from kfuse.interop.driver.settings import Settings
from kfuse.interop.driver.verdicts import Verdicts
from kfuse.planner import starting
from kfuse.settings import is_on

_NICENESS = 10
_SWITCH_SECONDS = 1e-4  # after each system call, the channel's thread waits this long for one that loads or studies
_SECONDS_ON_OLD_PLANS = 3
_MOST_UNREAD = 200_000  # a program that keeps allocating would fill the memory with its news
_AWAITED = News.QUESTION, News.BATCH, News.GRAPH, News.REPORT
_GRAPH_WAITS = slice(2 * WORD, 3 * WORD)
_HAS_RUN: Shelf[bool] = Shelf("command")


def server(settings: Settings, command_id: int) -> daemon.Serve:
    reporter = Reporter(settings, command_id)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start one for each core, which spin while the program starts
    return lambda connection, pid: _receive(connection, pid, settings, reporter)


def main() -> None:
    """For a program that has attached the forwarder itself."""
    settings = Settings(verifies=is_on("KFUSE_VERIFY"), has_terminal=os.isatty(2), has_only_regions=True)
    daemon.serve_standard_input(server(settings, os.getppid()))


class _Need:
    """Tells from the news when the compiler is needed."""

    def __init__(self, settings: Settings, is_new: bool) -> None:
        self._is_new = is_new
        self.exists, self.is_due, self.is_urgent = False, threading.Event(), threading.Event()
        self.has_sources = False
        """Whether a library compiles its kernels at run time."""
        self._has_code, self._may_fuse, self._messages = False, not settings.has_only_regions, 0

    def note(self, kind: int, body: bytes) -> None:
        self._has_code |= kind == News.KERNEL and any(body[HAS_LAYOUT])
        self.has_sources |= kind == News.EXPECTED
        self._may_fuse |= kind == News.SEEN
        self._messages += 1
        if is_awaited := kind in _AWAITED and (kind != News.GRAPH or self._has_code or any(body[_GRAPH_WAITS])):
            self.is_urgent.set()
        is_likely = (self._has_code and self._may_fuse) or (kind == News.EXPECTED and self._is_new)
        if not self.exists and (is_awaited or is_likely or self._messages == _MOST_UNREAD):
            self.exists = True
            self.is_due.set()


def _receive(connection: socket.socket, pid: int, settings: Settings, reporter: Reporter) -> None:
    if not settings.waits:
        os.nice(_NICENESS)  # the program comes first
    sys.setswitchinterval(_SWITCH_SECONDS)
    sys.stderr = channel = Channel(connection, settings.has_terminal)
    is_new = _is_new(pid)
    offers, need = Offers(channel, settings), _Need(settings, is_new)
    verdicts = Verdicts(offers)

    def note(kind: int, body: bytes) -> None:
        for each in (offers, verdicts, need):
            each.note(kind, body)

    channel.listen(note, lambda: offers.recall() | verdicts.recall(), on_end=(need.is_due.set, need.is_urgent.set))
    logs = is_on("KFUSE_LOG") and not settings.has_only_regions
    if not (settings.waits or settings.reports or logs or (is_new and _has_kernels(pid))):
        need.is_due.wait()
        if not need.exists:
            return
        if not is_new:
            need.is_urgent.wait(_SECONDS_ON_OLD_PLANS)
    if is_new:
        _start_workers(need)
    with garbage.loading():
        from kfuse.interop.driver.session import Session
    Session(offers, verdicts, pid, settings, reporter).run()


def _start_workers(need: _Need) -> None:
    """They load beside the session. Each that started only at its first call would delay the first plan."""
    starting.warm_up(with_compilers=True)
    from kfuse.planner import compilers

    compilers.warm_up(workers.spare(), assemblers=1)
    if need.has_sources:
        from kfuse.frontends.cuda import nvrtc

        nvrtc.warm_up(workers.spare())


def _is_new(pid: int) -> bool:
    with contextlib.suppress(OSError):  # it has ended already
        key = installation.stamp(f"/proc/{pid}/exe"), Path(f"/proc/{pid}/cmdline").read_bytes()
        return not _HAS_RUN.get(key) and _HAS_RUN.put(key, True)
    return False


def _has_kernels(pid: int) -> bool:
    """Guess it from the executable, since its first launch may be a second away."""
    with contextlib.suppress(OSError, ValueError), Path(f"/proc/{pid}/exe").open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).rfind(b".nv_fatbin") >= 0
    return False
