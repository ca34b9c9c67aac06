"""Running out of memory, and recording too much."""

import re

import numpy as np
import pytest

import kfuse
from kfuse.scheduler.graphs import recording

TOO_MANY = 2**44


def test_a_region_that_runs_out_names_what_did_not_run(queue, launch, x, host):
    for _ in range(4):  # a plan is made, and found again
        before, huge = queue.zeros_like(x), queue.empty(TOO_MANY, np.float32)
        lost = r"out of memory.* 3 launches .* did not run: 2 \(add\)\."
        with pytest.raises(kfuse.DeviceError, match=lost), queue.fusion():
            launch("scale", x, 2, temporary := queue.empty_like(x))
            launch("mirror", temporary, before)
            del temporary  # its memory is given back before the next kernel asks for any
            launch("add", before[1:], before[:-1], huge, size=x.size - 1)
        np.testing.assert_array_equal(before.numpy(), 2 * (host + host[::-1]))


@pytest.mark.parametrize("cancel", [False, True])
@pytest.mark.parametrize("count", [3, 120])
def test_exactly_the_launches_that_are_not_named_have_run(queue, launch, x, host, count, cancel):
    outputs, huge = [queue.zeros_like(x) for _ in range(count)], queue.empty(TOO_MANY, np.float32)
    with pytest.raises(kfuse.DeviceError, match="out of memory") as caught, queue.fusion() as region:
        for position, output in enumerate(outputs):
            launch("mirror", x, huge if position == count // 2 else output, size=x.size)
        if cancel:
            region.cancel()
    runs = re.findall(r"(\d+)(?: to (\d+))? \(mirror\)", str(caught.value))
    named = {position for first, last in runs for position in range(int(first), int(last or first) + 1)}
    assert named == {position for position, output in enumerate(outputs) if not output.numpy().any()}
    with queue.fusion():
        launch("scale", x, 3, outputs[0])
    np.testing.assert_array_equal(outputs[0].numpy(), 3 * host)


@pytest.mark.parametrize("why", ["cancelled", "changing", "no plan"])
def test_launches_that_run_as_written_give_back_each_dropped_array(queue, launch, x, monkeypatch, why):
    def loop(steps):
        for step in range(steps):
            size = x.size - step * (why == "changing")
            launch("mirror", x, temporary := queue.empty_like(x))
            launch("mirror", temporary[x.size - size :], x, size=size)

    with queue.fusion():
        loop(24)  # a plan that launches are held for
    stream, live, counts = queue._scheduler.stream, set(), []
    allocate, free = stream.allocate, stream.free

    def counting(nbytes):
        live.add(address := allocate(nbytes))
        counts.append(len(live))
        return address

    monkeypatch.setattr(stream, "allocate", counting)
    monkeypatch.setattr(stream, "free", lambda address: (live.discard(address), free(address)))
    with queue.fusion(wait=why != "no plan") as region:
        loop(20 if why == "no plan" else 100)
        if why == "cancelled":
            region.cancel()
    assert max(counts) <= 2


def test_a_replay_that_runs_out_has_run_nothing(queue, launch, x, y, host):
    with queue.record() as graph:
        launch("scale", x, 2, y)
        launch("mirror", y, kfuse.Param("out", queue.empty(TOO_MANY, np.float32)), size=x.size)
    with pytest.raises(kfuse.DeviceError, match="out of memory"):
        graph.replay()
    assert not y.numpy().any()


def test_a_copy_that_the_host_has_no_room_for_loses_no_launch(queue, launch, x, y, host):
    with queue.fusion():
        launch("scale", x, 2, y)
        with pytest.raises(kfuse.DeviceError, match="out of memory"):
            queue.empty(2**47 - 1, np.uint8).numpy()
        with pytest.raises(kfuse.DeviceError, match="out of memory"):
            queue.array(np.broadcast_to(np.uint8(1), 2**47 - 1))
    np.testing.assert_array_equal(y.numpy(), 2 * host)


def test_a_full_recording_refuses_more_and_keeps_what_it_has(queue, launch, x, y, host, monkeypatch):
    monkeypatch.setattr(recording, "MOST_RECORDED", 3)
    with queue.record() as step:
        launch("add", x, y, y)
    with queue.record() as graph:
        for _ in range(3):
            launch("add", x, y, y)
        for more in (lambda: launch("add", x, y, y), lambda: queue.discard(y), step.replay):
            with pytest.raises(kfuse.LaunchError, match="at most 3 launches"):
                more()
    graph.replay()
    np.testing.assert_array_equal(y.numpy(), 3 * host)
