"""A line of progress, for a wait that is long and that somebody watches. A worker has no terminal, and shows none."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

PATIENCE_SECONDS = 1.0
"""How long a batch takes before it gets a bar. A wait that has nothing to count stays quiet for twice as long."""
_FRAME_SECONDS = 0.1

_terminal = threading.Lock()
"""Held by the one wait that may be shown."""


def waiting(what: str) -> AbstractContextManager[None]:
    """Around a blocking wait: if it is long, a terminal shows "kfuse is {what} ..." and the time until it ends."""
    return _shown(what, 2 * PATIENCE_SECONDS, ())


def wait_for(futures: Sequence[Future[Any]]) -> None:
    """Wait until all are done. On a terminal, show a bar once that has taken a while."""
    with _shown("compiling", PATIENCE_SECONDS, futures):
        wait(futures)


@contextmanager
def _shown(what: str, patience: float, futures: Sequence[Future[Any]]) -> Iterator[None]:
    with ExitStack() as on_exit:
        if _has_terminal() and _terminal.acquire(blocking=False):
            on_exit.callback(_terminal.release)
            over = threading.Event()
            thread = threading.Thread(None, _draw, "kfuse-progress", (what, patience, futures, over), daemon=True)
            with suppress(RuntimeError):  # no thread can start, as at exit
                thread.start()
                on_exit.callback(thread.join)  # the line is gone before the caller prints
            on_exit.callback(over.set)
        yield


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is missing, or closed
        return False


def _draw(what: str, patience: float, futures: Sequence[Future[Any]], over: threading.Event) -> None:
    if over.wait(patience):
        return
    from rich import console, progress  # slow to import, and seldom needed

    counting = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    line = progress.Progress(
        progress.TextColumn("kfuse is {task.description} ...", markup=False),
        *(counting if futures else [progress.TimeElapsedColumn()]),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = line.add_task(what, total=len(futures) or None)
    line.tasks[0].start_time = line.get_time() - patience
    with suppress(OSError, ValueError), line:  # the terminal may go away
        is_over = False
        while not is_over:
            is_over = over.wait(_FRAME_SECONDS)
            line.update(task, completed=sum(future.done() for future in futures), refresh=True)


def _start_afresh() -> None:
    global _terminal
    _terminal = threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)
