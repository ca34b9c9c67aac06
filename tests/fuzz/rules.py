"""What a program may do: never race, and never read a value that is undefined."""

import collections

import numpy as np

from fuzz.families import FAMILIES
from fuzz.programs import Copy, Discard, Launch, Read


def reads(step):
    if isinstance(step, Launch):
        return step.sources if FAMILIES[step.kernel.family].overwrites else (*step.sources, step.target)
    return (step.source,) if isinstance(step, Copy | Read) else ()


def overlap(one, other):
    return one.buffer == other.buffer and bool(np.isin(one.elements(), other.elements()).any())


def races(step):
    if not isinstance(step, Launch):
        return False
    in_place = FAMILIES[step.kernel.family].in_place
    return any(overlap(each, step.target) and not (in_place and each == step.target) for each in step.sources)


class Definedness:
    """Which elements hold a value after the steps so far."""

    def __init__(self, buffers):
        self._at_first = [each.start != "empty" for each in buffers]
        self._changes = collections.defaultdict(list)

    def mask(self, buffer, length):
        changes = self._changes[buffer]
        mask = np.full(max([length, *(view.end for view, _ in changes)]), self._at_first[buffer])
        for view, defined in changes:
            view.of(mask)[...] = defined
        return mask[:length]

    def holds(self, view):
        return bool(view.of(self.mask(view.buffer, view.end)).all())

    def allows(self, step):
        return not races(step) and all(map(self.holds, reads(step)))

    def apply(self, step):
        if not isinstance(step, Read):
            self._changes[step.target.buffer].append((step.target, not isinstance(step, Discard)))


def is_valid(program):
    state = Definedness(program.buffers)
    for step in (run.rebind(step) for run in program.runs for step in program.steps * run.times):
        if not state.allows(step):
            return False
        state.apply(step)
    return True
