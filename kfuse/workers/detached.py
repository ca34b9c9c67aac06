"""A worker that outlives its parent, to finish what the program does not wait for."""

import os
import pickle
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from kfuse.workers.process import command

_FOLDER_SETTINGS = ("KFUSE_CACHE_DIR", "KFUSE_DUMP")


def leave_behind(function: Callable[..., object], calls: Sequence[tuple[Any, ...]], deadline: float) -> None:
    """Start a process that runs `function` on each tuple of arguments, for at most `deadline` seconds in all.

    This is for an exit handler: it does not wait, and nobody learns of a failure. The process holds nothing of the
    program's open, not even its folder.
    """
    if not calls or deadline <= 0:
        return
    with suppress(Exception), _unnamed_file() as job:  # a pipe would block until the process has started
        pickle.dump((function, list(calls)), job)
        job.seek(0)
        process = subprocess.Popen(
            command(str(float(deadline))),
            stdin=job,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=portable_environment(),
            start_new_session=True,
        )
        process.returncode = 0  # or Popen would warn that it still runs


def _unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # a Python built for an old C library lacks it
        return os.fdopen(os.memfd_create("kfuse"), "w+b")
    import tempfile  # slow to import

    return tempfile.TemporaryFile()


def portable_environment() -> dict[str, str]:
    """Return this process's variables, with folders named so that they mean the same from anywhere."""
    environment = dict(os.environ)
    for name in _FOLDER_SETTINGS:
        if folder := environment.get(name):
            environment[name] = str(Path(os.path.expanduser(folder)).absolute())  # noqa: PTH111 (Path's may raise)
    return environment
