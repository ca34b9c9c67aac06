"""The user's own files and lines, which say more than the names that a library gives its kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import cachetools

from kfuse.fusion.refusal import Refusal
from kfuse.interop.driver.commands import Seen
from kfuse.interop.driver.messages import Entry, Shape

_MOST = 4096


class Lines:
    """The line of each entry. The forwarder looks up a step's or so, and later entries get the last of their shape."""

    def __init__(self) -> None:
        self._by_time: cachetools.FIFOCache[int, str] = cachetools.FIFOCache(_MOST)
        self._by_shape: cachetools.LRUCache[Shape, str] = cachetools.LRUCache(_MOST)

    def note(self, time: int, line: str) -> None:
        self._by_time[time] = line

    def of(self, entry: Entry) -> str:
        if line := self._by_time.get(entry.time):
            self._by_shape[entry.shape] = line
        return line or self.of_any(entry.shape)

    def of_any(self, shape: Shape) -> str:
        return self._by_shape.get(shape, "")


def with_lines(refusals: Iterable[Refusal], launches: Sequence[Seen]) -> tuple[Refusal, ...]:
    return tuple(at_lines(each, (launches[each.first].line, launches[each.second].line)) for each in refusals)


def at_lines(refusal: Refusal, lines: Iterable[str]) -> Refusal:
    """Put the lines in front of a refusal's detail."""
    where = " and ".join(dict.fromkeys(filter(None, lines)))
    return replace(refusal, detail=f"{where}: {refusal.detail}") if where else refusal
