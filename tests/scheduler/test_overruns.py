"""A launch that planning proves to write outside its allocation is refused, and nothing else is."""

import subprocess
import sys

import numpy as np
import pytest

import kfuse
from harness import cuda, each, environment_with_kfuse
from kfuse.scheduler.dispatcher import MOST_PENDING
from kfuse.scheduler.memory.imports import wrap

SOURCE = """
#include <cassert>
KERNEL bump(int* x, int n) { ID; if (i < n) x[i] += 1; }
KERNEL put(int* out, int shift, int n) { ID; if (i < n) out[i + shift] = 7; }
KERNEL put_where(const int* mask, int* out, int n) { ID; if (i < n && mask[i]) out[i] = 7; }
KERNEL put_rows(int* out, int rows, int n) { ID; if (i < n) for (int r = 0; r < rows; r++) out[r * n + i] = r; }
KERNEL put_checked(int* out, int size, int n) { ID; if (i < n) { assert(i < size); out[i] = 7; } }
"""


@pytest.fixture
def k():
    return cuda(SOURCE)


def test_the_launch_is_refused_and_the_others_run(queue, k):
    x, short = queue.zeros(100, np.int32), queue.zeros(99, np.int32)
    message = r"thread 99 of put would write out\[99\], outside .* 396 bytes, which holds out\[0\] to out\[98\]"
    with pytest.raises(kfuse.LaunchError, match=message), queue.fusion():
        each(queue, k["bump"], 100, x)
        each(queue, k["put"], 100, short, 0)
        each(queue, k["bump"], 100, x)
    with queue.fusion():
        each(queue, k["bump"], 100, x)
    assert (x.numpy().tolist(), short.numpy().tolist()) == ([3] * 100, [0] * 99)


def test_a_full_batch_refuses_its_last_launches_too(queue, k):
    x, short = queue.zeros(100, np.int32), queue.zeros(99, np.int32)
    with pytest.raises(kfuse.LaunchError, match="thread 99 of put"), queue.fusion():
        for _ in range(MOST_PENDING // 2):
            each(queue, k["bump"], 100, x)
            each(queue, k["put"], 100, short, 0)
    assert (x[0].item(), short[0].item()) == (MOST_PENDING // 2, 0)


def test_a_view_may_be_left_but_not_its_allocation(queue, k):
    x = queue.zeros(20, np.int32)
    with queue.fusion():
        each(queue, k["put"], 20, x[5:10], -5)
    assert x.numpy().tolist() == [7] * 20
    for shift, culprit in ((-6, r"thread 0 .* out\[-6\]"), (-4, r"thread 19 .* out\[15\]")):
        with pytest.raises(kfuse.LaunchError, match=rf"{culprit}, .* out\[-5\] to out\[14\]"), queue.fusion():
            each(queue, k["put"], 20, x[5:10], shift)


def test_a_write_in_a_loop_is_refused(queue, k):
    with pytest.raises(kfuse.LaunchError, match=r"thread 5 of put_rows would write out\[395\]"), queue.fusion():
        each(queue, k["put_rows"], 10, queue.zeros(395, np.int32), 40)


def test_a_write_that_depends_on_data_is_not_refused(queue, k):
    mask, out = queue.array((np.arange(100) < 10).astype(np.int32)), queue.zeros(10, np.int32)
    with queue.fusion():
        each(queue, k["put_where"], 100, mask, out)
    assert out.numpy().tolist() == [7] * 10


def test_an_assertion_is_left_to_fail(k):
    with kfuse.Queue("sim") as queue, pytest.raises(kfuse.DeviceError, match="i < size"), queue.fusion():
        each(queue, k["put_checked"], 100, queue.zeros(10, np.int32), 10)


@pytest.mark.parametrize("steps", [1, 18])
def test_a_known_plan_is_compared_with_each_allocation(queue, k, steps):
    def step(x):
        with queue.fusion():
            each(queue, k["bump"], 100, x)
            each(queue, k["bump"], 100, x)

    fitting, larger = queue.zeros(100, np.int32), queue.zeros(104, np.int32)
    for _ in range(steps):
        step(fitting)
    step(larger[4:])
    for short in (queue.zeros(99, np.int32), larger[8:]):
        with pytest.raises(kfuse.LaunchError, match="bump would write"):
            step(short)
    assert larger.numpy().tolist() == [0] * 4 + [2] * 100


def test_one_bad_launch_in_a_long_batch(queue, k):
    x, short = queue.zeros(100, np.int32), queue.zeros(99, np.int32)
    with pytest.raises(kfuse.LaunchError, match="bump would write"), queue.fusion():
        for step in range(300):
            each(queue, k["bump"], 100, short if step == 200 else x)
    assert (x.numpy().tolist(), short.numpy().tolist()) == ([299] * 100, [0] * 99)


def test_a_replay_is_refused_as_a_whole(queue, k):
    x, y = queue.zeros(100, np.int32), queue.zeros(100, np.int32)
    with queue.record() as graph:
        each(queue, k["bump"], 100, x)
        each(queue, k["put"], 100, y, kfuse.Param("shift", 0))
    graph.replay()
    for _ in range(2):
        with pytest.raises(kfuse.LaunchError, match=r"thread 99 of put would write out\[100\]"):
            graph.replay(shift=1)
    graph.replay()
    assert x.numpy().tolist() == [2] * 100


def test_another_librarys_array_may_be_a_view_of_more(k):
    whole = np.zeros(100, np.int32)
    with kfuse.Queue("cpu") as queue, queue.fusion():
        each(queue, k["put"], 100, wrap(queue._scheduler, whole.ctypes.data, (10,), None, whole.dtype, whole), 0)
    assert whole.tolist() == [7] * 100


PUT = """
import sys, numpy as np, kfuse
put, queue = kfuse.Program.from_cuda("__global__ void put(int* x) { x[threadIdx.x] = 1; }")["put"], kfuse.Queue("cpu")
try:
    with queue.fusion():
        queue.launch(put, 1, 32, queue.zeros(int(sys.argv[1]), np.int32))
except kfuse.LaunchError as error:
    print(error)
"""


def test_a_plan_from_the_disk_cache_is_compared_too(tmp_path):
    def run(size):
        environment = environment_with_kfuse() | {"KFUSE_CACHE_DIR": str(tmp_path), "KFUSE_CACHE_MB": "64"}
        return subprocess.check_output([sys.executable, "-c", PUT, str(size)], env=environment, text=True)

    assert run(32) == ""
    assert "thread 31 of put would write x[31]" in run(31)
