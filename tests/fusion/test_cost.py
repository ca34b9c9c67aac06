"""Legal fusions that would not pay, or would take too long to prove, are refused."""

import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints, reasons
from kfuse import Reason
from kfuse.fusion.isl import budgets

SOURCE = """
KERNEL bump(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + 1; }
__device__ uint4 step(uint4 v, uint4 c) { return {v.x * v.y + c.x, v.y * v.z + c.y, v.z * v.w + c.z, v.w * v.x + c.w}; }
KERNEL planes_up(const uint4* a, uint4* b, int first, int n) {
    ID;
    if (i >= n) return;
    uint4 v = a[i];
    #pragma unroll
    for (int p = 0; p < 40; p++) b[(first + p) * n + i] = v = step(v, {12345, 12345, 12345, 12345});
}
KERNEL planes_down(const uint4* planes, uint4* b, int first, int n) {
    ID;
    if (i >= n) return;
    uint4 v = b[i];
    #pragma unroll
    for (int p = 39; p >= 0; p--) v = step(v, planes[(first + p) * n + i]);
    b[i] = v;
}
KERNEL churn(const int* a, int* b, int rounds, int n) {
    ID;
    if (i >= n) return;
    unsigned v = a[i];
    for (int r = 0; r < rounds; r++) v = v * v + 12345;
    b[i] = v;
}
KERNEL far_apart(const int* a, int* b, int gap, int n) {
    ID;
    if (i < n) b[i] = a[i] + a[i + gap] + a[i + 2 * gap] + a[i + 3 * gap] + a[i + 4 * gap] + a[i + 5 * gap];
}
KERNEL total(const int* a, int* sum, int n) {
    int v = 0;
    for (int x = threadIdx.x; x < n; x += 32) v += a[x];
    for (int lanes = 16; lanes; lanes >>= 1) v += __shfl_down_sync(~0u, v, lanes);
    if (threadIdx.x == 0) *sum = v;
}
KERNEL tally(const int* a, int* b, int n) {
    ID;
    if (i >= n) return;
    int seen[64] = {};
    for (int s = 0; s < 8; s++) seen[(a[i] >> s) & 63]++;
    b[i] = seen[a[i] & 63];
}
KERNEL shuffled(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[(i % 37 * 41 + i / 37 * 29) % n]; }
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def churned(a, rounds):
    for _ in range(rounds):
        a = a * a + 12345
    return a


def after_bump(queue, k, name, a):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["bump"], a.size, a, t)
        each(queue, k[name], a.size, t, out)

    return fused(queue, script, a=a - 1, out=0 * a)


def test_a_group_that_would_spill_is_split(queue, device, k):
    """All planes are made before the first is used, and they need more registers than a thread has."""

    def script(a, out):
        planes = queue.empty((80, *a.shape), a.dtype)
        each(queue, k["planes_up"], len(a), a, planes, 0)
        each(queue, k["planes_up"], len(a), planes[39], planes, 40)
        each(queue, k["planes_down"], len(a), planes, out, 40)
        each(queue, k["planes_down"], len(a), planes, out, 0)

    a = ints(50, 4)
    result = fused(queue, script, a=a, out=0 * a)
    planes, expected = [a], 0 * a
    for _ in range(80):
        planes.append(planes[-1] * np.roll(planes[-1], -1, axis=1) + 12345)
    for each_plane in planes[:0:-1]:
        expected = expected * np.roll(expected, -1, axis=1) + each_plane
    np.testing.assert_array_equal(result.out, expected)
    if device != "cpu":
        assert (groups(result), reasons(result)) == ([[0, 1], [2, 3]], [Reason.SPILLS])
        assert [kernel.local_bytes for kernel in result.report.kernels] == [0, 0]


@pytest.mark.parametrize(("rounds", "pays"), [(1, True), (4000, False)])
def test_a_producer_is_recomputed_only_if_it_is_cheap(queue, device, k, rounds, pays):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["churn"], a.size, a, t, rounds)
        each(queue, k["far_apart"], out.size, t, out, 16)

    a = ints(2080)
    result = fused(queue, script, a=a, out=ints(2000))
    t = churned(a, rounds)
    np.testing.assert_array_equal(result.out, sum(t[start : start + 2000] for start in range(0, 96, 16)))
    if device != "cpu":
        assert (groups(result), reasons(result)) == (([[0, 1]], []) if pays else ([[0], [1]], [Reason.SLOWER]))


def test_a_wide_map_is_not_squeezed_into_one_warp(queue, k):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["churn"], a.size, a, t, 50)
        queue.launch(k["total"], 1, 32, t, out, a.size)

    a = ints(100_000)
    result = fused(queue, script, a=a, out=ints(1))
    assert (groups(result), reasons(result)) == ([[0], [1]], [Reason.SLOWER])
    assert result.out[0] == churned(a, 50).sum(dtype=np.int32)


def test_the_report_shows_local_memory(queue, device, k):
    a = ints(500)
    result = after_bump(queue, k, "tally", a)
    np.testing.assert_array_equal(result.out, sum((a >> s) & 63 == a & 63 for s in range(8)))
    (kernel,) = result.report.kernels  # an author's own array is no spill
    assert result.report.to_dict()["kernels"][0]["local_bytes"] == kernel.local_bytes
    if device == "cpu":
        assert kernel.local_bytes is None
    else:
        assert kernel.local_bytes >= 4 * 64
        assert "local" in str(result.report)
        assert str(kernel.local_bytes) in str(result.report)


def test_a_shuffle_is_not_inverted(queue, device, k):
    """isl would take far longer over that than its count of steps suggests, so the producer is recomputed."""
    a, i = ints(1009), np.arange(1009)
    result = after_bump(queue, k, "shuffled", a)
    assert groups(result) == ([[0], [1]] if device == "cpu" else [[0, 1]])
    np.testing.assert_array_equal(result.out, a[(i % 37 * 41 + i // 37 * 29) % a.size])


@pytest.mark.timeout(60)
def test_a_question_with_long_numbers_is_stopped_by_the_watchdog(queue):
    """To invert such an index, isl can spend over a minute on 100,000 operations."""
    k = cuda(f"{SOURCE}KERNEL jump(const int* a, int* b, int n) {{ ID; if (i < n) b[i] = a[(i * 2059 + 1009) % n]; }}")
    a, i = ints(10_007), np.arange(10_007)
    result = after_bump(queue, k, "jump", a)
    assert Reason.INTERNAL_ERROR not in reasons(result)
    np.testing.assert_array_equal(result.out, a[(i * 2059 + 1009) % a.size])


@pytest.mark.parametrize("steps", [300, 3000])
@pytest.mark.usefixtures("plans_here")
def test_a_proof_that_runs_out_of_budget_is_a_refusal(monkeypatch, queue, steps):
    k = cuda(f"{SOURCE}// {steps}")  # kernels of its own, since refusals are remembered
    monkeypatch.setattr(budgets, "OPERATION_BUDGET", steps)
    a, i = ints(1009), np.arange(1009)
    result = after_bump(queue, k, "shuffled", a)
    assert (groups(result), reasons(result)) == ([[0], [1]], [Reason.BUDGET])
    np.testing.assert_array_equal(result.out, a[(i % 37 * 41 + i // 37 * 29) % a.size])


@pytest.mark.parametrize(
    ("step", "rounds"),
    [("at % 7 * 131 + at % 11 * 71 + at % 13 * 37", 1), ("at % 37 * 41 + at / 37 * 29", 2), ("at % 37 + at % 11", 6)],
)
def test_a_hash_of_remainders_is_an_unknown_index(queue, step, rounds):
    """isl's numbers grow so long on these that its budget does not stop it in time."""
    body = f"at = ({step}) % n;" * rounds
    k = cuda(
        f"{SOURCE}KERNEL hashed(const int* a, int* b, int n) {{ ID; int at = i; {body} if (i < n) b[i] = a[at]; }}"
    )
    result = after_bump(queue, k, "hashed", ints(1009))
    assert (groups(result), reasons(result)) == ([[0], [1]], [Reason.UNKNOWN_INDEX])
