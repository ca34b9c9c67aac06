"""The process that becomes the program."""

import ctypes
import os
import pickle
import signal
import sys
from pathlib import Path

from kfuse.errors import Error
from kfuse.interop.cudart.process import FAILURE, JOB, Job
from kfuse.interop.driver import start

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    """The parent starts this with its `sys.path`, its id and the private folder as arguments."""
    parent, folder = int(sys.argv[2]), Path(sys.argv[3])
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))  # never outlive the parent
    if os.getppid() != parent:  # it has ended already
        return
    job: Job = pickle.loads(folder.joinpath(JOB).read_bytes())
    folder.joinpath(JOB).unlink()  # which tells the parent that it got this far
    try:
        start.execute(job.command, job.settings, program=str(job.executable))
    except (Error, OSError) as error:
        folder.joinpath(FAILURE).write_bytes(os.fsencode(f"cannot run {job.command[0]}: {error}"))
