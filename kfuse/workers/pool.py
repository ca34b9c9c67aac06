"""The workers of this process: starting them, lending them out and ending them."""

import atexit
import bisect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kfuse.workers.process import Deadline, Worker, WorkerDiedError, WorkerOverranError

MOST_IDLE = 4
"""How many idle workers each stage keeps."""
MOST_RESIDENT_BYTES = 1 << 30
"""A worker grows with each new job, since the compilers keep much of what they have made."""
_CORES_FOR_A_SPARE = 4


class NoWorkerError(Exception):
    """This process cannot start a worker."""


class Pool:
    """The workers of one stage.

    A caller who finds no idle worker starts one, but takes whichever is free first, since most calls are short.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._all: set[Worker] = set()
        self._idle: list[Worker] = []
        """The least used comes first, and the one with the fullest memos last."""
        self._coming: list[Worker] = []
        """Those that are getting ready."""
        self._waiting = 0
        """How many callers are waiting for one."""
        self._is_closed = False
        self._failure: Exception | None = None
        """Why a worker could not get ready, if the next would fare no better."""
        self._deaths: list[Exception] = []
        """The errors of workers that were killed, or crashed, while they got ready."""

    def take(self, function: Callable[..., Any], deadline: Deadline) -> Worker:
        """Lend out an idle worker, waiting for one if need be. The caller ends with `give_back` or `discard`."""
        with self._changed:
            self._waiting += 1
            earlier_deaths = len(self._deaths)
            try:
                while not self._idle:
                    if len(self._deaths) > earlier_deaths + self._waiting:  # each caller gets a second try
                        raise self._deaths[-1]
                    if len(self._coming) < self._waiting:
                        # The chore, `callable(function)`, does nothing, but unpickling it imports the module.
                        self._prepare(self._start(), callable, function)
                    else:
                        deadline.check()
                        self._changed.wait(deadline.timeout())
            except WorkerOverranError:
                self._coming.pop(0).kill()  # it may be stuck, and the next caller would wait for it too
                raise
            finally:
                self._waiting -= 1
            return self._idle.pop()

    def give_back(self, worker: Worker) -> None:
        """Make a worker idle, or end it if it has grown too large. A new one's start is not held against it."""
        is_overgrown = worker.calls > 1 and worker.resident_bytes() > MOST_RESIDENT_BYTES
        with self._changed:
            if is_overgrown:
                self.discard(worker)
            else:
                bisect.insort(self._idle, worker, key=lambda each: each.calls)
                self.trim()
            self._changed.notify_all()

    def discard(self, worker: Worker) -> None:
        """End a worker that is not idle."""
        with self._changed:
            self._all.discard(worker)
        worker.close()

    def trim(self) -> None:
        with self._changed:
            while len(self._idle) > (self._waiting if self._is_closed else max(MOST_IDLE, sum(_reservations))):
                self.discard(self._idle.pop(0))

    def warm_up(self, function: Callable[[], object], count: int) -> None:
        with self._changed:
            for _ in range(count - len(self._all)):
                self._prepare(self._start(), function)

    def close(self) -> None:
        """From now on, end each worker that nobody waits for. A busy one ends by itself when this process does."""
        self._is_closed = True
        self.trim()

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
        thread = threading.Thread(target=self._run_chore, args=(worker, *chore), name="kfuse-start", daemon=True)
        self._coming.append(worker)
        try:
            thread.start()
        except RuntimeError:  # no thread can start, as at exit
            self._run_chore(worker, *chore)

    def _run_chore(self, worker: Worker, function: Callable[..., Any], *arguments: Any) -> None:
        """A worker that exits before it has begun could not import what it needs, and no other one could."""
        failure = None
        try:
            worker.run(function, arguments, Deadline())  # the first real call meets again what the function raises
        except Exception as error:
            failure = error
        with self._changed:
            if worker not in self._coming:  # it was killed at a caller's deadline
                self._changed.notify_all()
                return self.discard(worker)
            self._coming.remove(worker)
            if failure is None:
                return self.give_back(worker)
            if isinstance(failure, WorkerDiedError) and failure.status >= 0 and not failure.had_begun:
                self._failure = failure
            else:
                self._deaths.append(failure)
            self.discard(worker)
            self._changed.notify_all()


_pools: dict[str, Pool] = {}
_reservations: list[int] = []
"""How many workers each running batch wants."""


def pool_for(function: Callable[..., Any]) -> Pool:
    """Return the pool of a function's stage, such as `kfuse.ir`, so that no worker loads two stages' libraries."""
    stage = ".".join(function.__module__.split(".")[:2])
    return _pools.get(stage) or _pools.setdefault(stage, Pool())


@contextmanager
def reserving(count: int) -> Iterator[None]:
    """Keep this many more workers of each stage, even if they are idle for a moment."""
    reservations = _reservations  # a fork replaces the list
    reservations.append(count)
    try:
        yield
    finally:
        reservations.remove(count)
        _for_all(Pool.trim)


def warm_up(function: Callable[[], object], count: int = 1) -> None:
    """Start workers that run `function`, until its stage has `count`. Nobody waits, and the next calls get them."""
    with suppress(NoWorkerError):
        pool_for(function).warm_up(function, count)


def side_by_side() -> int:
    """Return how many compilers may work for one plan. More would take the program's cores, and long to start."""
    return min(len(os.sched_getaffinity(0)), MOST_IDLE)


def spare() -> int:
    """Return how many of a stage may start before they are needed, and leave the program most of the cores."""
    return max(min(len(os.sched_getaffinity(0)) // _CORES_FOR_A_SPARE, MOST_IDLE - 1), 1)


def _for_all(action: Callable[[Pool], None]) -> None:
    for pool in list(_pools.values()):
        action(pool)


def _start_afresh() -> None:
    """A forked child must neither talk to its parent's workers nor keep them alive."""
    global _reservations
    _for_all(Pool.disown)
    _pools.clear()
    _reservations = []


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(_for_all, Pool.close)
