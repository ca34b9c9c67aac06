"""Long regions: known steps go out early, and planning does not grow with what repeats or keeps changing."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE, cuda
from kfuse.scheduler.plans.policy import EAGER_VARIANTS

SOURCE = "".join(
    f"KERNEL k{m}(const int* x, int* y) {{ ID; y[i] += x[(int)(31.0f - i)] % {m + 2}; }}" for m in range(5)
)
SOURCE += "KERNEL bump(int* x) { ID; x[i] += 1; }  KERNEL put(int* x, int at) { x[at] += 1; }"


@pytest.fixture
def k():
    return kfuse.Program.from_cuda(PRELUDE + SOURCE)


@pytest.mark.parametrize("prologue", [0, 1, 3])
def test_a_known_loop_goes_out_while_it_is_being_launched(queue, k, counted, prologue):
    x, y, early = queue.zeros(32, np.int32), queue.zeros(32, np.int32), []
    for _ in range(2):
        with queue.fusion() as region:
            counted("device_launches")
            for _ in range(prologue):
                queue.launch(k["put"], 1, 1, y, 0)
            for _ in range(1000):
                queue.launch(k["bump"], 1, 32, x)
            early.append(counted("device_launches"))
    assert early[0] == 0 and early[1] >= len(region.report.kernels) - 1 >= 20
    assert (x[0].item(), y[0].item()) == (2000, 2 * prologue)


def test_a_short_region_stays_whole_although_a_loop_of_its_step_is_known(queue, k):
    x = queue.zeros(32, np.int32)
    for count in (300, 48):
        with queue.fusion() as region:
            for _ in range(count):
                queue.launch(k["bump"], 1, 32, x)
    assert len(region.report.kernels) == 1


def test_a_temporary_that_a_later_launch_reads_is_stored_by_a_stretch_that_goes_out(queue, launch, x, y, host):
    for _ in range(2):
        with queue.fusion():
            launch("scale", x, 1, t := queue.empty_like(x))
            for _ in range(200):
                launch("add", t, x, t := queue.empty_like(x))
            launch("add", t, y, y)
    assert_array_equal(y.numpy(), 402 * host)


def irregular(queue, k, length, steps):
    """Return the report of a step of launches in no order, and check its results against fusion off."""
    results = []
    for fuse in (False, True):
        chance, arrays = random.Random(length), [queue.array(np.arange(32, dtype=np.int32)) for _ in range(6)]
        step = [(k[f"k{chance.randrange(5)}"], 1, 32, *chance.sample(arrays, 2)) for _ in range(length)]
        with queue.fusion(fuse) as region:
            for each in step * steps:
                queue.launch(*each)
        results.append([each.numpy() for each in arrays])
    assert_array_equal(*results)
    return region.report


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(("length", "steps"), [(300, 30), (4500, 3)])
def test_a_step_of_any_length_is_planned_about_once(queue, k, planned, length, steps):
    report = irregular(queue, k, length, steps)
    assert sum(planned) < length + 800
    unplanned = [each for each in report.refusals if "have not come before" in each.detail]
    assert sum(each.second - each.first for each in unplanned) < length + 400


@pytest.mark.parametrize("device", ["cpu"])
def test_only_a_few_of_many_launches_that_never_repeat_are_planned(queue, k, planned):
    report = irregular(queue, k, 3000, 1)
    assert 0 < sum(planned) <= 400
    assert any("could not pay" in each.detail for each in report.refusals)


@pytest.mark.parametrize("lasts", [1, 3, 5, 20, 70])
@pytest.mark.parametrize("what", ["index", "offset"])
def test_a_number_may_change_at_any_pace(queue, k, planned, lasts, what):
    x = queue.zeros(256, np.int32)
    for value in np.repeat(range(40), lasts).tolist():
        with queue.fusion():
            queue.launch(k["bump"], 1, 32, x)
            queue.launch(k["put"], 1, 1, *((x, 100 + value) if what == "index" else (x[100 + value :], 0)))
    assert len(planned) <= EAGER_VARIANTS + (1 if what == "index" else 8)
    assert_array_equal(x.numpy()[[0, 100, 139, 140]], [40 * lasts, lasts, lasts, 0])


def test_an_index_that_has_settled_gets_its_own_plan(queue, k, planned):
    x = queue.zeros(256, np.int32)
    for value in [*range(10), *[20] * 300]:
        with queue.fusion():
            queue.launch(k["bump"], 1, 32, x)
            queue.launch(k["put"], 1, 1, x, value)
    assert len(planned) == EAGER_VARIANTS + 2
    assert x[20].item() == 610


@pytest.mark.parametrize("language", ["cuda", "numba"])
def test_a_replay_with_a_new_index_makes_no_call_again(queue, k, monkeypatch, language):
    put, x = k["put"], queue.zeros(64, np.int32)
    if language == "numba":

        @pytest.importorskip("numba.cuda").jit
        def put(x, at):
            x[at] += 1

    with queue.record() as graph:
        queue.launch(put, 1, 1, x, kfuse.Param("at", 0))
    graph.replay(10, at=range(10))
    monkeypatch.setattr("kfuse.scheduler.graphs.recording.Recording._repeat", None)
    graph.replay(40, at=range(10, 50))
    assert_array_equal(x.numpy(), np.arange(64) < 50)


def test_a_refusal_names_the_argument_that_keeps_changing_and_advises_nothing(queue):
    source = "KERNEL relax(int* d, int via, int n) { ID; if (i < n && i != via) d[i] = min(d[i], d[via] + 1); }"
    d = queue.array(np.arange(0, 512, 2, dtype=np.int32))
    with queue.fusion() as region:
        for via in range(100):
            queue.launch(cuda(source)["relax"], 2, 128, d, via, 256)
    assert "d at an index that depends on via, which keeps changing" in region.report.refusals[0].detail
    assert not region.report.advice
    assert_array_equal(d.numpy(), [0] + [1] * 255)
