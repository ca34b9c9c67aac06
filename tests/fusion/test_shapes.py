"""Maps of different rank and shape over the same data become one kernel, with nothing in memory between them."""

import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints, plane, reasons
from kfuse import Reason

SOURCE = """
struct Sample { int low, high, tag; };
KERNEL bump(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + 1; }
KERNEL by_rows(const int* a, int* b, int w, int h) { XY; if (y < h && x < w) b[x + w * y] = a[x + w * y] * y; }
KERNEL by_layers(const int* a, int* b, int w, int h, int d) {
    XY;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (x >= w || y >= h || z >= d) return;
    size_t at = ((size_t)z * h + y) * w + x;
    b[at] = a[at] * z - x;
}
KERNEL decoded(const int* a, int* b, int w, int h, int n) {
    ID;
    int x = i % w, y = i / w % h, z = i / (w * h);
    if (i < n) b[(z * h + y) * w + x] = a[i] * z - x;
}
KERNEL channels_last(const int* a, int* b, int channels, int area, int n) {
    ID;
    if (i < n) b[(i / (channels * area) * area + i % area) * channels + i / area % channels] = a[i];
}
KERNEL window(const int* a, int* b, int row, int w, int h) { XY; if (x < w && y < h) b[y * w + x] = a[y * row + x]; }
KERNEL pack(const int* a, Sample* s, int n) { ID; if (i < n) s[i] = Sample{a[i] - 3, 2 * a[i], i}; }
KERNEL unpack(const Sample* s, int* b, int n) { ID; if (i < n) b[i] = s[i].high - s[i].low + s[i].tag; }
KERNEL swap2(const int2* a, int2* b, int n) { ID; if (i < n) b[i] = make_int2(a[i].y, a[i].x); }
KERNEL swap3(const int3* a, int3* b, int n) { ID; if (i < n) b[i] = make_int3(a[i].z, a[i].y, a[i].x); }
KERNEL swap4(const int4* a, int4* b, int n) { ID; if (i < n) { int4 v = a[i]; b[i] = make_int4(v.w, v.z, v.y, v.x); } }
KERNEL walked(const int* a, int* b, int n) {
    ID;
    const int *from = a + 5 * i, *end = a + min(5 * i + 5, n);
    for (int* to = b + 5 * i; from < end;) *to++ = 3 * *from++;
}
KERNEL unrolled_stride(const int* a, int* b, int n) {
    #pragma unroll 4
    for (ID; i < n; i += blockDim.x * gridDim.x) b[i] = 3 * a[i];
}
KERNEL unrolled_fully(const int* a, int* b, int n) {
    int i = blockIdx.x * blockDim.x * 5 + threadIdx.x;
    #pragma unroll
    for (int k = 0; k < 5; k++, i += blockDim.x) if (i < n) b[i] = 3 * a[i];
}
KERNEL row_by_row(const int* a, int* b, int w, int n) {
    ID;
    if (i < n) for (int x = 0; x < w; x++) b[i * w + x] = 3 * a[i * w + x];
}
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def between_flat_kernels(queue, k, a, middle):
    """Return what `middle(t, u)` makes of `a`, and insist that both of its arrays are eliminated."""

    def script(a, out):
        t, u = queue.empty_like(a), queue.empty_like(a)
        each(queue, k["bump"], a.size, a, t)
        middle(t, u)
        each(queue, k["bump"], a.size, u, out, block=64)

    result = fused(queue, script, a=a - 1, out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1, 2]], 2 * a.nbytes)
    return result.out - 1


def test_a_plane_between_flat_kernels(queue, k):
    a = ints(19, 45)
    out = between_flat_kernels(queue, k, a, lambda t, u: plane(queue, k["by_rows"], 45, 19, t, u))
    np.testing.assert_array_equal(out, a * np.arange(19)[:, None])


def test_a_volume_between_flat_kernels(queue, k):
    a = ints(7, 10, 21)
    out = between_flat_kernels(
        queue, k, a, lambda t, u: queue.launch(k["by_layers"], (3, 3, 4), (8, 4, 2), t, u, 21, 10, 7)
    )
    z, _, x = np.indices(a.shape)
    np.testing.assert_array_equal(out, a * z - x)


def test_coordinates_decoded_by_division(queue, k):
    a = ints(7, 10, 21)
    out = between_flat_kernels(queue, k, a, lambda t, u: each(queue, k["decoded"], a.size, t, u, 21, 10))
    z, _, x = np.indices(a.shape)
    np.testing.assert_array_equal(out, a * z - x)


def test_a_permutation_by_division(queue, k):
    a = ints(4, 3, 50)
    out = between_flat_kernels(queue, k, a, lambda t, u: each(queue, k["channels_last"], a.size, t, u, 3, 50))
    np.testing.assert_array_equal(out.ravel(), a.transpose(0, 2, 1).ravel())


@pytest.mark.parametrize("lanes", [2, 3, 4])
def test_vector_types_meet_scalars(queue, k, lanes):
    a = ints(333, lanes)
    out = between_flat_kernels(queue, k, a, lambda t, u: each(queue, k[f"swap{lanes}"], 333, t, u))
    np.testing.assert_array_equal(out, a[:, ::-1])


@pytest.mark.parametrize(("name", "blocks"), [("walked", 7), ("unrolled_stride", 3), ("unrolled_fully", 7)])
def test_walked_pointers_and_unrolled_loops(queue, k, name, blocks):
    a = ints(2003)
    out = between_flat_kernels(queue, k, a, lambda t, u: queue.launch(k[name], blocks, 64, t, u, a.size))
    np.testing.assert_array_equal(out, 3 * a)


@pytest.mark.parametrize("width", [3, 103])
def test_a_loop_that_the_compiler_unrolls_unasked(queue, k, width):
    a = ints(70, width)
    out = between_flat_kernels(queue, k, a, lambda t, u: each(queue, k["row_by_row"], 70, t, u, width))
    np.testing.assert_array_equal(out, 3 * a)


def test_an_array_of_structs_stays_in_registers(queue, k):
    def script(a, out):
        samples = queue.empty(a.size, [("low", "i4"), ("high", "i4"), ("tag", "i4")])
        each(queue, k["pack"], a.size, a, samples)
        each(queue, k["unpack"], a.size, samples, out, block=96)

    a = ints(1001)
    result = fused(queue, script, a=a, out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], 12 * a.size)
    assert not result.report.kernels[0].local_bytes
    np.testing.assert_array_equal(result.out, a + 3 + np.arange(a.size))


def test_a_view_at_an_offset_into_a_temporary(queue, k):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["bump"], a.size, a, t)
        each(queue, k["bump"], out.size, t[37:], out)

    a = ints(1000)
    result = fused(queue, script, a=a, out=ints(900))
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)
    np.testing.assert_array_equal(result.out, a[37:937] + 2)


def test_a_window_into_a_flat_temporary(queue, k):
    def script(a, out):
        t = queue.empty(a.size, a.dtype)
        each(queue, k["bump"], a.size, a, t)
        plane(queue, k["window"], 30, 11, t[2 * 41 + 5 :], out, 41)

    a = ints(17, 41)
    result = fused(queue, script, a=a, out=ints(11, 30))
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)
    np.testing.assert_array_equal(result.out, a[2:13, 5:35] + 1)


def test_views_that_shift_back_into_the_input_stay_apart(queue, k):
    def script(a):
        t = queue.empty_like(a)
        each(queue, k["bump"], a.size, a, t)
        each(queue, k["bump"], a.size - 1, t, a[1:])

    a = ints(1000)
    result = fused(queue, script, a=a)
    assert groups(result) == [[0], [1]]
    assert reasons(result) in ([Reason.CROSS_THREAD_READ], [Reason.CROSS_THREAD_WRITE])
    np.testing.assert_array_equal(result.a, np.r_[a[0], a[:-1] + 2])


@pytest.mark.parametrize("width", [32, 48])
def test_an_index_decoded_by_shifts_when_the_width_is_a_power_of_two(queue, width):
    program = cuda("""
    KERNEL crop(const float* x, float* out, int pitch, unsigned width, int n) {
        ID;
        bool is_power = __popc(width) == 1;
        unsigned row = is_power ? i >> 31 - __clz(width) : i / width;
        unsigned column = i - (is_power ? row << __ffs(width) - 1 : row * width);
        if (i < n) out[i] = x[row * pitch + column];
    }
    KERNEL paste(const float* t, float* x, int pitch, unsigned width, int n) {
        ID;
        if (i < n) x[i / width * pitch + i % width] = 2 * t[i];
    }""")

    def script(x):
        t = queue.empty(20 * width, np.float32)
        each(queue, program["crop"], t.size, x, t, 50, width)
        each(queue, program["paste"], t.size, t, x, 50, width)

    assert groups(fused(queue, script, x=np.arange(1000, dtype=np.float32))) == [[0, 1]]
