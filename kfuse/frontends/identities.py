"""Finds an object again by its identity, so that unpickling it twice in a process gives one object."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import cachetools

T = TypeVar("T")


class Identities(Generic[T]):
    """Knows every object that is alive, and keeps alive the last few that were asked for."""

    def __init__(self, most_kept: int) -> None:
        self._alive: weakref.WeakValueDictionary[str, T] = weakref.WeakValueDictionary()
        self._kept: cachetools.LRUCache[str, T] = cachetools.LRUCache(most_kept)
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def add(self, identity: str, value: T) -> None:
        self._alive[identity] = value

    def find(self, identity: str, make: Callable[[], T]) -> T:
        """Return the object that has an identity, or else the one that `make` returns."""
        with self._lock:
            if (value := self._alive.get(identity)) is None:
                self.add(identity, value := make())
            self._kept[identity] = value
            return value

    def _renew_lock(self) -> None:  # the thread that held it is not in the child
        self._lock = threading.RLock()
