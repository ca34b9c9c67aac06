"""Shortens a sequence by folding what repeats."""

from collections.abc import Sequence
from typing import NamedTuple

_LEAST_FOLDED = 3  # a fold takes the room of one item, and is harder to read


class Fold(NamedTuple):
    """The items from `start` to `stop`, shown as one."""

    start: int
    stop: int
    period: int = 0
    """How many items just before it they repeat, or 0 if they were folded only for lack of room."""

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def repeats(self) -> int:
        return self.length // self.period


def fold_repeats(looks: Sequence[object], short: int, most: int) -> list[int | Fold]:
    """Cover a sequence, in order, with at most `most` indices and folds. One that is `short` is not folded."""
    if len(looks) <= short:
        return list(range(len(looks)))
    pieces: list[int | Fold] = []
    index = 0
    while index < len(looks) and len(pieces) <= most:
        folds = (_repeats_of_step(looks, index, period) for period in range(1, most))
        longest = max(folds, key=lambda fold: fold.length)
        if longest.length >= _LEAST_FOLDED:
            pieces += [*range(index, longest.start), longest]
            index = longest.stop
        else:
            pieces.append(index)
            index += 1
    if len(pieces) <= most:
        return pieces
    cut = pieces[most - 1]
    return [*pieces[: most - 1], Fold(cut.start if isinstance(cut, Fold) else cut, len(looks))]


def _repeats_of_step(looks: Sequence[object], first: int, period: int) -> Fold:
    """Return all the copies, maybe none, that follow the step which begins at `first`."""
    start = stop = first + period
    step = looks[first:start]
    while looks[stop : stop + period] == step:
        stop += period
    return Fold(start, stop, period)
