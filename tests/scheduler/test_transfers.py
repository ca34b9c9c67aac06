import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import kfuse
from kfuse.scheduler import dispatcher


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("target", "source"),
    [(s_[1:], s_[:-1]), (s_[:-1], s_[1:]), (s_[:], s_[::-1]), (s_[::2], s_[1::2]), (s_[:], s_[:]), (s_[:0], s_[:0])],
)
def test_overlapping_copies_behave_as_in_numpy(queue, x, host, target, source, fuse):
    with queue.fusion(fuse):
        queue.copy(x[target], x[source])
    host[target] = host[source]
    assert_array_equal(x.numpy(), host)


def test_an_overlapping_copy_survives_a_batch_that_ends_inside_it(queue, x, host, monkeypatch):
    monkeypatch.setattr(dispatcher, "MOST_PENDING", 2)
    with queue.fusion() as region:
        queue.fill(x[:1], 1)
        x[1:] = x[:-1]
    assert region.report.early_submissions == {"a full batch": 1}
    assert_array_equal(x.numpy(), [1, *host[:-1]])


def test_copies_from_and_to_the_host_happen_in_order(queue, launch, x, y, host):
    upload, download = -host, np.zeros(400, np.float32)
    with queue.fusion():
        launch("scale", x, 2, y)
        queue.copy(x, upload)
        upload[:] = 0
        launch("add", x, y, y)
        queue.copy(download[::2], y).wait()
        assert_array_equal(download[::2], host)
    assert not download[1::2].any()


def test_fills_and_copies_fuse(queue, launch, x, y, host):
    with queue.fusion() as region:
        ones = queue.empty_like(x)
        queue.fill(ones, 1)
        launch("add", x, ones, ones)
        queue.copy(y, ones)
        del ones
    assert [kernel.members for kernel in region.report.kernels] == [(0, 1, 2)]
    assert region.report.eliminated_bytes == x.nbytes
    assert_array_equal(y.numpy(), host + 1)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda queue, a: queue.copy(a, a[1:]),
        lambda queue, a: queue.copy(a, np.zeros(3, np.float32)),
        lambda queue, a: queue.copy(a, [[1], [2, 3]]),
        lambda queue, a: queue.copy(np.zeros(2, np.int8), a),
        lambda queue, a: queue.copy(np.broadcast_to(np.int8(0), 3), a),
        lambda queue, a: queue.copy([0, 0, 0], a),
        lambda queue, a: queue.fill(a, 128),
        lambda queue, a: queue.fill(a, 1.5),
        lambda queue, a: queue.fill(a, None),
        lambda queue, a: queue.fill(a, [1, 2, 3]),
        lambda queue, a: queue.fill(a[:2].view(np.float16), 1e6),
        lambda queue, a: queue.fill(a[:2].view(np.float16), 1j),
        lambda queue, a: queue.fill(np.zeros(3), 1),
        lambda queue, a: a.__setitem__(..., [[1], [2, 3]]),
        lambda queue, a: queue.discard(a, "b"),
    ],
)
def test_a_bad_transfer_raises_and_changes_nothing(queue, mistake):
    array = queue.array(np.int8([1, 2, 3]))
    with pytest.raises(kfuse.LaunchError):
        mistake(queue, array)
    assert array.numpy().tolist() == [1, 2, 3]
