"""`wait=`: who waits for a plan, what runs meanwhile, and what a planner's failure costs."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE, environment_with_kfuse
from kfuse import Reason, workers
from kfuse.backends import registry
from kfuse.fusion import pipeline
from kfuse.planner import background, client
from kfuse.scheduler.plans import watcher
from scheduler.background import TimedSim, settle

SOURCE = """
KERNEL next(const int* y, int* t) { ID; t[i] = y[i] + 1; }
KERNEL keep(const int* t, int* y) { ID; y[i] = t[i]; }
KERNEL turn(const int* x, int* y) { ID; y[i] += x[(int)(63.0f - i)] & 1; }
"""


@pytest.fixture(autouse=True)
def _a_tireless_watcher(monkeypatch):
    monkeypatch.setattr(watcher, "SHARE", 1e9)  # its rests depend on the clock
    yield
    settle()


@pytest.fixture
def k():
    return kfuse.Program.from_cuda(PRELUDE + SOURCE)  # a new one, which has no plans


@pytest.fixture
def y(queue):
    return queue.zeros(64, np.int32)


@pytest.fixture
def steps(queue, k, y):
    """Add one to `y` so many times, each through a new temporary."""

    def run(count=1):
        for _ in range(count):
            t = queue.empty_like(y)
            queue.launch(k["next"], 1, 64, y, t)
            queue.launch(k["keep"], 1, 64, t, y)

    return run


@pytest.fixture
def gpu_like(monkeypatch):
    device = TimedSim(lambda call: 1e-3)
    monkeypatch.setitem(registry.OPENERS, "timed", lambda: device)


def groups(region):
    return [kernel.members for kernel in region.report.kernels]


def reasons(region):
    return {refusal.reason for refusal in region.report.refusals}


def test_without_a_plan_launches_run_at_once_and_a_later_repeat_fuses(queue, steps, y, counted):
    with queue.fusion(wait=False) as first:
        steps()
        assert counted("device_launches") == 2
    settle()
    with queue.fusion(wait=False) as second:
        steps()
    assert (groups(first), reasons(first)) == ([(0,), (1,)], {Reason.NO_PLAN})
    assert (groups(second), reasons(second), second.report.eliminated_bytes) == ([(0, 1)], set(), y.nbytes)
    assert_array_equal(y.numpy(), 2)


@pytest.mark.parametrize("reads_every", [None, 1, 7, 100])
def test_a_long_loop_fuses_once_its_plan_has_come(queue, steps, y, counted, reads_every):
    def loop(count):
        for step in range(1, count + 1):
            steps()
            if reads_every and step % reads_every == 0:
                y.numpy()

    with queue.fusion(wait=False):
        for _ in range(4):
            loop(700)
            settle()
        counted("device_launches")
        loop(700)
        assert counted("device_launches") <= 700 / min(reads_every or 16, 16) + 100 * bool(reads_every is None)
    assert_array_equal(y.numpy(), 3500)


def test_launches_that_leave_a_known_plan_run_as_written_and_in_order(queue, k, steps, y):
    with queue.fusion():
        steps(2)
    other = queue.zeros_like(y)
    with queue.fusion(wait=False) as region:
        steps()
        queue.launch(k["turn"], 1, 64, y, other)
        steps()
    assert groups(region) == [(position,) for position in range(5)]
    assert (y[0].item(), other[0].item()) == (4, 1)


def test_launches_that_never_repeat_order_no_plan(queue, k, planned):
    chance, arrays = random.Random(0), [queue.zeros(64, np.int32) for _ in range(5)]
    with queue.fusion(wait=False) as region:
        for _ in range(60):
            for _ in range(20):
                queue.launch(k[chance.choice(["next", "keep", "turn"])], 1, 64, *chance.sample(arrays, 2))
            arrays[0].numpy()
    settle()
    assert len(region.report.kernels) == 1200
    assert not planned


def test_a_plan_that_fuses_nothing_gives_its_reasons_and_then_holds_nothing(queue, k, y, counted):
    other, seen = queue.zeros_like(y), []
    for _ in range(4):
        with queue.fusion(wait=False) as region:
            counted("device_launches")
            queue.launch(k["turn"], 1, 64, y, other)
            seen.append(counted("device_launches"))
            queue.launch(k["turn"], 1, 64, other, y)
        seen.append(reasons(region))
        settle()
    assert seen == [1, {Reason.NO_PLAN}, 0, {Reason.UNKNOWN_INDEX}, *[1, {Reason.NO_PLAN}] * 2]


@pytest.mark.parametrize("device", ["timed", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_by_default_a_gpu_waits_for_the_first_48_launches_only(gpu_like, queue, steps, y, counted):
    with queue.fusion(wait=None) as short:
        steps(24)
        assert counted("device_launches") == 0
    with queue.fusion(wait=None) as read:
        steps(3)
        y.numpy()
    counted("device_launches")
    with queue.fusion(wait=None):
        queue.fill(y, 0)
        steps(24)
        assert counted("device_launches")  # all but those that may be the start of a known plan
        steps(100)
        assert counted("device_launches")
    assert (len(groups(short)), len(groups(read)), y[0].item()) == (1, 1, 124)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_by_default_other_devices_wait_for_all(device, k, monkeypatch):
    monkeypatch.setenv("KFUSE_DEVICE", device)
    with kfuse.fuse() as region:
        y = region.queue.zeros(64, np.int32)
        for _ in range(60):
            region.queue.launch(k["next"], 1, 64, y, y)
    assert (len(groups(region)), y[0].item()) == (1, 60)


def test_wait_takes_only_its_three_values(queue):
    with pytest.raises(kfuse.LaunchError, match="True, False or None"):
        queue.fusion(wait="never")


def test_a_temporary_that_does_not_fit_makes_the_region_wait(queue, k, y):
    with queue.fusion(wait=False) as region:
        huge = queue.empty(2**44, np.int32)
        queue.launch(k["next"], 1, 64, y, huge)
        queue.launch(k["keep"], 1, 64, huge, y)
        del huge
    assert (groups(region), y[0].item()) == ([(0, 1)], 1)


def test_other_threads_go_on_while_one_waits_for_a_plan(device, queue, k, steps, monkeypatch):
    other, ask, results = kfuse.Queue(device), client.ask, []

    def launch_elsewhere():
        other.launch(k["next"], 1, 64, z := other.zeros(64, np.int32), z)
        results.append(z[0].item())

    def ask_later(*call):
        (thread := threading.Thread(target=launch_elsewhere)).start()
        thread.join(60)
        return ask(*call)

    monkeypatch.setattr(client, "ask", ask_later)
    with queue.fusion() as region:
        steps()
    assert (results, groups(region)) == ([1], [(0, 1)])


def sabotage(monkeypatch, *call, deadline=None):
    monkeypatch.setattr(client, "ask", lambda *_: workers.call(*call, deadline=deadline))


@pytest.mark.filterwarnings("ignore::kfuse.errors.InternalErrorWarning")
@pytest.mark.parametrize("wait", [True, False])
def test_a_planner_that_is_killed_costs_only_its_plan(queue, steps, y, monkeypatch, wait):
    def block():
        with queue.fusion(wait=wait) as region:
            steps()
        settle()
        return groups(region)

    with monkeypatch.context() as patch:
        sabotage(patch, signal.raise_signal, signal.SIGKILL)
        assert block() == [(0,), (1,)]
    assert [block() for _ in range(4)][-1] == [(0, 1)]
    assert_array_equal(y.numpy(), 5)


def test_a_planner_that_keeps_dying_is_asked_twice(queue, steps, y, monkeypatch):
    asked = []
    monkeypatch.setattr(client, "ask", lambda *_: asked.append(1) or workers.call(os.abort))
    with pytest.warns(kfuse.InternalErrorWarning, match="signal 6"):
        for _ in range(5):
            with queue.fusion() as region:
                steps()
    assert (len(asked), reasons(region), y[0].item()) == (2, {Reason.INTERNAL_ERROR}, 5)


def test_a_planner_that_overruns_is_ended_and_not_asked_again(queue, steps, y, monkeypatch):
    for _ in range(2):
        with monkeypatch.context() as patch, queue.fusion() as region:
            sabotage(patch, time.sleep, 600, deadline=0.5)
            steps()
        assert (groups(region), reasons(region)) == ([(0,), (1,)], {Reason.BUDGET})
    assert_array_equal(y.numpy(), 2)


def test_planning_runs_in_another_process(queue, steps, monkeypatch):
    monkeypatch.setattr(pipeline, "plan_fusion", None)
    with queue.fusion() as region:
        steps()
    assert groups(region) == [(0, 1)]


SHORT_RUN = f"""
import os, sys, numpy as np, kfuse
from kfuse.planner import background, client
k, queue = kfuse.Program.from_cuda({PRELUDE + SOURCE!r}), kfuse.Queue("sim")
y = queue.zeros(64, np.int32)
client.ask = lambda *_: os.read(os.pipe()[0], 1) if sys.argv[1] != "wait" else sys.exit("it was not on disk")
with queue.fusion(wait=sys.argv[1] == "wait") as region:
    for _ in range(2):
        queue.launch(k["next"], 1, 64, y, y)
print(len(region.report.kernels))
assert sys.argv[1] != "fail"
"""


def short_run(how, folder, **settings):
    environment = environment_with_kfuse() | {"KFUSE_CACHE_DIR": str(folder), "KFUSE_CACHE_MB": "64"} | settings
    return subprocess.run([sys.executable, "-c", SHORT_RUN, how], env=environment, capture_output=True, text=True)


def test_the_plan_of_a_short_run_reaches_the_disk_after_its_exit(tmp_path):
    assert short_run("go on", tmp_path).stdout == "2\n"
    for _ in range(1200):
        if any(len(path.name) == len("plan-") + 64 for path in tmp_path.glob("*/plan-*")):
            break
        time.sleep(0.1)
    assert short_run("wait", tmp_path).stdout == "1\n"


@pytest.mark.parametrize(("how", "settings"), [("fail", {}), ("go on", {"KFUSE_CACHE_MB": "0"})])
def test_no_planner_stays_after_a_failure_or_without_a_cache(tmp_path, how, settings):
    script = SHORT_RUN.replace("k, queue =", "kfuse.workers.leave_behind = print\nk, queue =")
    environment = environment_with_kfuse() | {"KFUSE_CACHE_DIR": str(tmp_path), "KFUSE_CACHE_MB": "64"} | settings
    assert subprocess.run([sys.executable, "-c", script, how], env=environment, capture_output=True).stdout == b"2\n"


def test_the_log_has_one_line_for_each_plan(queue, steps, monkeypatch, capsys):
    monkeypatch.setenv("KFUSE_LOG", "1")
    for count in (1, 1, 2):
        with queue.fusion():
            steps(count)
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(": asked for at ")[0] for line in lines] == [
        f"kfuse: plan for {count} launches (next, keep)" for count in (2, 4)
    ]
    assert all(" s, took " in line and line.endswith("kept as 1 kernel") for line in lines)


def test_the_log_names_a_plan_that_came_too_late(tmp_path):
    assert short_run("go on", tmp_path, KFUSE_LOG="1", KFUSE_CACHE_MB="0").stderr.endswith("not ready at exit\n")


def test_a_general_plan_is_made_before_those_that_wait(monkeypatch):
    made, have_all_come = [], threading.Event()
    monkeypatch.setattr(
        client, "fulfil", lambda name, answer: have_all_come.wait() and answer.set_result(made.append(name))
    )
    for name in ("begun", "second", "third", "general"):
        background.submit(name, Future(), is_general=name == "general")
    have_all_come.set()
    settle()
    assert made == ["begun", "general", "second", "third"]
