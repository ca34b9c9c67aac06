"""Several queues, threads and processes."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import kfuse


@pytest.fixture
def other(device, queue):
    if device != "cuda":
        return kfuse.Queue(device)
    queue.wait()  # which makes the context current
    return kfuse.Queue(device, stream=int(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]))


TRIGGERS = {
    "a read": lambda s: s.out.numpy(),
    "an export": lambda s: s.out.__dlpack__(),
    "flush()": lambda s: s.queue.flush(),
    "an event's wait": lambda s: s.event.wait(),
    "closing": lambda s: s.queue.close(),
    "cancel()": lambda s: s.region.cancel(),
    "another queue's launch": lambda s: s.launch("scale", s.out, 1, s.other.empty_like(s.out), on=s.other),
    "another queue's after": lambda s: s.other.fill(s.other.empty(1), 0, after=[s.event]),
}


@pytest.mark.parametrize("trigger", TRIGGERS)
def test_each_trigger_submits_on_other_arrays_and_at_other_sizes(queue, other, launch, counted, trigger):
    class State:
        pass

    state = State()
    state.queue, state.other, state.launch = queue, other, launch
    for size, shift in [(300, None), (300, 1), (2000, None), (2000, 1), (300, None)]:
        host = np.arange(size + 1, dtype=np.float32)
        x, whole, state.out = queue.array(host[:size]), queue.array(-host), queue.empty(size, np.float32)
        second = queue.array(host[1:]) if shift is None else whole[shift:]
        with queue.fusion() as state.region:
            launch("scale", x, 2, whole[:size])
            state.event = launch("add", second, x, state.out)
            assert (counted("device_launches"), state.event.done)[1] is False
            TRIGGERS[trigger](state)
            assert state.region.report.launches == 2
            assert counted("device_launches") > 0
            state.event.wait()
            assert state.event.done
        expected = host[1:] if shift is None else np.r_[2 * host[1:size], -size]
        assert_array_equal(state.out.numpy(), expected + host[:size])


def test_an_array_on_two_streams_is_ordered(queue, other, launch):
    x = queue.array(np.ones(1 << 16 if queue.device.startswith("sim") else 1 << 24, np.float32))
    for _ in range(5):
        launch("scale", x, 2, x)
        launch("add", x, x, x, on=other)
    assert (x.numpy() == 4**5).all()


def test_a_graph_takes_its_arrays_back_from_another_queue(queue, other, launch, x, host):
    with queue.record() as graph:
        launch("scale", x, 2, x)
    for _ in range(3):
        with other.fusion():
            launch("scale", x, 3, x, on=other)
            graph.replay()
    assert_array_equal(x.numpy(), 6**3 * host)


def test_events_between_two_fusing_queues_cannot_deadlock(queue, other, launch, x, host):
    z, event = other.array(host), None
    with queue.fusion(), other.fusion():
        for _ in range(3):
            event = launch("scale", x, 2, x, after=[event] if event else [])
            event = launch("scale", z, 3, z, on=other, after=[event])
    event.wait()
    assert_array_equal([x.numpy(), z.numpy()], [8 * host, 27 * host])


def test_an_event_of_another_device(queue, launch, x, y, host):
    far = kfuse.Queue("sim:sm_80")
    with queue.fusion(), far.fusion():
        event = launch("scale", x, 2, y)
        back = far.fill(far.empty(4), 1, after=[event])
        launch("scale", y, 2, y, after=[back])
        assert back.done
    assert_array_equal(y.numpy(), 4 * host)


def test_threads_that_trade_arrays_between_fusing_queues(queue, other, launch, x, y, host):
    z = other.zeros_like(x)

    def work(on):
        for _ in range(20):
            with on.fusion():
                launch("add", x, y, y, on=on)
                launch("add", x, z, z, on=on)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [queue, other], timeout=120))
    assert_array_equal([y.numpy(), z.numpy()], [40 * host] * 2)


def test_a_recording_takes_only_its_own_threads_launches(queue, launch, x, y, host):
    z = queue.zeros_like(x)
    with queue.record() as graph, ThreadPoolExecutor(1) as pool:
        launch("scale", x, 2, y)
        assert_array_equal(pool.submit(lambda: (launch("scale", x, 3, z), z.numpy())[1]).result(), 3 * host)
    assert graph.report.launches == 1


def test_fuse_is_a_region_on_the_default_queue_and_a_decorator(device, launch, host, counted, monkeypatch):
    monkeypatch.setenv("KFUSE_DEVICE", device)
    with kfuse.fuse() as region:
        default = region.queue
        x = default.array(host)

    def step(depth=0):
        """Doubles twice."""
        launch("scale", x, 2, x, on=default)
        launch("scale", x, 2, x, on=default)
        return depth

    assert (kfuse.fuse(step)(7), counted("device_launches")) == (7, 1)
    assert (kfuse.fuse()(step)(), counted("device_launches")) == (0, 1)
    assert (kfuse.fuse(kfuse.fuse(False)(step))(), counted("device_launches")) == (0, 2)
    worker = threading.Thread(target=kfuse.fuse(step))
    worker.start()
    worker.join()
    assert kfuse.fuse(step).__doc__ == "Doubles twice."
    assert_array_equal(x.numpy(), 256 * host)


FORKING = """
import os, sys, numpy as np, kfuse
queue = kfuse.Queue(sys.argv[1])
bump = kfuse.Program.from_cuda('__global__ void bump(int* x) { printf("ran\\\\n"); *x += 1; }')["bump"]
x = queue.zeros(1, np.int32)
with queue, queue.fusion():
    queue.launch(bump, 1, 1, x)
    if os.fork() == 0:
        for use in (x.numpy, queue.flush, lambda: queue.launch(bump, 1, 1, x), queue.fusion().__enter__):
            try:
                use()
            except kfuse.DeviceError as error:
                print("refused" * ("forked" in str(error)))
        print(kfuse.Queue("cpu").array([5]).item())
        sys.exit()
    print(os.wait()[1], flush=True)
print(x.item())
"""


def test_a_forked_child_is_refused_and_the_parents_work_runs_once(device):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ, check=True)
    assert sorted(done.stdout.split()) == ["0", "1", "5", "ran", *["refused"] * 4]
