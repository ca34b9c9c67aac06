"""One kind of entry in the disk cache."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from kfuse.cache import encoding, store
from kfuse.counters import COUNTERS

T = TypeVar("T")


def digest(*parts: object) -> str:
    """Return a name for some content. The `repr` of each part must show all of it, and no address."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Shelf(Generic[T]):
    """Values of one kind, by key. A key is anything that `digest` takes, and kfuse's version is always part of it."""

    def __init__(self, kind: str, *records: type) -> None:
        """`records` are the enums, named tuples and dataclasses that the values are made of."""
        self._kind, self._records = kind, {record.__name__: record for record in records}

    def get(self, key: object, holds: Callable[[T], bool] = lambda _: True) -> T | None:
        """Return the stored value, or None. `holds` checks what a value depends on beyond its key."""
        if not store.is_on() or (data := store.read(self._name(key))) is None:
            return None
        try:
            value: T = encoding.decode(data, self._records)
        except (ValueError, TypeError, LookupError):
            return None
        if not holds(value):
            return None
        COUNTERS.disk_hits += 1
        return value

    def put(self, key: object, value: T) -> T:
        """Store a value, and return it."""
        if store.is_on():
            with suppress(TypeError):  # something of the user's, such as a NumPy integer, is not plain data
                store.write(self._name(key), encoding.encode(value))
        return value

    def fetch(self, key: object, make: Callable[[], T]) -> T:
        """Return the stored value, or else make it and store it."""
        found = self.get(key)
        return self.put(key, make()) if found is None else found

    def _name(self, key: object) -> str:
        return f"{self._kind}-{digest(key)}"
