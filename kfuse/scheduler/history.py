"""What a region has submitted, kept in little memory however long it loops."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kfuse.scheduler.report import Submission

_FOLD = 64


@dataclass(frozen=True, eq=False)
class _Stretch:
    parts: tuple[Submission | _Stretch, ...]


class History:
    """A sequence of submissions, as a tree in which equal stretches are one object.

    A loop with a period of p has at most p different stretches on each level, and there are few levels.
    """

    def __init__(self, why_unfused: str = "") -> None:
        self.why_unfused = why_unfused
        """Empty for a region that fuses."""
        self.early_submissions: collections.Counter[str] = collections.Counter()
        self.launches = 0
        self.counts: collections.Counter[Submission] = collections.Counter()
        self.first_positions: dict[Submission, int] = {}
        self._levels: list[list[Submission | _Stretch]] = [[]]
        """What is not folded yet, the latest and finest first."""
        self._stretches: dict[tuple[Submission | _Stretch, ...], _Stretch] = {}

    def add(self, submission: Submission) -> None:
        self.first_positions.setdefault(submission, self.launches)
        self.counts[submission] += 1
        self.launches += submission.launches
        self._append(submission, 0)

    def __iter__(self) -> Iterator[tuple[int, Submission]]:
        """Yield each submission with the position of its first launch."""
        position = 0
        for submission in _unfolded(part for level in reversed(self._levels) for part in level):
            yield position, submission
            position += submission.launches

    def _append(self, part: Submission | _Stretch, depth: int) -> None:
        if depth == len(self._levels):
            self._levels.append([])
        level = self._levels[depth]
        level.append(part)
        if len(level) == _FOLD:
            parts = tuple(level)
            level.clear()
            self._append(self._stretches.setdefault(parts, _Stretch(parts)), depth + 1)


def _unfolded(parts: Iterable[Submission | _Stretch]) -> Iterator[Submission]:
    for part in parts:
        if isinstance(part, _Stretch):
            yield from _unfolded(part.parts)
        else:
            yield part
