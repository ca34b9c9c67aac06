"""Decides which launches are worth a plan, so that integers that keep changing are never proved at every step.

Each sequence of kernels gets plans for its first few *variants*, that is, sets of grids, indices and offsets. After
that a variant is planned only if it keeps coming back. If the grids and offsets never change, the integers that do are
taken as unknown, and one plan serves all their values.
"""

import collections
from dataclasses import dataclass, field

from kfuse.scheduler.commands import Facts
from kfuse.scheduler.launcher import Launcher
from kfuse.scheduler.snapshots import Snapshot

EAGER_VARIANTS = 4
_SIGHTINGS = 3
_REMEMBERED_VARIANTS = 256
_REMEMBERED_SEQUENCES = 256


@dataclass
class _Sequence:
    first: Snapshot
    common: tuple[Facts, ...]
    """The facts on which all variants agree."""
    keeps_its_shape: bool = True
    accepted: set[int] = field(default_factory=set)
    recent: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=_REMEMBERED_VARIANTS))


class Policy:
    def __init__(self) -> None:
        self._sequences: dict[tuple[Launcher, ...], _Sequence] = {}

    def choose(self, snapshot: Snapshot, eager: int = EAGER_VARIANTS) -> Snapshot | None:
        """Return what to plan for launches that have no plan: they themselves, a more general form, or nothing."""
        sequence = self._sequence(snapshot)
        variant, first = hash((snapshot.shapes, snapshot.facts, snapshot.offsets)), sequence.first
        sequence.keeps_its_shape &= (snapshot.shapes, snapshot.offsets) == (first.shapes, first.offsets)
        if sequence.keeps_its_shape:
            sequence.common = tuple(map(_agreement, sequence.common, snapshot.facts))
        if variant in sequence.accepted or len(sequence.accepted) < eager:
            sequence.accepted.add(variant)
            return snapshot
        sequence.recent.append(variant)
        if sequence.recent.count(variant) >= _SIGHTINGS:
            return snapshot
        if sequence.keeps_its_shape:
            return snapshot._replace(facts=tuple(map(_with_addresses, sequence.common, snapshot.facts)))
        return None

    def forget_dropped(self) -> None:
        self._sequences = {
            key: each for key, each in self._sequences.copy().items() if not each.first.has_dropped_kernels
        }

    def _sequence(self, snapshot: Snapshot) -> _Sequence:
        kernels = tuple([shape.launcher for shape in snapshot.shapes])
        sequence = self._sequences.pop(kernels, None)
        self._sequences[kernels] = sequence = sequence or _Sequence(snapshot, snapshot.facts)
        if len(self._sequences) > _REMEMBERED_SEQUENCES:
            self._sequences.pop(next(iter(self._sequences)), None)
        return sequence


def _agreement(one: Facts, other: Facts) -> Facts:
    return one if one == other else tuple(a if a == b else None for a, b in zip(one, other, strict=True))


def _with_addresses(common: Facts, own: Facts) -> Facts:
    """Return a launch's facts without the integers that are not common."""
    if common == own:
        return own
    return tuple(None if isinstance(b, bytes) and a != b else b for a, b in zip(common, own, strict=True))
