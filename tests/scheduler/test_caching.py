"""What is planned once, and what is not planned at all."""

import functools
import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from kfuse import Reason
from kfuse.fusion.schedule.dependencies import without_shortcuts
from kfuse.scheduler import dispatcher
from kfuse.scheduler.plans import cache
from kfuse.scheduler.plans.policy import EAGER_VARIANTS


def test_new_floats_new_temporaries_and_swapped_buffers_hit(queue, launch, x, y, host, planned, counted):
    for step in range(50):
        with queue.fusion():
            launch("scale", x, 2.0 ** (1 - 2 * (step % 2)) - 1, t := queue.empty_like(x))
            launch("add", t, x, y)
            del t
        x, y = y, x
    assert len(planned) <= 1
    assert counted("plan_hits") >= 49
    assert_array_equal(x.numpy(), host)


def test_the_key_holds_neither_where_a_view_lies_nor_how_large_its_array_is(queue, launch, host, planned):
    for rows in range(2, 12):
        table = queue.array(np.tile(host, (rows, 1)))
        with queue.fusion() as region:
            launch("scale", table[-2], 2, table[-1])
            launch("add", table[-2], table[-1], table[-1])
        assert len(region.report.kernels) == 1
        assert_array_equal(table[-1].numpy(), 3 * host)
    assert len(planned) <= 1


@pytest.mark.parametrize("one_region", [False, True])
def test_sizes_that_keep_changing_run_unplanned(queue, launch, planned, one_region):
    x, expected = queue.zeros(20_000, np.float32), np.zeros(20_000)
    ones = queue.array(np.ones(20_000, np.float32))
    with queue.fusion() as region:
        for size in range(100, 20_000, 199):
            launch("add", x, ones, x[:size])
            launch("add", ones, x, x[:size])
            expected[:size] += 2
            if not one_region:
                queue.flush()
    assert len(planned) <= EAGER_VARIANTS + 1
    assert Reason.CHANGING in {refusal.reason for refusal in region.report.refusals}
    assert_array_equal(x.numpy(), expected)


def test_sizes_that_come_back_are_planned_in_the_end(queue, launch):
    x = queue.zeros(2000, np.float32)
    for _ in range(3):
        with queue.fusion() as region:
            for size in range(101, 2000, 250):
                launch("scale", x, 1, x[:size])
                launch("add", x, x, x[:size])
                queue.flush()
    assert len(region.report.kernels) == 8


def test_a_step_number_is_planned_once_for_all_its_values(queue, program, launch, x, host, planned):
    log, ones = queue.zeros(200, np.float32), queue.array(np.ones_like(host))
    for step in range(200):
        with queue.fusion() as region:
            launch("add", x, ones, x)
            queue.launch(program["note"], 1, 1, x, log, step)
    assert len(planned) <= EAGER_VARIANTS + 1
    assert len(region.report.kernels) == 1
    assert_array_equal(log.numpy(), np.arange(2, 202))


def test_an_endless_region_submits_in_bounded_batches_and_flat_memory(queue, program, planned, counted, monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_PENDING", 256)
    steps, width = 6000, 8
    rows, sweep, sizes = queue.zeros((steps + 1, width), np.float32), program["sweep"], []
    with queue.fusion() as region:
        for step in range(steps):
            queue.launch(sweep, 1, width, rows, step, width)
            if step % 2000 == 1999:
                assert counted("device_launches") >= 2000 - 256
                tracemalloc.start()
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 100_000
    assert len(planned) <= 4
    assert region.report.launches == steps
    assert_array_equal(rows.numpy()[:, 0], np.arange(steps + 1))


@pytest.mark.parametrize("steps", [4, 150])
def test_an_array_overwritten_at_each_step_is_stored_only_by_the_last(queue, launch, x, y, host, steps):
    t, u = queue.empty_like(x), queue.empty_like(x)
    with queue.fusion() as region:
        for step in range(steps):
            launch("scale", x, step, t)
            launch("add", t, y, u)
            launch("mirror", u, y)
            launch("scale", y, 0, y)
    storing = [kernel for kernel in region.report.kernels if "scale" in kernel.member_names[:-1]]
    assert region.report.eliminated_bytes >= (steps - 1) * t.nbytes
    assert len(storing) >= steps
    assert_array_equal(t.numpy(), (steps - 1) * host)


def test_a_long_loop_is_planned_in_a_few_stretches(queue, launch, x, y, host, planned):
    with queue.fusion() as region:
        for step in range(1000):
            launch("scale", x, step % 3, t := queue.empty_like(x))
            launch("add", t, y, y)
        del t
    assert sum(planned) <= 200
    assert len(region.report.kernels) < 100
    assert region.report.eliminated_bytes == 1000 * 800
    assert_array_equal(y.numpy(), 999 * host)


def test_temporaries_that_cross_stretches_and_late_discards(queue, launch, x, y, host):
    kept = [queue.empty_like(x) for _ in range(100)]
    with queue.fusion() as region:
        launch("scale", x, 7, early := queue.empty_like(x))
        for t in kept:
            launch("scale", x, 1, t)
            launch("add", t, y, y)
        launch("add", early, y, y)
        launch("add", kept[3], y, y)
        queue.discard(*kept)
        del early
    assert region.report.eliminated_bytes == 99 * 800
    assert_array_equal(y.numpy(), 108 * host)


def test_the_plan_cache_is_bounded(queue, launch, x, y, monkeypatch):
    monkeypatch.setattr(cache, "MOST_CACHED_LAUNCHES", 128)
    planning = queue._scheduler.dispatcher.planning
    planning.cache = cache.PlanCache(planning.device)
    for count in range(1, 9):
        with queue.fusion():
            for _ in range(count):
                launch("mirror", x, y)
    assert len(planning.cache.plans) <= 4


def test_only_edges_that_no_path_implies_are_kept():
    edges = [(0, 1), (0, 2), (1, 3), (2, 3), (0, 3), (3, 4), (1, 4)]
    assert sorted(without_shortcuts(edges)) == [(0, 1), (0, 2), (1, 3), (2, 3), (3, 4)]


def block_with(queue, launch, x, out, *, offset=0, size=100, discards=False, keeps=False, aliased=False):
    """Return the values that a two-kernel block leaves behind, and how much it eliminated."""
    with queue.fusion() as region:
        t = out[:size] if aliased else queue.empty(size, np.float32)
        launch("scale", x[offset:], 2.0, t, size=size)
        launch("add", t, x, out[100:], size=size)
        if discards:
            queue.discard(t)
        elif not keeps:
            del t
    return out.numpy(), t.numpy() if keeps else None, region.report.eliminated_bytes


@pytest.mark.parametrize(
    "change", [{}, {"offset": 1}, {"offset": 4}, {"size": 99}, {"discards": True}, {"keeps": True}, {"aliased": True}]
)
def test_a_known_block_is_told_from_one_that_differs(queue, device, launch, x, host, change):
    other = kfuse.Queue(device)
    want = block_with(other, functools.partial(launch, on=other), other.array(host), other.zeros_like(host), **change)
    for _ in range(3):
        block_with(queue, launch, x, queue.zeros_like(host))
    assert queue._scheduler.dispatcher.planning.index.root
    np.testing.assert_equal(block_with(queue, launch, x, queue.zeros_like(host), **change), want)


def test_a_known_block_builds_no_key(queue, launch, x, y, host, monkeypatch, counted):
    for _ in range(2):
        block_with(queue, launch, x, y)
    monkeypatch.setattr("kfuse.scheduler.submitter.parts_of", None)
    counted("plan_hits")
    np.testing.assert_array_equal(block_with(queue, launch, x, queue.zeros_like(host))[0][100:], 3 * host[:100])
    assert counted("plan_hits") == 1


def test_a_known_block_on_separate_arrays_is_not_taken_for_one_on_the_same(queue, launch, host):
    def block(source, out):
        with queue.fusion():
            launch("scale", source[:199], 2.0, t := queue.empty(199, np.float32))
            launch("scale", t, 1.0, out[1:])
            del t
        return out.numpy()[1:]

    for _ in range(3):
        block(queue.array(host), queue.array(host))
    same = queue.array(host)
    np.testing.assert_array_equal(block(same, same), 2 * host[:199])
