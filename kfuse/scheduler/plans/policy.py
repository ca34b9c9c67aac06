"""Decides which launches are worth a plan, so that sizes that keep changing are never proved at every step.

Each sequence of kernels gets plans for its first few *variants*, that is, sets of grids, indices and offsets. After
that a variant is planned only if it keeps coming back, and the more have been planned, the more often it must. If the
grids and offsets never change, the integers that do are taken as unknown, and one *general* plan serves all values.
"""

from dataclasses import dataclass, field

import cachetools

from kfuse.scheduler.plans.keys import PlanKey
from kfuse.scheduler.plans.trace import Facts

EAGER_VARIANTS = 4
_PLANS_PER_VARIANT = 8  # they differ in which arrays are the same, and which are temporaries
_SIGHTINGS, _MOST_SIGHTINGS = 3, 384
_REMEMBERED = 256


@dataclass
class _Sequence:
    shape: int | None
    """Stands for its grids and offsets, as long as they have never changed."""
    common: tuple[Facts, ...]
    """The facts on which all variants agree."""
    eager_variants: set[int] = field(default_factory=set)
    planned: set[int] = field(default_factory=set)
    late_plans: int = 0
    sightings: cachetools.LRUCache[int, int] = field(default_factory=lambda: cachetools.LRUCache(_REMEMBERED))


class Policy:
    """What has been seen of each sequence of kernels, as hashes, which keep no kernel alive."""

    def __init__(self) -> None:
        self._sequences: cachetools.LRUCache[int, _Sequence] = cachetools.LRUCache(_REMEMBERED)

    def choose(self, key: PlanKey, eager: int, *, at_first_sight: bool) -> PlanKey | None:
        """Return what to plan for launches that have no plan: they themselves, a more general form, or nothing."""
        kernels = hash((key.length, *[config.launcher.serial for config in key.configs]))
        shape = hash((key.configs, key.offsets))
        if (sequence := self._sequences.get(kernels)) is None:
            sequence = self._sequences[kernels] = _Sequence(shape, key.facts)
            if not at_first_sight:
                return None
        if sequence.shape != shape:
            sequence.shape = None
        elif sequence.common != key.facts:
            sequence.common = tuple(map(_agreement, sequence.common, key.facts))
        if _deserves_a_plan(sequence, hash((shape, key.facts)), hash(key), eager):
            return key
        return None if sequence.shape is None or sequence.common == key.facts else key._replace(facts=sequence.common)


def _deserves_a_plan(sequence: _Sequence, variant: int, key: int, eager: int) -> bool:
    if key in sequence.planned:
        return True
    is_early = variant in sequence.eager_variants or len(sequence.eager_variants) < eager
    if is_early and len(sequence.planned) < _PLANS_PER_VARIANT * eager:
        sequence.eager_variants.add(variant)
        sequence.planned.add(key)
        return True
    sightings = sequence.sightings[key] = sequence.sightings.get(key, 0) + 1
    needed = min(_SIGHTINGS << max(sequence.late_plans + 1 - EAGER_VARIANTS, 0), _MOST_SIGHTINGS)
    sequence.late_plans += sightings == needed
    return sightings >= needed


def _agreement(one: Facts, other: Facts) -> Facts:
    return one if one == other else tuple(a if a == b else None for a, b in zip(one, other, strict=False))
