"""The executor takes a tape for a plan's exactly if the tape has the plan's key."""

import random

import numpy as np
import pytest

import kfuse
from kfuse.executor import tables
from kfuse.fusion.bounds import Written
from kfuse.fusion.plan import Plan
from kfuse.planner.jobs import Answer
from kfuse.scheduler.plans.keys import part_at
from kfuse.scheduler.plans.stretches import Stretch
from kfuse.scheduler.plans.tapes import TapeLayout
from kfuse.scheduler.plans.trace import Trace

CHOICES = {
    "source": (0, 1, 2),
    "middle": (0, 1, 2),
    "offset": (0, 1, 4, 8),
    "other_offset": (0, 1, 4),
    "size": (10, 11),
    "grid": (1, 2),
    "factor": (1.0, 2.0),
    "discard": (None, np.s_[:], np.s_[1:], np.s_[::2]),
    "drop": (None, 0, 1),
    "export": (None, None, 2),
}


@pytest.fixture
def queue():
    return kfuse.Queue("cpu")


def matcher(key, answer):
    layout = TapeLayout(key)
    return tables.matcher(layout.size, layout.conditions(answer))


def block(queue, program, source, middle, offset, other_offset, size, grid, factor, discard, drop, export, length=32):
    """Return the key and the tape of two launches, and what keeps the tape's allocations as they are."""
    arrays, dispatcher = [queue.empty(length, np.float32) for _ in range(3)], queue._scheduler.dispatcher
    if export is not None:
        np.from_dlpack(arrays[export])
    with queue.fusion():
        queue.launch(program["scale"], grid, 32, arrays[source][offset:], factor, arrays[middle], size)
        queue.launch(program["scale"], 1, 32, arrays[source][other_offset:], factor, arrays[2], 10)
        if discard is not None:
            queue.discard(arrays[2][discard])
        if drop is not None:
            del arrays[drop]
        pending, dispatcher.pending = dispatcher.pending, dispatcher.pending.rest(2)  # nothing is to run
    return part_at(Trace.of(pending), Stretch(0, 2, 2)).key, pending.tape(0, 2, 2), (pending, arrays)


def test_the_matcher_agrees_with_the_key(queue, program):
    chance, outcomes = random.Random(0), []
    for _ in range(1500):
        one = {name: chance.choice(values) for name, values in CHOICES.items()}
        other = one | {name: chance.choice(CHOICES[name]) for name in chance.sample(list(CHOICES), 2)}
        (key, _, _), (other_key, tape, _keepers) = (block(queue, program, **each) for each in (one, other))
        outcomes.append(matcher(key, Answer(Plan(())))(tape))
        assert outcomes[-1] == (key == other_key), (one, other)
    assert 300 < sum(outcomes) < 1200


@pytest.mark.parametrize(("offset", "length", "fits"), [(4, 14, True), (4, 13, False), (0, 32, False), (8, 18, True)])
def test_the_matcher_compares_extents_with_allocations(queue, program, offset, length, fits):
    values = {name: choices[0] for name, choices in CHOICES.items()} | {"middle": 1}
    key, _, _ = block(queue, program, **values)
    _, tape, _keepers = block(queue, program, **values | {"offset": offset, "other_offset": offset}, length=length)
    extents = (Written(0, -16, 40),)
    for answer in (Answer(Plan((), written=extents)), Answer(Plan(()), reached=extents)):
        assert matcher(key, answer)(tape) == fits
