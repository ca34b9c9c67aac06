"""Measure, then keep, on a sim whose clock the test sets, and on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE, each
from kfuse import Reason
from kfuse.backends import registry
from kfuse.scheduler.memory.allocation import Allocation, AllocationError
from scheduler.background import TimedSim

N, RUNS = 5000, 20
SOURCE = """
KERNEL next(const int* y, int* t, int n) { ID; if (i < n) t[i] = y[i] + 1; }
KERNEL keep(const int* t, int* y, int n) { ID; if (i < n) y[i] = t[i]; }
KERNEL turn(const int* x, int* y, int n) { ID; if (i < n) y[i] = x[(int)(n - 1.0f - i)]; }
"""


@pytest.fixture
def k():
    return kfuse.Program.from_cuda(PRELUDE + SOURCE)


@pytest.fixture
def timed(monkeypatch):
    """Return a queue on which a kernel as written takes 100 us, and a fused one what `fused(call)` says."""

    def make(fused):
        device = TimedSim(lambda call: 1e-6 * (fused(call) if len(call.members) > 1 else 100))
        monkeypatch.setitem(registry.OPENERS, "timed", lambda: device)
        return kfuse.Queue("timed")

    return make


def add_one(queue, k, y):
    t = queue.empty_like(y)
    each(queue, k["next"], y.size, y, t, block=64)
    each(queue, k["keep"], y.size, t, y, block=64)


def repeat(queue, step, wait, runs=RUNS):
    """Return the report of each run. One that waits comes first, so that the plan is there."""
    reports = []
    for waits in [True, *[wait] * (runs - 1)]:
        with queue.fusion(wait=waits) as region:
            step()
        reports.append(region.report)
    return reports


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("best", [128, 256, 384])
def test_the_fastest_block_size_stays(timed, k, wait, best):
    queue = timed(lambda call: 50 if call.block[0] == best else 60)
    y, before = queue.zeros(N, np.int32), kfuse.stats().compiles
    reports = repeat(queue, lambda: add_one(queue, k, y), wait)
    (kernel,) = reports[-1].kernels
    assert (kernel.block[0], kernel.seconds) == (best, pytest.approx(50e-6))
    assert kernel.unfused_seconds == (None if wait else pytest.approx(200e-6))
    assert {len(report.kernels) for report in reports} == ({1} if wait else {1, 2})
    assert kfuse.stats().compiles - before <= (1 if wait else 3)
    assert_array_equal(y.numpy(), RUNS)


def test_a_difference_within_noise_changes_nothing(timed, k):
    queue = timed(lambda call: 50 - call.block[0] / 1000)
    y = queue.zeros(N, np.int32)
    assert repeat(queue, lambda: add_one(queue, k, y), True)[-1].kernels[0].block[0] == 128


def test_a_slower_kernel_is_dropped_but_never_where_the_caller_waits(timed, k):
    queue = timed(lambda call: 300)
    y = queue.zeros(N, np.int32)
    reports = repeat(queue, lambda: add_one(queue, k, y), False)
    (refusal,) = (each for report in reports for each in report.refusals if each.reason is Reason.SLOWER)
    assert "300.0 us, against 200.0 us" in refusal.detail
    assert "takes 300.0 us, against 200.0 us as written" in str(reports[2])
    assert (300, 200) in {
        (round(1e6 * (x.seconds or 0)), round(1e6 * (x.unfused_seconds or 0))) for x in reports[2].kernels
    }
    assert (len(reports[-1].kernels), reports[-1].eliminated_bytes) == (2, 0)
    assert {len(report.kernels) for report in repeat(queue, lambda: add_one(queue, k, y), True)} == {1}
    assert_array_equal(y.numpy(), 2 * RUNS)


def test_only_the_slower_kernel_of_a_plan_is_dropped(timed, k):
    queue = timed(lambda call: 50 if len(call.members) == 2 else 900)
    y, z = queue.zeros(N, np.int32), queue.zeros(N, np.int32)

    def step():
        add_one(queue, k, y)
        each(queue, k["turn"], N, y, z)
        each(queue, k["turn"], N, z, y)
        queue.launch(k["turn"], 1, 1, y, z, 1)
        add_one(queue, k, z)
        add_one(queue, k, z)

    first, *_, last = repeat(queue, step, False)
    large = [kernel.members for kernel in first.kernels if len(kernel.members) > 2]
    assert large and (0, 1) in [kernel.members for kernel in last.kernels]
    assert len(last.kernels) == len(first.kernels) + sum(len(each) - 1 for each in large)
    assert all(before < after for before, after in last.edges)
    assert (y[0].item(), z[0].item()) == (RUNS, RUNS + 2)


def test_a_trial_never_waits_for_the_device(timed, k):
    queue = timed(lambda call: 300)
    y, stream = queue.zeros(N, np.int32), queue._scheduler.stream
    stream.is_behind = True
    (kernel,) = repeat(queue, lambda: add_one(queue, k, y), False)[-1].kernels
    stream.is_behind = False
    assert (kernel.seconds, len(repeat(queue, lambda: add_one(queue, k, y), False, 2)[-1].kernels)) == (None, 2)


def test_members_are_not_tried_without_room_for_their_temporaries(timed, k, monkeypatch):
    def refuse(allocation):
        raise AllocationError("out of memory")

    queue = timed(lambda call: 300)
    y = queue.array(np.zeros(N, np.int32))
    with monkeypatch.context() as patch:
        patch.setattr(Allocation, "address", refuse)
        assert {len(report.kernels) for report in repeat(queue, lambda: add_one(queue, k, y), False, 40)} == {1}
    assert_array_equal(y.numpy(), 40)


def test_a_verdict_is_kept_on_disk(timed, k, monkeypatch, tmp_path):
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KFUSE_CACHE_MB", "64")
    for runs in (RUNS, 1):
        queue = timed(lambda call: 50 if call.block[0] == 256 else 60)  # a new device, which has nothing in memory
        y = queue.zeros(N, np.int32)
        assert repeat(queue, lambda: add_one(queue, k, y), True, runs)[-1].kernels[0].block[0] == 256  # noqa: B023


def test_a_graph_finds_its_block_size_too(timed, k):
    queue = timed(lambda call: 50 if call.block[0] == 384 else 60)
    y = queue.zeros(N, np.int32)
    with queue.record() as graph:
        add_one(queue, k, y)
    graph.replay(RUNS)
    assert [kernel.block[0] for kernel in graph.report.kernels] == [384]
    assert_array_equal(y.numpy(), RUNS)


@pytest.mark.gpu
def test_a_gpu_gives_both_times(k):
    queue = kfuse.Queue("cuda")
    y = queue.zeros(1 << 24, np.int32)
    (kernel,) = repeat(queue, lambda: (add_one(queue, k, y), queue.wait()), False)[-1].kernels
    assert kernel.seconds > 0 and kernel.unfused_seconds > 0
    assert_array_equal(y.numpy(), RUNS)
