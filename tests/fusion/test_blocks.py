"""Fusion into kernels whose threads work together. The CPU leaves them as written, so it checks only values."""

import re

import numpy as np
import pytest

from harness import cuda, each, floats, fused, groups, ints, reasons
from kfuse import Reason

SOURCE = """
template <class Combine> __device__ void fold_row(const float* row, float* out, int w, float v, Combine combine) {
    __shared__ float part[128];
    for (int x = threadIdx.x; x < w; x += 128) v = combine(v, row[x]);
    part[threadIdx.x] = v;
    for (int half = 64; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] = combine(part[threadIdx.x], part[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) out[blockIdx.x] = part[0];
}
KERNEL row_max(const float* a, float* top, int w) {
    fold_row(a + blockIdx.x * w, top, w, -3e38f, [](float p, float q) { return fmaxf(p, q); });
}
KERNEL row_sum(const float* a, float* sum, int w) {
    fold_row(a + blockIdx.x * w, sum, w, 0.f, [](float p, float q) { return p + q; });
}
KERNEL lift(const float* a, const float* top, float* e, int w, int n) { ID; if (i < n) e[i] = expf(a[i] - top[i / w]); }
KERNEL share(const float* e, const float* sum, float* p, int w, int n) { ID; if (i < n) p[i] = e[i] / sum[i / w]; }
KERNEL cube(const float* a, float* b, int n) { ID; if (i < n) b[i] = a[i] * a[i] * a[i]; }
KERNEL bump(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + 1; }
KERNEL warp_sums(const int* a, int* sums, int n) {
    ID;
    int v = i < n ? a[i] : 0;
    for (int lanes = 16; lanes; lanes >>= 1) v += __shfl_xor_sync(~0u, v, lanes);
    if (i % 32 == 0) sums[i / 32] = v;
}
KERNEL mirror(const int* a, int* b) {
    __shared__ int held[128];
    ID;
    held[threadIdx.x] = a[i];
    __syncthreads();
    b[i] = held[blockDim.x - 1 - threadIdx.x];
}
KERNEL pair_sums(const int* a, int* b) {
    ID;
    int v = a[blockIdx.x * 128 + (threadIdx.x + 40) % 128] + a[i];
    b[i] = v + __shfl_xor_sync(~0u, v, 1);
}
KERNEL mirror_page(const int* a, int* b) {
    __shared__ int page[4096];
    for (int x = threadIdx.x; x < 4096; x += blockDim.x) page[x] = a[blockIdx.x * 4096 + x];
    __syncthreads();
    for (int x = threadIdx.x; x < 4096; x += blockDim.x) b[blockIdx.x * 4096 + x] = page[4095 - x] + x;
}
KERNEL leaves_early(const int* a, int* b, int n) {
    __shared__ int held[128];
    ID;
    if (i >= n) return;
    held[threadIdx.x] = a[i];
    __syncthreads();
    b[i] = held[threadIdx.x] - held[0];
}
"""

RESERVED = 1024  # the assembler counts the shared memory that CUDA keeps for itself in each block


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def barriers(kernel):
    return len(re.findall(r"\bbar(?:rier)?(?:\.cta)?\.sync", kernel.ptx))


def mirrored(a, size=128):
    return a.reshape(-1, size)[:, ::-1].ravel()


def pair_sums(a):
    v = a + np.roll(a.reshape(-1, 128), -40, axis=1).ravel()
    return v + mirrored(v, 2)


def softmax(queue, k, rows, width):
    def script(a, out):
        top, total, e = queue.empty(rows, "f4"), queue.empty(rows, "f4"), queue.empty_like(a)
        queue.launch(k["row_max"], rows, 128, a, top, width)
        each(queue, k["lift"], a.size, a, top, e, width, block=256)
        queue.launch(k["row_sum"], rows, 128, e, total, width)
        each(queue, k["share"], a.size, e, total, out, width, block=256)

    a = floats(rows, width)
    result = fused(queue, script, a=a, out=0 * a)
    e = np.exp(a.astype(float))
    np.testing.assert_allclose(result.out, e / e.sum(axis=1, keepdims=True), rtol=1e-5)
    return result


@pytest.mark.parametrize("width", [50, 512, 1000])
def test_a_row_softmax_is_one_kernel(queue, device, k, width):
    result = softmax(queue, k, 70, width)
    if device != "cpu":
        assert groups(result) == [[0, 1, 2, 3]]
        assert result.report.eliminated_bytes == result.a.nbytes + 2 * 4 * 70
        assert result.report.kernels[0].local_bytes == 0


def test_a_flat_map_follows_long_rows(queue, device, k):
    def script(a, out):
        total, t = queue.empty(70, "f4"), queue.empty_like(a)
        queue.launch(k["row_sum"], 70, 128, a, total, 6000)
        each(queue, k["share"], a.size, a, total, t, 6000)
        each(queue, k["cube"], a.size, t, out)

    a = 1 + abs(floats(70, 6000))
    result = fused(queue, script, a=a, out=0 * a)
    np.testing.assert_allclose(result.out, (a / a.sum(axis=1, keepdims=True)) ** 3, rtol=1e-5)
    if device != "cpu":
        assert (groups(result), result.report.eliminated_bytes) == ([[0, 1, 2]], a.nbytes + 4 * 70)


def test_a_softmax_of_long_rows_is_one_kernel(queue, device, k):
    result = softmax(queue, k, 70, 6000)
    if device != "cpu":
        assert groups(result) == [[0, 1, 2, 3]]
        assert result.report.eliminated_bytes >= result.a.nbytes


def test_the_order_of_summation_is_kept(queue, device, k):
    def script(a, sums):
        t = queue.empty_like(a)
        each(queue, k["cube"], a.size, a, t, block=96)
        queue.launch(k["row_sum"], 9, 128, t, sums, 128 * 80)

    a = floats(9, 128 * 80)
    result = fused(queue, script, a=a, sums=floats(9))
    part = np.zeros((9, 128), np.float32)
    for step in np.split(a * a * a, 80, axis=1):
        part += step
    while part.shape[1] > 1:
        part = np.add(*np.split(part, 2, axis=1))
    np.testing.assert_array_equal(result.sums, part[:, 0])
    assert (result.sums != (a * a * a).sum(axis=1)).any()  # so another order would show
    if device != "cpu":
        assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)


def test_a_map_joins_warp_operations_without_a_barrier(queue, device, k):
    def script(a, out):
        t, sums = queue.empty_like(a), queue.empty_like(out)
        each(queue, k["bump"], a.size, a, t, block=100)
        each(queue, k["warp_sums"], a.size, t, sums)
        each(queue, k["bump"], out.size, sums, out)

    a = ints(1000)
    result = fused(queue, script, a=a, out=ints(32))
    np.testing.assert_array_equal(result.out, np.add.reduceat(a + 1, np.arange(0, 1000, 32)) + 1)
    if device != "cpu":
        (kernel,) = result.report.kernels
        assert (barriers(kernel), kernel.shared_bytes) == (0, 0)
        assert result.report.eliminated_bytes == a.nbytes + result.out.nbytes


def chain(queue, a, blocks, *stages):
    """Hand `a` through block kernels, each given with its threads."""

    def script(a, out):
        arrays = [a, *(queue.empty_like(a) for _ in stages[1:]), out]
        for (kernel, threads), source, target in zip(stages, arrays, arrays[1:], strict=False):
            queue.launch(kernel, blocks * 128 // threads, threads, source, target)

    return fused(queue, script, a=a, out=0 * a)


def test_block_kernels_that_hand_over_within_a_thread_get_no_new_barrier(queue, device, k):
    a = ints(5 * 128)
    result = chain(queue, a, 5, *[(k["mirror"], 128)] * 3)
    np.testing.assert_array_equal(result.out, mirrored(a))
    if device != "cpu":
        (kernel,) = result.report.kernels
        assert (barriers(kernel), result.report.eliminated_bytes) == (3, 2 * a.nbytes)


def test_a_temporary_that_crosses_threads_gets_a_barrier_and_shared_memory(queue, device, k):
    a = ints(5 * 128)
    result = chain(queue, a, 5, *[(k["pair_sums"], 128)] * 2)
    np.testing.assert_array_equal(result.out, pair_sums(pair_sums(a)))
    if device != "cpu":
        (kernel,) = result.report.kernels
        assert (barriers(kernel), result.report.eliminated_bytes) == (1, a.nbytes)
        assert kernel.shared_bytes in (4 * 128, 4 * 128 + RESERVED)
        assert kernel.ptx.count("st.global") == 1


def test_a_result_that_crosses_threads_gets_a_barrier_and_is_stored(queue, device, k):
    def script(a, kept, out):
        queue.launch(k["pair_sums"], 5, 128, a, kept)
        queue.launch(k["pair_sums"], 5, 128, kept, out)

    a = ints(5 * 128)
    result = fused(queue, script, a=a, kept=0 * a, out=0 * a)
    np.testing.assert_array_equal([result.kept, result.out], [pair_sums(a), pair_sums(pair_sums(a))])
    if device != "cpu":
        (kernel,) = result.report.kernels
        assert (barriers(kernel), result.report.eliminated_bytes) == (1, 0)


def test_members_take_turns_with_shared_memory(queue, device, k):
    a = ints(3 * 4096)
    result = chain(queue, a, 3, *[(k["mirror_page"], 128)] * 4)
    expected = a
    for _ in range(4):
        expected = mirrored(expected, 4096) + np.arange(a.size) % 4096
    np.testing.assert_array_equal(result.out, expected)
    if device != "cpu":
        (kernel,) = result.report.kernels
        assert kernel.shared_bytes in (4 * 4096, 4 * 4096 + RESERVED)
        assert result.report.eliminated_bytes == 3 * a.nbytes


def test_blocks_of_different_sizes_stay_apart(queue, device, k):
    a = ints(5 * 128)
    result = chain(queue, a, 5, (k["mirror"], 128), (k["mirror"], 64))
    np.testing.assert_array_equal(result.out, mirrored(mirrored(a), 64))
    assert groups(result) == [[0], [1]]
    assert reasons(result) == [Reason.SLOWER if device == "cpu" else Reason.BLOCK_KERNEL]


def test_a_dependence_between_blocks_is_refused_with_a_witness(queue, device, k):
    def script(a, total):
        sums = queue.empty(40, "f4")
        queue.launch(k["row_sum"], 40, 128, a, sums, 100)
        queue.launch(k["row_sum"], 1, 128, sums, total, 40)

    a = ints(40, 100).astype("f4")
    result = fused(queue, script, a=a, total=floats(1))
    assert (groups(result), result.total[0]) == ([[0], [1]], a.sum())
    if device != "cpu":
        assert reasons(result) == [Reason.CROSS_THREAD_READ]
        assert re.search(r"of row_sum reads .*, which .* of row_sum writes", result.report.refusals[0].detail)


@pytest.mark.parametrize(("n", "expected"), [(640, [[0, 1, 2]]), (600, [[0, 1], [2]])])
def test_a_member_whose_threads_leave_before_its_barrier_comes_last(queue, device, k, n, expected):
    def script(a, kept, out):
        t = queue.empty_like(a)
        each(queue, k["bump"], n, a, t)
        each(queue, k["leaves_early"], n, t, kept)
        queue.launch(k["mirror"], 5, 128, kept, out)

    a = ints(640)
    result = fused(queue, script, a=a, kept=0 * a, out=0 * a)
    np.testing.assert_array_equal(mirrored(result.out), (a - np.repeat(a[::128], 128)) * (np.arange(640) < n))
    if device != "cpu":
        assert groups(result) == expected
        assert reasons(result) == [Reason.EARLY_EXIT] * (len(expected) - 1)
