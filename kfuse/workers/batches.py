"""Calls into workers, one at a time or from several threads at once."""

import itertools
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import TypeVar, TypeVarTuple

from kfuse.workers import pool, progress
from kfuse.workers.process import Deadline, Worker, WorkerDiedError, in_worker

T = TypeVar("T")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")


class _Batch:
    """The calls that one `run_each` has under way, so that Ctrl-C can end them all."""

    def __init__(self) -> None:
        self._lock, self._is_cancelled = threading.Lock(), False
        self._busy: set[Worker] = set()

    @contextmanager
    def using(self, worker: Worker) -> Iterator[None]:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            self._busy.add(worker)
        try:
            yield
        finally:
            with self._lock:
                self._busy.remove(worker)
                if self._is_cancelled:  # which is no fault of the code, and must not be remembered as one
                    raise CancelledError

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for worker in self._busy:
                worker.kill()


class _PerThread(threading.local):
    batch: _Batch | None = None


_PER_THREAD = _PerThread()
_fallbacks = itertools.count()


def call(function: Callable[[*Arguments], R], *arguments: *Arguments, deadline: float | None = None) -> R:
    """Run a module's function on plain data, in a worker, with this process's current folder and environment.

    If the worker dies, raise `WorkerDiedError`. After `deadline` seconds, which include the wait for a worker, kill it
    and raise `WorkerOverranError`.

    In two cases the function runs right here, with no deadline: in a worker, except on the threads of `run_each`, and
    after a warning if no worker can be started.
    """
    if in_worker() and not in_batch():
        return function(*arguments)
    workers, batch, until = pool.pool_for(function), _PER_THREAD.batch or _Batch(), Deadline(deadline)
    while True:
        try:
            worker = workers.take(function, until)
        except pool.NoWorkerError as reason:
            _warn_once(str(reason))
            break
        try:
            with batch.using(worker):
                error, result = worker.run(function, arguments, until)
        except BaseException as failure:  # after Ctrl-C too: its answer would reach the next caller
            workers.discard(worker)
            if isinstance(failure, WorkerDiedError) and not failure.had_begun:
                continue  # it died while it was idle
            raise
        workers.give_back(worker)
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]
    return function(*arguments)


def in_batch() -> bool:
    """Whether this thread is one of several that `run_each` keeps busy."""
    return _PER_THREAD.batch is not None


def run_each(function: Callable[[T], R], items: Sequence[T], jobs: int | None = None) -> list[R | Exception]:
    """Return what a function returns or raises for each item. It runs on threads, and should mostly wait for `call`."""
    if len(items) < 2 or in_batch():
        return [_attempt(function, item) for item in items]
    batch, jobs = _Batch(), min(jobs or len(os.sched_getaffinity(0)), len(items))
    futures: list[Future[R | Exception]] = [Future() for _ in items]
    pending = deque(zip(items, futures, strict=True))

    def work() -> None:
        _PER_THREAD.batch = batch
        with suppress(IndexError):  # no item is left
            while True:
                item, future = pending.popleft()
                try:
                    future.set_result(_attempt(function, item))
                except BaseException as error:
                    future.set_exception(error)

    try:
        with pool.reserving(jobs):
            if not sum(_start_thread(work) for _ in range(jobs)):
                return [_attempt(function, item) for item in items]
            progress.wait_for(futures)
            return [future.result() for future in futures]
    finally:
        pending.clear()
        batch.cancel()


def _start_thread(work: Callable[[], None]) -> bool:
    """The threads of a `ThreadPoolExecutor` would hold up the exit."""
    try:
        threading.Thread(target=work, name="kfuse-compile", daemon=True).start()
    except RuntimeError:  # no thread can start, as at exit
        return False
    return True


def _attempt(function: Callable[[T], R], item: T) -> R | Exception:
    try:
        return function(item)
    except Exception as error:
        return error


def _warn_once(reason: str) -> None:
    if next(_fallbacks) == 0:
        message = f"kfuse cannot start a worker, so it compiles in this process, which invalid code could end: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
