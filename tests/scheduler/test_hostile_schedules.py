"""Schedules in which a value is read by something that the plan at hand does not show."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from kfuse import Param

SOURCE = """
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
__global__ void put(const float* x, float* rows, int row, int n) { EACH(i, n) rows[row * n + i] = x[i]; }
__global__ void get(const float* rows, int row, float* out, int n) { EACH(i, n) out[i] += rows[row * n + i]; }
__global__ void refresh(const float* x, float* out, int n) { EACH(i, n) if (x) out[i] = x[i]; }
"""


@pytest.fixture(scope="module")
def hostile():
    return kfuse.Program.from_cuda(SOURCE)


def test_a_replay_reads_the_row_that_one_with_another_index_wrote(queue, hostile, x, y, host):
    rows = queue.zeros((2, 200), np.float32)
    with queue.record() as graph:
        queue.launch(hostile["put"], 4, 64, x, rows, Param("written", 0), 200)
        queue.launch(hostile["get"], 4, 64, rows, Param("read", 0), y, 200)
    del rows
    graph.replay()
    graph.replay(written=1)
    assert_array_equal(y.numpy(), 2 * host)


@pytest.mark.parametrize("change", [{"blocks": 1}, {"n": 50}, {"source": None}])
def test_a_replay_that_writes_less_reads_what_the_last_one_left(queue, hostile, launch, x, y, host, change):
    given = {"blocks": 4, "source": x, "n": 200}
    blocks, source, n = (Param(name, value) if name in change else value for name, value in given.items())
    cache = queue.zeros_like(x)
    with queue.record() as graph:
        queue.launch(hostile["refresh"], blocks, 64, source, cache, n)
        launch("add", cache, y, y)
    del cache
    graph.replay()
    graph.replay(**change)
    assert_array_equal(y.numpy(), 2 * host)


def test_a_discard_makes_a_temporary_of_what_params_index(queue, program, x, y, host):
    n, t = Param("n", 200), queue.empty_like(x)
    with queue.record() as graph:
        queue.launch(program["scale"], 4, 64, x, 2, t, n)
        queue.launch(program["add"], 4, 64, t, y, y, n)
        queue.discard(t)
    graph.replay()
    assert graph.report.eliminated_bytes == 800
    assert_array_equal(y.numpy(), 2 * host)


def test_a_launch_recorded_with_no_blocks_still_reads_its_arrays(queue, program, launch, x, y, host):
    t = queue.zeros_like(x)
    with queue.record() as graph:
        queue.launch(program["scale"], Param("blocks", 0), 64, t, 1, y, 200)
    with queue.fusion():
        launch("scale", x, 2, t)
        launch("add", t, x, x)
        del t
    graph.replay(blocks=4)
    assert_array_equal(y.numpy(), 2 * host)


class Line(ctypes.Structure):
    _fields_ = (("slope", ctypes.c_float), ("offset", ctypes.c_double))


@pytest.mark.parametrize("is_param", [False, True])
def test_a_struct_is_copied_when_it_is_recorded(queue, program, is_param):
    line, first, second = Line(1, 2), queue.zeros(1), queue.zeros(1)
    with queue.record() as graph:
        queue.launch(program["line"], 1, 1, Param("line", line) if is_param else line, Param("out", first))
    line.offset = 100
    graph.replay()
    graph.replay(out=second)
    assert (first.item(), second.item()) == (4, 4)


@pytest.mark.parametrize("spelling", [list, lambda rows: memoryview(np.array(rows))])
def test_host_data_is_copied_when_it_is_recorded(queue, spelling):
    data, first, second = spelling([[1.0, 2.0]]), queue.zeros((1, 2)), queue.zeros((1, 2))
    with queue.record() as graph:
        queue.copy(Param("out", first), data)
    (data if isinstance(data, list) else data.obj)[0][0] = 100.0
    graph.replay(out=second)
    assert_array_equal(second.numpy(), [[1, 2]])


@pytest.fixture(params=["launched", "replayed"])
def follow(request, queue, program, launch, x, y):
    """Copy `x` to `y` through a stored pointer, without naming `x`."""
    slot = queue.zeros(1, np.uint64)
    queue.launch(program["keep"], 1, 1, x, slot)
    with queue.record() as graph:
        launch("follow", slot, y)
    graph.replay()
    return graph.replay if request.param == "replayed" else lambda: launch("follow", slot, y)


def test_a_stored_pointer_sees_what_another_queue_has_deferred(queue, launch, follow, x, y, host):
    other = kfuse.Queue(queue.device)
    with other.fusion():
        launch("scale", x, 2, x, on=other)
        follow()
    assert_array_equal(y.numpy(), 2 * host)


def test_a_deferred_read_through_a_stored_pointer_precedes_another_queues_write(queue, launch, follow, x, y, host):
    other = kfuse.Queue(queue.device)
    launch("scale", x, 2, x, on=other)
    with queue.fusion():
        follow()
        launch("scale", x, 3, x, on=other)
    assert_array_equal(y.numpy(), 2 * host)
