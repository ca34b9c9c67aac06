"""A progress bar, for a wait that is long and that somebody watches."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

PATIENCE_SECONDS = 1.0
_FRAME_SECONDS = 0.1


def wait_for(futures: Sequence[Future[Any]]) -> None:
    """Wait until all are done. On a terminal, show a bar once that has taken a while."""
    if wait(futures, PATIENCE_SECONDS if _has_terminal() else None).not_done:
        _wait_visibly(futures)


def _has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is missing, or closed
        return False


def _wait_visibly(futures: Sequence[Future[Any]]) -> None:
    from rich.console import Console  # slow to import, and seldom needed
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    bar = Progress(
        "kfuse is compiling",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=len(futures))
    with bar:
        while not bar.finished:
            bar.update(task, completed=len(wait(futures, _FRAME_SECONDS).done), refresh=True)
