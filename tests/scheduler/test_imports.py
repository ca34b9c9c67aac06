"""Other libraries' memory, played by NumPy's on the cpu device."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from kfuse.backends.cpu import CpuDevice


class Foreign:
    def __init__(self, data):
        self.data, self.__cuda_array_interface__ = data, data.__array_interface__


class OnlyDLPack:
    def __init__(self, data):
        self.data = data

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        return self.data.__dlpack__()


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(CpuDevice, "can_reach", lambda *_: True)
    return "cpu"


@pytest.mark.parametrize("kind", [Foreign, OnlyDLPack])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.complex128, np.bool_])
def test_an_array_is_wrapped_with_its_layout_and_not_copied(queue, kind, dtype):
    memory = np.zeros((6, 10), dtype)
    view = memory[4:0:-2, 1::3].T
    wrapped = queue.array(kind(view))
    assert (wrapped.shape, wrapped.strides, wrapped.dtype) == (view.shape, view.strides, view.dtype)
    queue.fill(wrapped, True).wait()
    assert view.all() and np.count_nonzero(memory) == view.size


def test_records_keep_their_fields(queue):
    dtype = np.dtype([("flag", "u1"), ("mass", "f8")], align=True)
    assert queue.array(Foreign(np.zeros(3, dtype))).dtype.fields == dtype.fields


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 0, 1), (0, 1, 2)])
@pytest.mark.parametrize("replayed", [False, True])
def test_ranges_that_overlap_are_one_allocation_whichever_comes_first(queue, launch, host, order, replayed):
    memory, out = np.zeros(300, np.float32), queue.zeros(199, np.float32)
    parts = {k: queue.array(Foreign(memory[(slice(0, 200), slice(1, 201), slice(None))[k]])) for k in order}
    with queue.record() if replayed else queue.fusion() as block:
        launch("scale", queue.array(host), 2.0, parts[0])
        launch("scale", parts[1], 1.0, out)
    if replayed:
        block.replay()
    assert_array_equal(out.numpy(), 2 * host[1:])
    assert len(block.report.edges) + (len(block.report.kernels) == 1) == 1


def test_an_overlap_that_appears_later_reaches_pending_launches_known_plans_and_graphs(queue, launch, x, host):
    memory = np.zeros(400, np.float32)
    first, second = queue.array(Foreign(memory[:200])), queue.array(Foreign(memory[200:]))
    source = kfuse.Param("source", second)

    def step(read, out):
        launch("scale", x, 2.0, first)
        launch("scale", read() if callable(read) else read, 1.0, out)

    out = queue.zeros(200, np.float32)
    with queue.record() as graph:
        step(source, out)
    graph.replay()
    for _ in range(3):
        with queue.fusion():
            step(second, out)
    for run in (
        lambda: step(lambda: queue.array(Foreign(memory[4:204])), out),
        lambda: graph.replay(source=Foreign(memory[4:204])),
    ):
        memory[:] = 0
        with queue.fusion():
            run()
        assert_array_equal(out.numpy(), [*2 * host[4:], 0, 0, 0, 0])


def test_a_copy_between_overlapping_imports_behaves_as_in_numpy(queue, host):
    memory = host.copy()
    source, target = queue.array(Foreign(memory[:-1])), queue.array(Foreign(memory[1:]))
    queue.copy(target, source).wait()
    assert_array_equal(memory[1:], host[:-1])


def test_an_export_that_comes_back_is_the_same_allocation(queue, launch, x, y, host):
    back = queue.array(Foreign(np.from_dlpack(y)[1:]))
    out = queue.zeros(199, np.float32)
    with queue.fusion():
        launch("scale", x, 2.0, y)
        launch("scale", back, 1.0, out)
    assert_array_equal(out.numpy(), 2 * host[1:])


def test_a_launch_on_an_unwatched_array_runs_at_once_and_says_how_to_fuse(queue, launch, x, y, host):
    memory = np.zeros_like(host)
    with queue.fusion() as region:
        launch("scale", x, 2.0, y)
        launch("add", x, y, Foreign(memory), size=200)
        assert_array_equal(memory, 3 * host)
    (refusal,) = region.report.refusals
    assert (refusal.second, refusal.reason) == (1, kfuse.Reason.FOREIGN_ARRAY) and "queue.array(x)" in refusal.detail


def test_an_input_lives_until_its_launch_has_run_and_no_longer(queue, launch, y, host):
    foreign = Foreign(host.copy())
    alive = weakref.ref(foreign)
    with queue.fusion():
        launch("scale", queue.array(foreign), 2.0, y)
        del foreign
        gc.collect()
        assert alive() is not None
    queue.wait()
    assert alive() is None
    assert_array_equal(y.numpy(), 2 * host)


def test_memory_that_the_device_cannot_reach_is_refused(host):
    with pytest.raises(kfuse.LaunchError, match="cannot be used by a queue on 'sim"):
        kfuse.Queue("sim").array(Foreign(host))


def test_a_masked_array_is_refused(queue, host):
    with pytest.raises(kfuse.LaunchError, match="mask"):
        queue.array(SimpleNamespace(__cuda_array_interface__=host.__array_interface__ | {"mask": host}))


def test_an_array_keeps_its_owner_alive_even_if_a_bare_address_came_first(queue, host):
    owner = Foreign(host.copy())
    bare = queue.array(SimpleNamespace(__cuda_array_interface__=owner.__cuda_array_interface__))
    wrapped, alive = queue.array(owner), weakref.ref(owner)
    del owner, bare
    assert alive() is not None
    assert_array_equal(wrapped.numpy(), host)
