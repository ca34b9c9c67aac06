"""Receives a process: it gets what earlier runs have left at once, and a `Session` once the compiler is loaded."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from kfuse.cache import Shelf, installation
from kfuse.interop.driver import daemon
from kfuse.interop.driver.messages import Channel
from kfuse.interop.driver.offers import Offers
from kfuse.interop.driver.reporting import Reporter
from kfuse.interop.driver.settings import Settings
from kfuse.planner import starting

_NICENESS = 10
_HAS_RUN: Shelf[bool] = Shelf("command")


def server(settings: Settings, command_id: int) -> daemon.Serve:
    reporter = Reporter(settings, command_id)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start one for each core, which spin while the program starts

    def serve(connection: socket.socket, pid: int) -> None:
        if not settings.waits:
            os.nice(_NICENESS)  # the program comes first
        sys.stderr = channel = Channel(connection)
        offers = Offers(channel, settings)
        channel.listen(offers.note, offers.recall)
        if _is_new(pid):  # or else its plans are likely to be there, and starting would only take cores from it
            starting.warm_up(with_compilers=True)
        from kfuse.interop.driver.session import Session

        Session(offers, pid, settings, reporter).run()

    return serve


def _is_new(pid: int) -> bool:
    with contextlib.suppress(OSError):  # it has ended already
        key = installation.stamp(f"/proc/{pid}/exe"), Path(f"/proc/{pid}/cmdline").read_bytes()
        return not _HAS_RUN.get(key) and _HAS_RUN.put(key, True)
    return False
