"""Calls into workers, one at a time or from several threads at once."""

import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

from kfuse.workers import pool, progress
from kfuse.workers.process import Worker, WorkerDiedError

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


def call(function: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Run a module's function on plain data, in a worker. If that dies, raise `WorkerDiedError`.

    If no worker can be started, the function runs in this process, after a warning.
    """
    workers, batch = pool.current(), _PER_THREAD.batch or _Batch()
    while True:
        try:
            worker = workers.take(function)
        except pool.NoWorkerError as reason:
            _warn_once(str(reason))
            break
        try:
            with batch.using(worker):
                error, result = worker.run(function, *arguments)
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
    attempt = functools.partial(_attempt, function)
    if len(items) < 2 or in_batch():
        return list(map(attempt, items))
    batch, jobs = _Batch(), min(jobs or len(os.sched_getaffinity(0)), len(items))
    threads = ThreadPoolExecutor(jobs, "kfuse-compile", initializer=_join, initargs=(batch,))
    try:
        with pool.current().reserving(jobs):
            try:
                futures: list[Future[R | Exception]] = [threads.submit(attempt, item) for item in items]
            except RuntimeError:  # no thread can start, as at exit
                threads.shutdown(cancel_futures=True)
                return list(map(attempt, items))
            progress.wait_for(futures)
            return [future.result() for future in futures]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        batch.cancel()


def _join(batch: _Batch) -> None:
    _PER_THREAD.batch = batch


def _attempt(function: Callable[[T], R], item: T) -> R | Exception:
    try:
        return function(item)
    except Exception as error:
        return error


def _warn_once(reason: str) -> None:
    if next(_fallbacks) == 0:
        message = f"kfuse cannot start a worker, so it compiles in this process, which invalid code could end: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
