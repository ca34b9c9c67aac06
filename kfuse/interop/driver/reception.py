"""Receives a process: it gets what earlier runs have left at once, and a `Session` once the compiler is loaded."""

import os
import socket
import sys

from kfuse.interop.driver import daemon
from kfuse.interop.driver.messages import Channel
from kfuse.interop.driver.offers import Offers
from kfuse.interop.driver.reporting import Reporter
from kfuse.interop.driver.settings import Settings
from kfuse.planner import starting

_NICENESS = 10


def server(settings: Settings, command_id: int) -> daemon.Serve:
    reporter = Reporter(settings, command_id)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start one for each core, which spin while the program starts

    def serve(connection: socket.socket, pid: int) -> None:
        if not settings.waits:
            os.nice(_NICENESS)  # the program comes first
        sys.stderr = channel = Channel(connection)
        offers = Offers(channel, settings)
        channel.listen(offers.note, offers.recall)
        starting.warm_up()
        from kfuse.interop.driver.session import Session

        Session(offers, pid, settings, reporter).run()

    return serve
