"""Small kernels between large ones run on the threads that own their cells."""

import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints, plane, reasons
from kfuse import Reason

SOURCE = """
KERNEL grow(const int* a, int* b, int w, int h) { XY; if (x < w && y < h) b[y * w + x] = 2 * a[y * w + x] + 1; }
KERNEL lids(int* a, int h, int w) { ID; if (i < w) { a[i] = i; a[(h - 1) * w + i] = -i; } }
KERNEL walls(int* a, int w, int h) { ID; if (i < h) { a[i * w] += 5; a[i * w + w - 1] = 0; } }
KERNEL insulate(int* a, int w, int h) { ID; if (i < h) a[i * w] = a[i * w + 1]; }
KERNEL pulse(int* a, int at, int amount) { a[at] += amount; }
KERNEL probe(const int* a, int at, int* seen) { if (blockIdx.x == 0 && threadIdx.x == 0) *seen = a[at]; }
KERNEL diagonal(int* a, int w, int h) { for (int y = 0; y < h; y++) a[y * w + y] = y; }
KERNEL pulse_at(int* a, const int* at) { a[*at] += 1; }
"""

W, H = 83, 22


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def between_sweeps(queue, k, middle, **more):
    def script(a, out, **more):
        t = queue.empty_like(a)
        plane(queue, k["grow"], W, H, a, t)
        middle(t, **more)
        plane(queue, k["grow"], W, H, t, out)

    a = ints(H, W)
    return fused(queue, script, a=a, out=0 * a, **more), 2 * a + 1


def assert_one_kernel(result, t):
    assert (len(groups(result)), result.report.eliminated_bytes) == (1, t.nbytes)
    np.testing.assert_array_equal(result.out, 2 * t + 1)


def test_rows_and_columns_meet_in_the_corners_in_order(queue, device, k):
    def edges(t):
        each(queue, k["lids"], W, t, H, block=32)
        each(queue, k["walls"], H, t, W, block=32)

    result, t = between_sweeps(queue, k, edges)
    t[0], t[-1] = np.arange(W), -np.arange(W)
    t[:, 0] += 5
    t[:, -1] = 0
    np.testing.assert_array_equal(result.out, 2 * t + 1)
    if device != "cpu":
        assert_one_kernel(result, t)


def test_one_thread_tends_the_first_row_and_the_last(queue, k):
    result, t = between_sweeps(queue, k, lambda t: each(queue, k["lids"], W, t, H))
    t[0], t[-1] = np.arange(W), -np.arange(W)
    assert_one_kernel(result, t)


def test_one_thread_tends_the_first_column_and_the_last(queue, k):
    result, t = between_sweeps(queue, k, lambda t: each(queue, k["walls"], H, t, W))
    t[:, 0] += 5
    t[:, -1] = 0
    assert_one_kernel(result, t)


@pytest.mark.parametrize("at", [0, 7 * W + 9, W * H - 1])
def test_one_thread_changes_one_cell(queue, k, at):
    result, t = between_sweeps(queue, k, lambda t: queue.launch(k["pulse"], 1, 1, t, at, 1000))
    t.flat[at] += 1000
    assert_one_kernel(result, t)


def test_one_thread_of_many_reads_one_cell(queue, k):
    result, t = between_sweeps(queue, k, lambda t, seen: queue.launch(k["probe"], 2, 32, t, 500, seen), seen=ints(1))
    assert result.seen[0] == t.flat[500]
    assert_one_kernel(result, t)


def test_the_loop_of_one_thread_is_dealt_out(queue, k):
    result, t = between_sweeps(queue, k, lambda t: queue.launch(k["diagonal"], 1, 1, t, W, H))
    np.fill_diagonal(t, np.arange(H))
    assert_one_kernel(result, t)


def test_an_edge_that_copies_its_neighbour(queue, k):
    result, t = between_sweeps(queue, k, lambda t: each(queue, k["insulate"], H, t, W))
    t[:, 0] = t[:, 1]
    assert_one_kernel(result, t)


def test_a_cell_chosen_on_the_device_has_no_known_owner(queue, k):
    result, t = between_sweeps(queue, k, lambda t, at: queue.launch(k["pulse_at"], 1, 1, t, at), at=np.int32([77]))
    t.flat[77] += 1
    assert groups(result) == [[0], [1], [2]]
    assert Reason.UNKNOWN_INDEX in reasons(result)
    np.testing.assert_array_equal(result.out, 2 * t + 1)
