"""Planning that nobody waits for: one request after another, on a thread that does not hold up exit."""

import atexit
import collections
import os
import sys
import threading
from concurrent.futures import Future

from kfuse import workers
from kfuse.cache import store
from kfuse.planner import client, work
from kfuse.planner.client import Request
from kfuse.planner.jobs import Answer

_MOST_WAITING = 8


class _Backlog:
    """The requests that are not answered yet. The first is being worked on."""

    def __init__(self) -> None:
        self.requests: collections.deque[tuple[Request, Future[Answer]]] = collections.deque()
        self._added = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, request: Request, future: Future[Answer], is_next: bool) -> None:
        with self._added:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._serve, name="kfuse-plan", daemon=True)
                self._thread.start()
            self.requests.insert(1 if is_next else len(self.requests), (request, future))
            self._added.notify()

    def _serve(self) -> None:
        while True:
            with self._added:
                self._added.wait_for(lambda: self.requests)
            client.fulfil(*self.requests[0])
            self.requests.popleft()


_line = _Backlog()


def has_room() -> bool:
    return len(_line.requests) < _MOST_WAITING


def submit(request: Request, future: Future[Answer], *, is_general: bool) -> None:
    """Have a future get its answer. Raise `RuntimeError` if no thread can start, as at exit.

    A general plan goes ahead of all that wait, or it would come after several for values that have passed.
    """
    _line.add(request, future, is_next=is_general)


def _leave_behind() -> None:
    """Let the next run find the plans that this one was too short for."""
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # a prompt goes on after an exception
    calls = [(request.job, request.name) for request, _ in _line.requests.copy()]
    if calls and not has_failed and store.is_on():
        workers.leave_behind(work.plan, calls, client.DEADLINE_SECONDS)


def _start_afresh() -> None:
    global _line
    _line = _Backlog()


atexit.register(_leave_behind)
os.register_at_fork(after_in_child=_start_afresh)
