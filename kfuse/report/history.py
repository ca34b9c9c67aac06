"""What a region has submitted, kept in little memory however long it loops."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kfuse.report.records import Submission

_FOLD = 64


class Tally(NamedTuple):
    first_position: int
    times: int


@dataclass(frozen=True, eq=False)
class _Fold:
    parts: tuple[Submission | _Fold, ...]

    @functools.cached_property
    def count(self) -> int:
        return sum(map(_count_of, self.parts))


class History:
    """A sequence of submissions, as a tree in which equal subtrees are one object.

    A loop with a period of p has at most p different folds on each level, and there are few levels.
    """

    __slots__ = ("_folds", "_levels", "early_submissions", "suggestions", "why_unfused")

    def __init__(self, why_unfused: str = "") -> None:
        self.why_unfused = why_unfused
        """Empty for a region that fuses."""
        self.early_submissions: dict[str, int] = {}
        self.suggestions: dict[str, tuple[tuple[str, ...], float]] = {}
        """Advice that no refusal gives, each with the names of its kernels and the share of them that it would save."""
        self._levels: list[list[Submission | _Fold]] = [[]]
        """What is not folded yet, the latest and finest first."""
        self._folds: dict[tuple[Submission | _Fold, ...], _Fold] = {}

    def blame(self, cause: str, times: int = 1) -> None:
        """Count a submission that something forced before the region's end."""
        self.early_submissions[cause] = self.early_submissions.get(cause, 0) + times

    def add(self, part: Submission | _Fold, depth: int = 0) -> None:
        level = self._levels[depth]
        level.append(part)
        if len(level) == _FOLD:
            parts = tuple(level)
            level.clear()
            if depth + 1 == len(self._levels):
                self._levels.append([])
            self.add(self._folds.setdefault(parts, _Fold(parts)), depth + 1)

    def extend(self, other: History, start: int = 0, stop: float = math.inf) -> None:
        """Add some of another's submissions, by their numbers."""
        for part in _between(other._top(), start, stop):
            self.add(part)

    @property
    def count(self) -> int:
        """The number of submissions."""
        return sum(map(_count_of, self._top()))

    def __iter__(self) -> Iterator[tuple[int, Submission]]:
        """Yield each submission with the position of its first launch."""
        position = 0
        for submission in _unfolded(self._top()):
            yield position, submission
            position += submission.launches

    def tallies(self) -> dict[Submission, Tally]:
        """Return each distinct submission, in time that does not grow with how often it was made."""
        known: dict[_Fold, dict[Submission, Tally]] = {}

        def tally(parts: Iterable[Submission | _Fold]) -> dict[Submission, Tally]:
            total: dict[Submission, Tally] = {}
            position = 0
            for part in parts:
                if isinstance(part, _Fold) and part not in known:
                    known[part] = tally(part.parts)
                own = known[part] if isinstance(part, _Fold) else {part: Tally(0, 1)}
                for submission, (first, times) in own.items():
                    first, before = total.get(submission, (position + first, 0))
                    total[submission] = Tally(first, before + times)
                position += sum(submission.launches * times for submission, (_, times) in own.items())
            return total

        return tally(self._top())

    def _top(self) -> list[Submission | _Fold]:
        return [part for level in reversed(self._levels) for part in level]


def _unfolded(parts: Iterable[Submission | _Fold]) -> Iterator[Submission]:
    for part in parts:
        if isinstance(part, _Fold):
            yield from _unfolded(part.parts)
        else:
            yield part


def _count_of(part: Submission | _Fold) -> int:
    return part.count if isinstance(part, _Fold) else 1


def _between(parts: Iterable[Submission | _Fold], start: int, stop: float) -> Iterator[Submission | _Fold]:
    for part in parts:
        count = _count_of(part)
        if start <= 0 and count <= stop:
            yield part
        elif isinstance(part, _Fold) and start < count and stop > 0:
            yield from _between(part.parts, start, stop)
        start, stop = start - count, stop - count
