import gc
import warnings

import numpy as np
import pytest
from numba import cuda as numba_cuda
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda
from kfuse import Param, ReplayWarning
from kfuse.executor import library


@pytest.fixture
def grow(queue, launch):
    """Record `target += factor * source`, through a temporary that dies."""

    def record(source, factor, target, **options):
        with queue.record(**options) as graph:
            t = queue.empty(200, np.float32)
            launch("scale", source, factor, t)
            launch("add", t, target, target, size=200)
        return graph

    return record


def groups(graph):
    return [kernel.members for kernel in graph.report.kernels]


def test_recording_runs_nothing_and_replaying_runs_one_kernel(grow, x, y, host, counted):
    graph = grow(x, 2, y)
    assert not y.numpy().any()
    graph.replay(3).wait()
    assert counted("device_launches") == 3
    assert (graph.report.launches, groups(graph), graph.report.eliminated_bytes) == (2, [(0, 1)], 800)
    assert_array_equal(y.numpy(), 6 * host)


def test_a_plain_graph(grow, x, y, host):
    graph = grow(x, Param("a", 2), y, fuse=False)
    graph.replay(2)
    graph.replay(a=1)
    assert groups(graph) == [(0,), (1,)]
    assert_array_equal(y.numpy(), 5 * host)


def test_many_replays_of_one_stencil_on_two_grids(queue, launch):
    """Such replays in a row are cut into several stretches, which cannot be tiled as one."""
    host = np.float32(np.arange(200) == 120)
    a, b = queue.array(host), queue.array(host)
    with queue.record() as graph:
        launch("next", a, b, size=199)
        launch("next", b, a, size=128)
    graph.replay(50)
    want, other = host.copy(), host.copy()
    for _ in range(50):
        other[:199] = want[:199] + want[1:]
        want[:128] = other[:128] + other[1:129]
    assert_array_equal([a.numpy(), b.numpy()], [want, other])


def test_arguments_of_equal_replays_are_packed_once(grow, x, y, monkeypatch):
    packs, pack = [], library.pack
    monkeypatch.setattr(library, "pack", lambda *given: packs.append(given) or pack(*given))
    graph = grow(x, 2, y)
    for _ in range(20):  # any trial is over
        graph.replay().wait()
    assert packs
    packs.clear()
    for _ in range(3):
        graph.replay()
    assert not packs


def test_an_empty_graph_and_no_replays(queue, grow, x, y):
    with queue.record() as graph:
        pass
    graph.replay().wait()
    grow(x, 2, y).replay(0).wait()
    assert graph.report.launches == 0
    assert not y.numpy().any()


def test_scalars_and_arrays_are_rebound_without_compiling(queue, grow, x, y, host, counted):
    graph = grow(Param("u", x), Param("a", 1.0), y)
    graph.replay()
    counted("compiles")
    graph.replay(a=10)
    graph.replay(u=queue.array(100 * host))
    graph.replay()
    assert counted("compiles") == 0
    assert_array_equal(y.numpy(), 112 * host)


@pytest.mark.parametrize("series", [[1, 2.0, 3], range(1, 4), np.arange(1.0, 4)])
def test_a_series_gives_a_value_for_each_replay(grow, x, y, host, series):
    grow(x, Param("a", 0.5), y).replay(3, a=series)
    assert_array_equal(y.numpy(), 6 * host)


def test_several_kernels_take_new_arguments(queue, launch, x, y, host):
    a, u = Param("a", 1), Param("u", x)
    middle, side = queue.empty_like(x), queue.zeros(77, np.float32)
    with queue.record() as graph:
        launch("scale", u, a, middle)
        launch("mirror", middle, middle_too := queue.empty_like(x))
        launch("add", middle_too, y, y)
        launch("mirror", x, side)
    graph.replay(2, a=[2, 3])
    graph.replay(u=queue.array(2 * host))
    assert len(groups(graph)) > 1
    assert_array_equal(y.numpy(), np.full(200, 7 * 201))
    assert_array_equal(side.numpy(), np.full(77, 78))


@pytest.mark.parametrize("shift", [0, 1, 4])
def test_a_rebinding_that_overlaps_or_misaligns_is_planned_again(queue, launch, shift):
    host = np.arange(4000, dtype=np.float32)
    x, whole, out = queue.array(host[:3000]), queue.array(-host), queue.empty(3000, np.float32)
    with queue.record() as graph:
        launch("scale", x, 2, whole[:3000])
        launch("add", Param("u", queue.zeros_like(x)), x, out)
    graph.replay()
    graph.replay(u=whole[shift : 3000 + shift])
    assert_array_equal(out.numpy(), np.r_[2 * host[:3000], -host[3000:]][shift : 3000 + shift] + host[:3000])
    graph.replay(u=queue.array(host)[shift : 3000 + shift])
    assert_array_equal(out.numpy(), host[shift : 3000 + shift] + host[:3000])


def test_an_index_is_rebound_and_many_values_share_a_plan(queue, program, launch, x, host, counted):
    log = queue.zeros(100, np.float32)
    with queue.record() as graph:
        launch("add", x, queue.array(np.ones_like(host)), x)
        queue.launch(program["note"], 1, 1, x, log, Param("step", 0))
    graph.replay(100, step=range(100))
    assert counted("plan_hits") >= 90
    assert counted("compiles") <= 3
    assert_array_equal(log.numpy(), np.arange(2, 102))


@pytest.mark.parametrize("late", [1, 5], ids=["one index changes", "another changes later"])
def test_many_replays_with_new_indices_share_kernels(queue, late):
    kernel = cuda("""KERNEL mix(unsigned* x, const unsigned* table, int row, int stride) {
        x[threadIdx.x] = 3 * x[threadIdx.x] + table[row + stride * threadIdx.x];
    }""")["mix"]
    table, strides = np.arange(500, dtype=np.uint32) ** 2, [1] * 200 + [late] * 100
    x, expected = queue.zeros(32, np.uint32), np.zeros(32, np.uint32)
    with queue.record() as graph:
        queue.launch(kernel, 1, 32, x, queue.array(table), Param("row", 0), Param("stride", 1))
    with queue.fusion() as region:
        graph.replay(300, row=range(300), stride=strides)
    for row, stride in enumerate(strides):
        expected = 3 * expected + table[row::stride][:32]
    assert_array_equal(x.numpy(), expected)
    assert (region.report.launches, len(region.report.kernels) < 200) == (300, True)


@pytest.mark.parametrize("times", [10, 150])
def test_a_number_that_needs_another_numba_kernel_shares_no_plan_with_the_default(queue, times):
    @numba_cuda.jit
    def add(x, table, row, factor):
        x[numba_cuda.threadIdx.x] += factor * table[row]

    x, table = queue.zeros(32, np.float64), np.arange(times, dtype=np.float64)
    with queue.record() as graph:
        queue.launch(add, 1, 32, x, queue.array(table), Param("row", 0), Param("factor", 1.0))
    for factor in (2, 0.5):
        graph.replay(times, row=range(times), factor=factor)
    assert_array_equal(x.numpy(), 2.5 * table.sum())


def test_a_size_is_rebound_with_its_grid_and_arrays(queue, program, x, y):
    blocks, n, u, v = Param("blocks", 4), Param("n", 200), Param("u", x), Param("v", y)
    with queue.record() as graph:
        queue.launch(program["scale"], blocks, 64, u, 2, v, n)
        queue.launch(program["add"], blocks, 64, u, v, v, n)
    for size in range(100, 900, 100):
        out = queue.zeros(size, np.float32)
        graph.replay(blocks=-(-size // 64), n=size, u=queue.array(np.arange(size, dtype=np.float32)), v=out)
        assert_array_equal(out.numpy(), 3 * np.arange(size))


def test_copies_and_fills_are_recorded_and_a_host_source_is_read_at_once(queue, launch, x, y, host):
    source, other = host.copy(), queue.empty_like(x)
    with queue.record() as graph:
        queue.copy(Param("u", x), source)
        queue.fill(y, Param("level", 1))
        launch("add", x, y, y)
        y[:3] = 0
    source[:] = 0
    graph.replay(level=5, u=other)
    assert_array_equal(other.numpy(), host)
    assert_array_equal(y.numpy(), np.r_[0, 0, 0, host[3:] + 5])


def test_zeros_made_while_recording_are_cleared_by_each_replay(queue, launch, x, y, host):
    with queue.record() as graph:
        total = queue.zeros_like(x)
        launch("add", x, total, total)
        launch("add", total, y, y)
    graph.replay(2)
    assert_array_equal(y.numpy(), 2 * host)


@pytest.mark.parametrize("let_go", ["del", "discard"])
def test_state_that_only_the_graph_can_see_is_carried_between_replays(queue, launch, x, y, host, let_go):
    state = queue.zeros_like(x)
    with queue.record() as graph:
        launch("add", x, state, state)
        launch("scale", state, 1, y)
        if let_go == "discard":
            queue.discard(state)
    del state
    graph.replay(3)
    assert graph.report.eliminated_bytes == 0
    assert_array_equal(y.numpy(), 3 * host)


def test_an_array_that_only_graphs_hold_passes_between_them(queue, launch, x, y, host):
    t = queue.empty_like(x)
    with queue.record() as reader:
        launch("add", t, y, y)
    with queue.record() as writer:
        launch("scale", x, 2, t)
        launch("scale", t, 5, t)
    with queue.fusion():
        launch("scale", x, 1, t)
        launch("scale", t, 1, t)
        del t
    for graph in (reader, writer, reader):
        graph.replay()
    assert_array_equal(y.numpy(), 11 * host)


def test_a_temporary_is_judged_at_each_replay(queue, launch, x, y, host):
    t = queue.empty_like(x)
    with queue.record() as graph:
        launch("scale", x, Param("a", 2), t)
        launch("add", t, y, y)
    graph.replay()
    assert_array_equal(t.numpy(), 2 * host)
    del t
    graph.replay()
    assert graph.report.eliminated_bytes == 800
    assert_array_equal(y.numpy(), 4 * host)


def test_a_graph_keeps_its_inputs_and_its_work_outlives_it(queue, grow, y, host):
    graph = grow(queue.array(host), 2, y)
    gc.collect()
    for _ in range(3):
        queue.array(-host)
    graph.replay()
    del graph
    gc.collect()
    assert_array_equal(y.numpy(), 2 * host)


def test_replays_that_repeat_each_other_warn(queue, launch, grow, x, y):
    with queue.record() as graph:
        launch("scale", x, 2, y)
        launch("add", y, x, y)
    with pytest.warns(ReplayWarning, match="feeds its next replay") as caught:
        graph.replay(2)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        graph.replay()
        grow(x, 2, y).replay(2)


def test_a_replay_follows_what_is_pending_and_shows_in_the_region(queue, launch, grow, x, y, host):
    graph = grow(x, 2, y)
    with queue.fusion() as region:
        launch("scale", x, 10, x)
        graph.replay(2)
        launch("scale", y, 2, y)
    assert (region.report.launches, region.report.early_submissions) == (6, {"a replay": 1})
    assert_array_equal(y.numpy(), 80 * host)


def test_regions_and_replays_inside_a_recording(queue, launch, grow, x, y, host):
    inner = grow(x, Param("a", 1), y)
    with queue.record() as graph:
        done = inner.replay(2, a=[1, 2])
        with queue.fusion(False):
            launch("scale", y, 2, y, after=[done])
            launch("scale", y, 5, y)
    assert not y.numpy().any()
    graph.replay()
    assert groups(graph) == [(0, 1, 2, 3), (4,), (5,)]
    assert_array_equal(y.numpy(), 30 * host)


def test_recorded_events_order_independent_launches(queue, launch, x, y):
    with queue.record(fuse=False) as graph:
        first = launch("scale", x, 2, x)
        launch("scale", y, 2, y, after=[first])
    assert graph.report.edges == [(0, 1)]
    assert not first.done
    for misuse in (first.wait, lambda: launch("scale", x, 1, y, after=[first])):
        with pytest.raises(kfuse.LaunchError, match="only recorded"):
            misuse()


def test_a_long_recording_with_a_step_number(queue, program, launch, x, host, counted):
    log, ones = queue.zeros(100, np.float32), queue.array(np.ones_like(host))
    with queue.record() as graph:
        for step in range(100):
            launch("add", x, ones, t := queue.empty_like(x))
            launch("scale", t, 1, x)
            queue.launch(program["note"], 1, 1, x, log, step)
        del t
    graph.replay(2)
    assert counted("compiles") <= 6
    assert graph.report.launches == 300
    assert_array_equal(log.numpy(), np.arange(102, 202))


def test_outside_a_recording_a_param_is_its_default(launch, x, y, host):
    launch("scale", Param("u", x), Param("a", 3), y)
    assert_array_equal(y.numpy(), 3 * host)


@pytest.mark.parametrize(
    ("times", "params", "message"),
    [
        (1, lambda q: {"b": 1}, "no Param 'b'; it has 'u', 'a'"),
        (1, lambda q: {"a": "1"}, "Param 'a'.*must be a real number"),
        (1, lambda q: {"a": q.zeros(1, np.float32)}, "Param 'a'.*must be a real number"),
        (1, lambda q: {"u": 1.0}, "Param 'u'.*must be an array"),
        (1, lambda q: {"u": q.zeros(200, np.int32)}, "recorded with float32"),
        (1, lambda q: {"u": q.zeros(100, np.float32)}, r"cannot take float32 of shape \(100,\)"),
        (1, lambda q: {"u": kfuse.Queue("sim:sm_80").zeros(200, np.float32)}, "on 'sim:sm_80' cannot be used"),
        (3, lambda q: {"a": [1, 2]}, "2 values, and needs one for each of 3"),
        (3, lambda q: {"a": [1, 2, None]}, "Param 'a'"),
        (-1, lambda q: {}, "number of times"),
        (0.5, lambda q: {}, "number of times"),
    ],
)
def test_a_bad_replay_runs_nothing_and_loses_nothing(queue, grow, x, y, host, times, params, message):
    graph = grow(Param("u", x), Param("a", 2), y)
    with pytest.raises(kfuse.LaunchError, match=message):
        graph.replay(times, **params(queue))
    graph.replay()
    assert_array_equal(y.numpy(), 2 * host)


def test_mistakes_while_recording_lose_nothing(device, queue, launch, x, y, host):
    elsewhere = kfuse.Queue("sim:sm_80").zeros_like(x)
    with queue.record() as graph:
        launch("scale", x, Param("a", 2), y)
        for mistake, message in [
            (y.numpy, "cannot be read while a graph is recorded"),
            (lambda: queue.copy(host.copy(), y), "cannot be read while"),
            (lambda: launch("scale", x, Param("a", 3), y), "Param 'a' already"),
            (lambda: launch("scale", elsewhere, 1, y), "cannot be used by a queue on"),
            (lambda: launch("scale", y, 1, y, on=kfuse.Queue(device)), "another queue is recording"),
            (queue.record().__enter__, "being recorded already"),
            (graph.replay, "not complete"),
            (lambda: Param("times", 1), "other than 'times'"),
        ]:
            with pytest.raises(kfuse.LaunchError, match=message):
                mistake()
        launch("add", x, y, y)
    graph.replay()
    assert_array_equal(y.numpy(), 3 * host)


def test_what_was_recorded_before_an_exception_can_be_replayed(queue, launch, x, y, host):
    with pytest.raises(kfuse.LaunchError), queue.record() as graph:
        launch("scale", x, 2, y)
        y.numpy()
    graph.replay()
    assert_array_equal(y.numpy(), 2 * host)


def test_too_many_replays_in_a_recording_are_refused_at_once_and_leave_nothing(queue, launch, x, host):
    with queue.record() as step:
        launch("scale", x, 2.0, x)
    with queue.record() as outer:
        with pytest.raises(kfuse.LaunchError, match="at most"):
            step.replay(10**12)
        step.replay()
    outer.replay()
    assert_array_equal(x.numpy(), 2 * host)
