"""A final reduction of one block is repeated in each block of its reader. The CPU does not do that."""

import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, each, floats, fused, gpu_fixture, groups
from kfuse.backends.device import Stream
from kfuse.fusion.schedule import prologues

N, BLOCKS, THREADS = 5000, 12, 64
SOURCE = """
__device__ float sum(float value) {
    __shared__ float cache[1024];
    cache[threadIdx.x] = value;
    for (int half = blockDim.x / 2; __syncthreads(), half; half /= 2)
        if (threadIdx.x < half) cache[threadIdx.x] += cache[threadIdx.x + half];
    return cache[0];
}
__device__ float total(const float* parts, int count) {
    float value = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) value += parts[i];
    return sum(value);
}
#define FINAL(...) float value = total(parts, count); if (threadIdx.x == 0) { __VA_ARGS__; }
KERNEL squares(const float* x, float* parts, int n) {
    ID;
    float value = 0;
    for (; i < n; i += gridDim.x * blockDim.x) value += x[i] * x[i];
    value = sum(value);
    if (threadIdx.x == 0) parts[blockIdx.x] = value;
}
KERNEL finish(float* parts, float* out, int count) { FINAL(*out = value) }
KERNEL ratio(float* by, float* old, const float* now) { *by = *old / *now; *old = *now; }
KERNEL scale(float* x, const float* by, int n) { ID; if (i < n) x[i] = x[i] * *by + 1; }
KERNEL shift(const float* x, float* y, const float* by, int n) { ID; if (i < n) y[i] = x[n - 1 - i] - *by; }
KERNEL smooth(const float* x, float* y, const float* by, int n) { ID; if (i < n) y[i] = x[i] + x[i / 2] - *by; }
KERNEL one(float* at) { *at = 1; }

KERNEL counting(float* parts, float* out, int count) { FINAL(atomicAdd(out, value)) }
KERNEL printing(float* parts, float* out, int count) { FINAL(*out = value; if (value < 0) printf("negative")) }
KERNEL sometimes(float* parts, float* out, int count) { FINAL(if (value > 0) *out = value) }
KERNEL far_apart(float* parts, float* out, int count) { FINAL(out[0] = out[99] = value) }
KERNEL unordered(float* parts, float* out, int count) {
    __shared__ float value;
    if (threadIdx.x == 0) value = 0;
    __syncthreads();
    if (threadIdx.x < count) atomicAdd(&value, parts[threadIdx.x] > 0);
    __syncthreads();
    if (threadIdx.x == 0) *out = value;
}
KERNEL keeping(float* x, const float* by, int n) { ID; if (i < n) x[i] = *by + ((size_t)by & 3); }
KERNEL optional(float* parts, float* out, int count) { FINAL(if (out) *out = value) }
KERNEL comparing(float* x, const float* by, const float* other, int n) { ID; if (i < n) x[i] *= *by * (other < by); }
KERNEL leaving(float* x, const float* by, int n) { ID; if (i >= n) return; __syncthreads(); x[i] *= *by; }
KERNEL sampling(const float* x, float* parts) {
    ID;
    __shared__ float cache[40];
    if (threadIdx.x >= 40) return;
    cache[threadIdx.x] = x[i];
    __syncthreads();
    if (threadIdx.x == 0) parts[blockIdx.x] = cache[1] + cache[39];
}
KERNEL updating(float* x, float* by, int n) { ID; if (i < n) x[i] *= *by; if (i == 0) by[1] = 2; }
KERNEL looking_up(float* x, const float* by, int n) { ID; if (i < n) x[i] = by[x[i] > 0]; }
KERNEL by_blocks(float* x, const float* by, int n) {
    ID;
    float all = sum(i < n ? x[i] : 0);
    if (i < n) x[i] += all / *by;
}
"""
NOT_REPEATED = "; the reduction is not repeated in each block of its reader: "


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


device = gpu_fixture()


def arrays(n=N):
    return {"x": floats(n), "parts": floats(BLOCKS), "s": 1 + floats(128) ** 2}


def norm(queue, k, x, parts, out, final="finish"):
    queue.launch(k["squares"], BLOCKS, THREADS, x, parts, x.size)
    queue.launch(k[final], 1, THREADS, parts, out, BLOCKS)


def solving(queue, k, steps):
    """Each step updates a scalar in place, and overwrites the partial sums that the step before still reads."""

    def script(x, parts, s):
        for _ in range(steps):
            norm(queue, k, x, parts, s[0:1])
            queue.launch(k["ratio"], 1, 1, s[1:2], s[2:3], s[0:1])
            each(queue, k["scale"], x.size, x, s[1:2])

    return script


def why_not(result):
    (detail,) = {each.detail.partition(NOT_REPEATED)[2] for each in result.report.refusals} - {""}
    return detail


def test_a_sum_needs_no_launch_of_its_own_and_no_scratch(queue, k):
    def script(x, parts, s):
        norm(queue, k, x, parts, s)
        each(queue, k["scale"], N, x, s)

    result = fused(queue, script, **arrays())
    assert (groups(result), result.report.scratch_bytes) == ([[0], [1, 2]], 0)


def test_a_solver_takes_one_kernel_for_each_sum(queue, k):
    result = fused(queue, solving(queue, k, 4), **arrays())
    assert groups(result) == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, 15]]
    assert 0 < result.report.scratch_bytes < 1024


@pytest.mark.usefixtures("plans_here")
@pytest.mark.parametrize("reader", ["scale", "by_blocks"])
def test_a_block_takes_several_of_its_readers_blocks(queue, monkeypatch, reader):
    device = queue._scheduler.device
    monkeypatch.setattr(device, "target", replace(device.target, multiprocessors=1))
    monkeypatch.setattr(prologues, "_WAVES", (1,))
    k, n = cuda(f"{SOURCE}// few blocks"), 30_011  # new kernels have no plans yet

    def script(x, parts, s):
        norm(queue, k, x, parts, s)
        each(queue, k[reader], n, x, s, block=THREADS)

    last = fused(queue, script, **arrays(n)).report.kernels[-1]
    assert last.members == (1, 2)
    assert last.grid[0] <= 32


def test_a_later_reader_finds_the_sum_in_memory(queue, k):
    def script(x, y, parts, s):
        norm(queue, k, x, parts, s)
        each(queue, k["scale"], N, x, s)
        each(queue, k["smooth"], N, x, y, s)

    assert groups(fused(queue, script, **arrays(), y=floats(N, seed=1))) == [[0], [1, 2], [3]]


@pytest.mark.parametrize(
    ("final", "reader", "why"),
    [
        ("counting", "scale", "counting has an atomic"),
        ("unordered", "scale", "unordered has an atomic"),
        ("printing", "scale", "printing can print or abort"),
        ("sometimes", "scale", "which elements of out are used depends on data"),
        ("far_apart", "scale", r"more than \d+ bytes of out are in use"),
        ("finish", "keeping", "keeping has a pointer that cannot be followed"),
        ("optional", "scale", "optional compares an address that would change"),
        ("finish", "leaving", "some threads of leaving may leave before a barrier"),
        ("finish", "updating", "its reader writes out too"),
        ("finish", "looking_up", r"more than \d+ bytes of out are in use"),
    ],
)
def test_a_refusal_says_why(queue, k, final, reader, why):
    def script(x, parts, s):
        norm(queue, k, x, parts, s, final)
        each(queue, k[reader], N, x, s, block=THREADS)

    result = fused(queue, script, **arrays())
    assert len(result.report.kernels) == 3
    assert re.search(why, why_not(result))


def test_an_address_that_is_compared_stays_in_place(queue, k):
    def script(x, parts, s):
        norm(queue, k, x, parts, s[100:])
        each(queue, k["comparing"], N, x, s[100:], s)

    assert why_not(fused(queue, script, **arrays())) == "comparing compares an address that would change"


def test_a_reader_with_other_blocks_is_refused(queue, k):
    def script(x, parts, s):
        norm(queue, k, x, parts, s)
        each(queue, k["by_blocks"], N, x, s, block=2 * THREADS)

    assert why_not(fused(queue, script, **arrays())) == f"its reader's blocks do not have {THREADS} threads"


def test_a_long_reduction_is_not_repeated(queue, k):
    def script(x, parts, s):
        queue.launch(k["finish"], 1, THREADS, parts, s, parts.size)
        each(queue, k["scale"], N, x, s)

    assert "longer" in why_not(fused(queue, script, **arrays() | {"parts": floats(50_000)}))


def test_partial_sums_that_the_reader_overwrites_only_in_part_stay_in_place(queue, k):
    def script(x, parts, s):
        norm(queue, k, x, parts, s)
        each(queue, k["scale"], N, x, s)
        queue.launch(k["squares"], BLOCKS - 1, THREADS, x, parts, N)

    assert why_not(fused(queue, script, **arrays())) == "its reader overwrites parts, which is no temporary"


def test_a_scalar_that_nothing_can_copy_is_not_updated_in_each_block(queue, k):
    def script(x, parts, s):
        queue.launch(k["finish"], 1, THREADS, parts, s[0:1], BLOCKS)
        queue.launch(k["ratio"], 1, 1, s[1:2], s[2:3], s[0:1])
        each(queue, k["scale"], N, x, s[1:2])

    assert "no kernel can copy" in why_not(fused(queue, script, **arrays()))


def test_a_scalar_is_not_copied_by_the_kernel_that_writes_it(queue, k):
    def script(x, parts, s):
        each(queue, k["updating"], N, x, s[1:3])
        solving(queue, k, 1)(x, parts, s)

    assert why_not(fused(queue, script, **arrays())) == "it updates out, which the kernel before it writes too"


def test_no_barrier_follows_a_kernel_that_copies_a_scalar(queue, k):
    """On a GPU, threads that leave before a barrier count as arrived only if they exit."""

    def script(x, parts, s):
        queue.launch(k["sampling"], BLOCKS, THREADS, x, parts)
        queue.launch(k["finish"], 1, THREADS, parts, s[0:1], BLOCKS)
        queue.launch(k["ratio"], 1, 1, s[1:2], s[2:3], s[0:1])
        each(queue, k["scale"], N, x, s[1:2])

    result = fused(queue, script, **arrays())
    assert groups(result) == [[0], [1, 2, 3]]
    assert result.report.kernels[0].ptx.count("bar.sync") == 1


def test_without_scratch_a_solver_runs_as_written(queue, k, monkeypatch):
    monkeypatch.setattr(Stream, "borrow_scratch", lambda *_: False)
    assert len(fused(queue, solving(queue, k, 2), **arrays()).report.kernels) == 8


def test_replays_of_a_solver(queue, k):
    host = arrays()
    wanted, on_device = fused(queue, solving(queue, k, 6), **host), [*map(queue.array, host.values())]
    with queue.record() as graph:
        solving(queue, k, 2)(*on_device)
    graph.replay(3)
    assert len(graph.report.kernels) == 3
    for name, array in zip(host, on_device, strict=True):
        assert_array_equal(array.numpy(), getattr(wanted, name))


def test_verifying_lets_a_solver_pass(device, k, monkeypatch):
    monkeypatch.setenv("KFUSE_VERIFY", "1")
    queue = kfuse.Queue(device)
    assert len(fused(queue, solving(queue, k, 2), **arrays()).report.kernels) == 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_solvers_keep_their_bits(queue, k, seed):
    """Few scalars and arrays, so that the steps meet in every way."""

    def script(x, y, parts, more, s):
        rng = np.random.default_rng(seed)
        for _ in range(4):
            vectors, (a, b, c) = [(x, y), (y, x)][rng.integers(2)], (s[at : at + 1] for at in rng.permutation(4)[:3])
            norm(queue, k, vectors[0], (parts, more)[rng.integers(2)], a)
            if rng.integers(2):
                queue.launch(k["ratio"], 1, 1, b, c, a)
            if not rng.integers(4):
                queue.launch(k["one"], 1, 1, (a, b, c)[rng.integers(3)])
            for reader in rng.choice(["scale", "shift", "by_blocks"], rng.integers(1, 3)):
                used = vectors if reader == "shift" else vectors[:1]
                each(queue, k[reader], 700, *used, (a, b, c)[rng.integers(3)], block=THREADS)

    fused(queue, script, **arrays(700), y=floats(700, seed=1), more=floats(BLOCKS))
