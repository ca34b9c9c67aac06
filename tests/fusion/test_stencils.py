"""Producers are computed again where a stencil reads them. The CPU does not do that, so it checks only values."""

import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints, plane, reasons
from kfuse import Reason

SOURCE = """
KERNEL bump(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + 1; }
KERNEL seven(const int* u, int* v, int w, int h, int d) {
    XY;
    int z = blockIdx.z * blockDim.z + threadIdx.z, layer = w * h, at = z * layer + y * w + x;
    if (x >= w || y >= h || z >= d) return;
    bool inner = x > 0 && y > 0 && z > 0 && x < w - 1 && y < h - 1 && z < d - 1;
    v[at] = inner ? u[at - 1] + u[at + 1] + u[at - w] + u[at + w] + u[at - layer] + u[at + layer] - 6 * u[at] : u[at];
}
KERNEL slope(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i + 2] - 3 * a[i + 1] + a[i]; }
KERNEL clamped_line(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[max(i - 1, 0)] - 2 * a[min(i + 1, n - 1)]; }
KERNEL periodic_line(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i ? i - 1 : n - 1] - 2 * a[(i + 1) % n]; }

__device__ int clamp(int at, int size) { return at < 0 ? 0 : at >= size ? size - 1 : at; }
__device__ int wrap(int at, int size) { return (at + size) % size; }
#define CROSS(edge) \\
    if (x < w && y < h) b[y * w + x] = a[y * w + edge(x - 1, w)] + 2 * a[y * w + edge(x + 1, w)] \\
                                     + 3 * a[edge(y - 1, h) * w + x] + 4 * a[edge(y + 1, h) * w + x]
KERNEL clamped(const int* a, int* b, int w, int h) { XY; CROSS(clamp); }
KERNEL periodic(const int* a, int* b, int w, int h) { XY; CROSS(wrap); }
KERNEL clamped_flat(const int* a, int* b, int w, int h, int n) { ID; int x = i % w, y = i / w; CROSS(clamp); }
KERNEL periodic_flat(const int* a, int* b, int w, int h, int n) { ID; int x = i % w, y = i / w; CROSS(wrap); }
KERNEL box_across(const int* a, int* b, int w, int h) {
    XY;
    if (x >= w || y >= h) return;
    int sum = 0;
    for (int step = -2; step <= 2; step++) sum += a[y * w + clamp(x + step, w)];
    b[y * w + x] = sum;
}
KERNEL box_down(const int* a, int* b, int radius, int w, int h) {
    XY;
    if (x >= w || y >= h) return;
    int sum = 0;
    for (int step = -radius; step <= radius; step++) sum += a[clamp(y + step, h) * w + x];
    b[y * w + x] = sum;
}
"""

PADDING = {"clamped": "edge", "periodic": "wrap"}


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def pipeline(queue, device, a, *stages):
    """Hand `a` through `stage(source, target)`s, and insist on one kernel that stores only the last result."""

    def script(a, out):
        arrays = [a, *(queue.empty_like(a) for _ in stages[1:]), out]
        for stage, source, target in zip(stages, arrays, arrays[1:], strict=False):
            stage(source, target)

    result = fused(queue, script, a=a, out=0 * a)
    if device != "cpu":
        assert groups(result) == [list(range(len(stages)))]
        assert result.report.eliminated_bytes == (len(stages) - 1) * a.nbytes
        assert result.report.kernels[0].local_bytes == 0
    return result.out


def flat(queue, kernel, *args):
    return lambda source, target: each(queue, kernel, source.size, source, target, *args)


def tiled(queue, kernel, *args):
    return lambda source, target: plane(queue, kernel, *source.shape[::-1], source, target, *args)


def cross(a, edge):
    p = np.pad(a, 1, PADDING[edge])
    return p[1:-1, :-2] + 2 * p[1:-1, 2:] + 3 * p[:-2, 1:-1] + 4 * p[2:, 1:-1]


def test_a_seven_point_stencil_takes_in_its_producer_and_its_consumer(queue, device, k):
    def seven(u, v):
        queue.launch(k["seven"], (3, 3, 5), (8, 4, 2), u, v, 20, 11, 9)

    a = ints(9, 11, 20)
    out = pipeline(queue, device, a, flat(queue, k["bump"]), seven, flat(queue, k["bump"]))
    u, inner = a + 1, (slice(1, -1),) * 3
    u[inner] = (sum(np.roll(u, step, axis) for step in (-1, 1) for axis in range(3)) - 6 * u)[inner]
    np.testing.assert_array_equal(out, u + 1)


@pytest.mark.parametrize("edge", PADDING)
def test_three_stages_on_a_line(queue, device, k, edge):
    expected = a = ints(1003)
    for _ in range(3):
        p = np.pad(expected, 1, PADDING[edge])
        expected = p[:-2] - 2 * p[2:]
    np.testing.assert_array_equal(pipeline(queue, device, a, *[flat(queue, k[f"{edge}_line"])] * 3), expected)


@pytest.mark.parametrize("edge", PADDING)
def test_two_stages_on_a_plane(queue, device, k, edge):
    a = ints(23, 37)
    out = pipeline(queue, device, a, *[tiled(queue, k[edge])] * 2)
    np.testing.assert_array_equal(out, cross(cross(a, edge), edge))


@pytest.mark.parametrize("edge", PADDING)
def test_a_plane_decoded_from_a_flat_index(queue, device, k, edge):
    a = ints(23, 37)
    out = pipeline(queue, device, a, flat(queue, k["bump"]), flat(queue, k[f"{edge}_flat"], 37, 23))
    np.testing.assert_array_equal(out, cross(a + 1, edge))


def test_a_separable_filter_written_with_loops(queue, device, k):
    a = ints(26, 40)
    out = pipeline(queue, device, a, tiled(queue, k["box_across"]), tiled(queue, k["box_down"], 2))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, 2, "edge"), (5, 5))
    np.testing.assert_array_equal(out, windows.sum(axis=(2, 3)))


def test_stages_that_shrink(queue, device, k):
    def script(a, out):
        t, u = queue.empty(1004, "i4"), queue.empty(1002, "i4")
        for source, target in ((a, t), (t, u), (u, out)):
            each(queue, k["slope"], target.size, source, target)

    expected = a = ints(1006)
    for _ in range(3):
        expected = np.convolve(expected, [1, -3, 1], "valid")
    result = fused(queue, script, a=a, out=ints(1000))
    np.testing.assert_array_equal(result.out, expected)
    if device != "cpu":
        assert (groups(result), result.report.eliminated_bytes) == ([[0, 1, 2]], 4 * (1004 + 1002))


def test_a_producer_whose_input_the_stencil_overwrites_is_not_recomputed(queue, k):
    def script(a):
        t = queue.empty_like(a)
        plane(queue, k["periodic"], 37, 23, a, t)
        plane(queue, k["periodic"], 37, 23, t, a)

    a = ints(23, 37)
    result = fused(queue, script, a=a)
    assert groups(result) == [[0], [1]]
    assert reasons(result) in ([Reason.CROSS_THREAD_READ], [Reason.CROSS_THREAD_WRITE])
    np.testing.assert_array_equal(result.a, cross(cross(a, "periodic"), "periodic"))
