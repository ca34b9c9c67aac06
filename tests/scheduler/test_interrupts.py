"""An interrupt or an error at any point of a submission loses no accepted launch, and runs none twice."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import kfuse
from harness import cuda
from kfuse.planner import client
from scheduler.background import settle

SOURCE = """
KERNEL next(const int* y, int* t) { t[threadIdx.x] = y[threadIdx.x] + 1; }
KERNEL keep(const int* t, int* y) { y[threadIdx.x] = t[threadIdx.x]; }
KERNEL turn(int* count, const int* y) { count[(int)(31.0f - threadIdx.x)] += y[0] >= 0; }
"""
PACKAGE = str(Path(kfuse.__file__).parent)


@contextlib.contextmanager
def interrupted_at(moment, error):
    """Raise where Python would run a signal's handler: as a function of kfuse starts, or as a C function returns."""
    moments = itertools.count()

    def profile(frame, event, _):
        is_kfuse = frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__"
        if event in ("call", "c_return", "return") and is_kfuse and next(moments) == moment:
            raise error

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def run(device, steps, wait, moment, error, queue=None):
    """Return how many launches returned, how many of them ran, and whether the interrupt came."""
    queue, k = queue or kfuse.Queue(device), cuda(SOURCE)
    y, t, count = (queue.array(np.zeros(32, np.int32)) for _ in range(3))
    returned, came = 0, True
    region = queue.fusion(wait=wait).__enter__()
    with contextlib.suppress(error), interrupted_at(moment, error):
        for name, *arrays in [("next", y, t), ("keep", t, y), ("turn", count, y)] * steps:
            queue.launch(k[name], 1, 32, *arrays)
            returned += 1
        queue.flush()
        came = False
    region.__exit__()
    results = [set(each.numpy().tolist()) for each in (t, y, count)]
    assert all(len(each) == 1 for each in results)
    ran = [each.pop() for each in results]
    assert ran == sorted(ran, reverse=True) and ran[0] - ran[2] <= 1
    return returned, sum(ran), came


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kfuse.errors.InternalErrorWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("is_known", [False, True], ids=["a new queue", "a queue that knows the plans"])
@pytest.mark.parametrize(("steps", "wait", "stride"), [(2, True, 1), (2, False, 1), (50, True, 29), (50, False, 29)])
def test_every_launch_that_returned_runs_once(device, steps, wait, stride, is_known, error):
    queue = kfuse.Queue(device)
    for _ in range(3):
        run(device, steps, True, -1, error, queue)
    interrupts = 0
    for moment in itertools.count(0, stride):
        returned, ran, came = run(device, steps, wait, moment, error, queue if is_known else None)
        assert ran in (returned, returned + came), f"at moment {moment}"
        interrupts += came
        if not came and moment > 3 * stride * interrupts:
            break
    settle()
    assert interrupts > 20


def test_an_interrupt_while_waiting_for_the_planner_loses_nothing(queue, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "ask", interrupt)
    k, (y, t) = cuda(SOURCE + "// unplanned"), (queue.zeros(32, np.int32) for _ in range(2))
    with pytest.raises(KeyboardInterrupt), queue.fusion():
        for name, *arrays in [("next", y, t), ("keep", t, y)] * 300:
            queue.launch(k[name], 1, 32, *arrays)
    assert (t[0].item(), y[0].item()) == (300, 300)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_an_interrupted_replay_runs_whole_or_not_at_all(queue):
    k, (y, count) = cuda(SOURCE), (queue.array(np.zeros(32, np.int32)) for _ in range(2))
    with queue.record() as graph:
        queue.launch(k["next"], 1, 32, y, y)
        queue.launch(k["turn"], 1, 32, count, y)
    graph.replay()
    assert len(graph.report.kernels) == 2
    for moment in range(120):
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(moment, KeyboardInterrupt):
            graph.replay()
        assert y[0].item() == count[0].item()
    assert y[0].item() > 1


def test_an_interrupted_allocation_leaves_sim_sound():
    queue, arrays, moments = kfuse.Queue("sim"), [], itertools.count()
    while len(arrays) < 5:
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(moment := next(moments), KeyboardInterrupt):
            arrays.append(queue.array(np.ones(32 + moment, np.int32)))
    assert all(each.numpy().all() for each in arrays)
