"""The workers of this process: starting them, lending them out and ending them."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kfuse.workers.process import Worker, WorkerDiedError

MOST_IDLE = 4


class NoWorkerError(Exception):
    """This process cannot start a worker."""


class Pool:
    """A caller who finds no idle worker starts one, but takes whichever is free first, since most calls are short."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._all: set[Worker] = set()
        self._idle: list[Worker] = []
        self._coming = 0
        """How many workers are getting ready."""
        self._waiting = 0
        """How many callers are waiting for one."""
        self._reserved = 0
        """How many workers the running batches want."""
        self._warmed: set[Callable[[], object]] = set()
        self._failure: Exception | None = None
        """Why a worker could not get ready, if the next would fare no better."""
        self._deaths: list[Exception] = []
        """Of workers that were killed, or crashed, while they got ready."""

    def take(self, function: Callable[..., Any]) -> Worker:
        """Return a worker, and if there is a choice one that has loaded what `function` needs."""
        with self._changed:
            self._waiting += 1
            earlier_deaths = len(self._deaths)
            try:
                while not self._idle:
                    if len(self._deaths) > earlier_deaths + self._waiting:  # each caller gets a second try
                        raise self._deaths[-1]
                    if self._coming < self._waiting:
                        # The chore, `callable(function)`, does nothing, but unpickling it imports the module.
                        self._prepare(self._start(), callable, function)
                    else:
                        self._changed.wait()
            finally:
                self._waiting -= 1
            worker = max(reversed(self._idle), key=lambda each: function.__module__ in each.modules)
            self._idle.remove(worker)
            return worker

    def give_back(self, worker: Worker) -> None:
        with self._changed:
            self._idle.append(worker)
            self._trim()
            self._changed.notify_all()

    def discard(self, worker: Worker) -> None:
        """End a worker that is not idle."""
        with self._changed:
            self._all.discard(worker)
        worker.close()

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Keep this many more workers, even if they are idle for a moment."""
        with self._changed:
            self._reserved += count
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= count
                self._trim()

    def warm_up(self, function: Callable[[], object]) -> None:
        with self._changed:
            if function not in self._warmed:
                self._warmed.add(function)
                self._prepare(self._idle.pop() if self._idle else self._start(), function)

    def close(self) -> None:
        """End the idle workers. A busy one ends by itself when this process does."""
        with self._changed:
            while self._idle:
                self.discard(self._idle.pop())

    def disown(self) -> None:
        for worker in self._all:
            worker.disown()

    def _start(self) -> Worker:
        if self._failure:
            raise NoWorkerError(self._failure)
        try:
            worker = Worker()
        except OSError as error:
            raise NoWorkerError(error) from None
        self._all.add(worker)
        return worker

    def _prepare(self, worker: Worker, *chore: Any) -> None:
        """Have a worker run a function on some arguments, in the background, and then become idle."""
        thread = threading.Thread(target=self._do, args=(worker, *chore), name="kfuse-start", daemon=True)
        self._coming += 1
        try:
            thread.start()
        except RuntimeError:  # no thread can start, as at exit
            self._do(worker, *chore)

    def _do(self, worker: Worker, *chore: Any) -> None:
        """A worker that exits before it has begun could not import what it needs, and no other one could."""
        failure = None
        try:
            worker.run(*chore)  # what the function itself raises is dropped: the first real call meets it again
        except Exception as error:
            failure = error
        with self._changed:
            self._coming -= 1
            if failure is None:
                return self.give_back(worker)
            if isinstance(failure, WorkerDiedError) and failure.status >= 0 and not failure.had_begun:
                self._failure = failure
            else:
                self._deaths.append(failure)
            self.discard(worker)
            self._changed.notify_all()

    def _trim(self) -> None:
        while len(self._idle) > max(MOST_IDLE, self._reserved):
            self.discard(self._idle.pop(0))


_pool = Pool()


def current() -> Pool:
    return _pool


def warm_up(function: Callable[[], object]) -> None:
    """Have a worker run `function`, once and without waiting for it, so that it is ready when it is needed."""
    with suppress(NoWorkerError):
        _pool.warm_up(function)


def _start_afresh() -> None:
    """A forked child must neither talk to its parent's workers nor keep them alive."""
    global _pool
    _pool.disown()
    _pool = Pool()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _pool.close())
