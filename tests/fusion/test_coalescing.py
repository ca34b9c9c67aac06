"""With fusion on, even a lone launch gets a thread order and a width that suit memory."""

import re

import numpy as np
import pytest

from fusion.batches import plan_of
from harness import cuda, each, fused, groups, ints, plane, run
from kfuse.fusion.launch import Address, Batch, Buffer, Launch

SOURCE = """
KERNEL bump(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + 1; }
KERNEL down_columns(const int* a, int* b, int h, int w) { XY; if (x < h && y < w) b[x * w + y] = a[x * w + y] + x; }
KERNEL down_columns_flat(const int* a, int* b, int h, int w, int n) {
    ID;
    int row = i % h, at = row * w + i / h;
    if (i < n) b[at] = a[at] + row;
}
KERNEL row_per_thread(const int* a, int* b, int w, int h) {
    ID;
    if (i < h) for (int x = 0; x < w; x++) b[i * w + x] = a[i * w + x] + i;
}
KERNEL transpose(const int* a, int* b, int w, int h) { XY; if (x < w && y < h) b[x * h + y] = a[y * w + x]; }
"""

H, W = 75, 92
LAUNCHES = {
    "down_columns": lambda queue, kernel, a, b: plane(queue, kernel, H, W, a, b),
    "down_columns_flat": lambda queue, kernel, a, b: each(queue, kernel, H * W, a, b, H, W),
    "row_per_thread": lambda queue, kernel, a, b: each(queue, kernel, H, a, b, W),
}


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def wide_accesses(kernel):
    return re.findall(r"\b(ld|st)\.global\S*\.v4\.", kernel.ptx)


def assert_streams(kernel, elements):
    """Each thread moves 16 bytes, and there are no more threads than that takes."""
    assert wide_accesses(kernel) == ["ld", "st"]
    assert (kernel.grid, kernel.block[1:]) == ((-(-elements // (4 * kernel.block[0])), 1, 1), (1, 1))


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_lone_launch_in_a_transposed_order_runs_along_memory(queue, device, k, name):
    a = ints(H, W)
    result = fused(queue, lambda a, out: LAUNCHES[name](queue, k[name], a, out), a=a, out=0 * a)
    np.testing.assert_array_equal(result.out, a + np.arange(H)[:, None])
    if device != "cpu":
        assert_streams(*result.report.kernels, a.size)


def test_a_transposed_order_does_not_infect_its_group(queue, device, k):
    def script(a, out):
        t = queue.empty_like(a)
        plane(queue, k["down_columns"], H, W, a, t)
        each(queue, k["bump"], a.size, t, out)

    a = ints(H, W)
    result = fused(queue, script, a=a, out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)
    np.testing.assert_array_equal(result.out, a + np.arange(H)[:, None] + 1)
    if device != "cpu":
        assert_streams(*result.report.kernels, a.size)


def test_a_lone_launch_is_coarsened(queue, device, k):
    a = ints(5001)
    result = fused(queue, lambda a, out: each(queue, k["bump"], a.size, a, out), a=a, out=0 * a)
    np.testing.assert_array_equal(result.out, a + 1)
    if device != "cpu":
        assert_streams(*result.report.kernels, a.size)


@pytest.mark.parametrize(("name", "fuse"), [("down_columns", False), ("transpose", True)])
def test_the_authors_shape_stays_with_fusion_off_or_where_no_order_suits(queue, device, k, name, fuse):
    a = ints(H, W)
    result = run(queue, lambda a, out: plane(queue, k[name], H, W, a, out), fuse, {"a": a, "out": 0 * a})
    expected = a.reshape(W, H).T if name == "transpose" else a + np.arange(H)[:, None]
    np.testing.assert_array_equal(result.out, expected)
    (kernel,) = result.report.kernels
    assert (kernel.grid, kernel.block) == ((5, 23, 1), (16, 4, 1))
    assert device == "cpu" or not wide_accesses(kernel)


@pytest.mark.parametrize(("n", "cells_in_a_thread"), [(4096, 4), (None, 1)])
def test_accesses_behind_an_unknown_guard_are_not_coarsened(k, n, cells_in_a_thread):
    a, b, c = (Address(Buffer(number), 0) for number in range(3))
    launches = (Launch(k["bump"], (32, 1, 1), (128, 1, 1), 0, (a, out, n)) for out in (b, c))
    (step,) = plan_of(Batch(tuple(launches))).steps
    (call,) = step.rivals[0]
    assert call.blocks * call.block_threads * cells_in_a_thread == 4096
