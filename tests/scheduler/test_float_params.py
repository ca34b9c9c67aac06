"""A replay that changes only floats takes a short cut, which must give what the long way gives."""

import numpy as np
import pytest

import kfuse
from harness import each, floats
from kfuse import Param
from kfuse.scheduler.graphs.recording import Recording


@pytest.fixture
def a(queue):
    return queue.array(floats(300))


def test_each_float_reaches_all_its_uses_for_one_call_without_binding_again(queue, program, a, monkeypatch):
    first, second, out = Param("first", 2.0), Param("second", 3.0), queue.empty_like(a)
    with queue.record() as graph:
        queue.fill(out, 0)
        each(queue, program["scale"], a.size, a, first, out)
        each(queue, program["scale"], a.size, out, second, out)
        each(queue, program["scale"], a.size, out, first, out)
    graph.replay()
    monkeypatch.setattr(Recording, "bind", None)
    for given in ({"first": 0.5}, {"second": -1.0}, {"first": 4, "second": np.float32(0.25)}, {}):
        graph.replay(**given)
        one, two = np.float32(given.get("first", 2)), np.float32(given.get("second", 3))
        np.testing.assert_array_equal(out.numpy(), a.numpy() * one * two * one)


def test_a_float_that_also_fills_reaches_the_fill(queue, program, a):
    factor = Param("factor", 2.0)
    with queue.record() as graph:
        queue.fill(a, factor)
        each(queue, program["scale"], a.size, a, factor, a)
    graph.replay(factor=3.0)
    assert set(a.numpy()) == {9}


@pytest.mark.parametrize(("value", "message"), [(1e300, "does not fit"), ("2", "a real number")])
def test_a_bad_float_is_named_and_nothing_runs(queue, program, a, value, message):
    with queue.record() as graph:
        each(queue, program["scale"], a.size, a, Param("factor", 2.0), a)
    with pytest.raises(kfuse.LaunchError, match=f"'factor'.*{message}"):
        graph.replay(factor=value)
    np.testing.assert_array_equal(a.numpy(), floats(300))


def test_a_replay_with_a_float_follows_another_queue(queue, program, a):
    with queue.record() as graph:
        each(queue, program["scale"], a.size, a, Param("factor", 2.0), a)
    graph.replay(factor=3.0)
    with kfuse.Queue(queue.device).fusion() as region:
        region.queue.fill(a, 1)
        graph.replay(factor=5.0)
    assert set(a.numpy()) == {5}
