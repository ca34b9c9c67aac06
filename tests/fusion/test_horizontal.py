"""Independent launches share a kernel. The CPU runs them one by one, so it checks only values."""

import numpy as np
import pytest

from harness import cuda, each, fused, groups, ints
from kfuse.fusion.schedule import horizontal

SOURCE = """
KERNEL shift(int* a, int by, int n) { ID; if (i < n) a[i] += by; }
KERNEL negate(int* a, int n) { ID; if (i < n) a[i] = -a[i]; }
KERNEL sparse(int* a, int step, int n) { ID; if (i < n) a[i * step] += 1; }
KERNEL mirror(int* a) {
    __shared__ int held[64];
    ID;
    held[threadIdx.x] = a[i];
    __syncthreads();
    a[i] = held[63 - threadIdx.x];
}
#define EIGHT(p) double p##0, double p##1, double p##2, double p##3, double p##4, double p##5, double p##6, double p##7
#define FOUR(p, q, r, s) v = (((v * x + p) * x + q) * x + r) * x + s
#define HORNER(p) FOUR(p##0, p##1, p##2, p##3); FOUR(p##4, p##5, p##6, p##7)
KERNEL polynomial(double* out, EIGHT(a), EIGHT(b), EIGHT(c), EIGHT(d), int n) {
    ID;
    if (i >= n) return;
    double x = out[i], v = 0;
    HORNER(a); HORNER(b); HORNER(c); HORNER(d);
    out[i] = v;
}
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def shift_each(queue, k, count):
    """Launch one kernel on `count` arrays, each with a size and an argument of its own."""

    def script(**arrays):
        for by, array in enumerate(arrays.values()):
            each(queue, k["shift"], array.size, array, by)

    host = {f"a{by}": ints(40 + 31 * by, seed=by) for by in range(count)}
    result = fused(queue, script, **host)
    for by, (name, before) in enumerate(host.items()):
        np.testing.assert_array_equal(getattr(result, name), before + by)
    return result


def test_code_does_not_grow_with_the_number_of_launches(queue, device, k):
    few, many = shift_each(queue, k, 12), shift_each(queue, k, 60)
    if device != "cpu":
        assert (groups(few), groups(many)) == ([list(range(12))], [list(range(60))])
        short, long = (result.report.kernels[0].ptx for result in (few, many))
        assert long.count(".global") == short.count(".global")
        # LLVM unrolls the bisection that finds a block's launch: six lines for each doubling.
        assert long.count("\n") <= short.count("\n") + 2 * 6


def test_maps_and_block_kernels_run_side_by_side(queue, device, k):
    def script(a, b, c):
        each(queue, k["shift"], a.size, a, 9, block=256)
        queue.launch(k["mirror"], 3, 64, b)
        each(queue, k["negate"], c.size, c, block=32)

    a, b, c = ints(700), ints(3, 64), ints(5)
    result = fused(queue, script, a=a, b=b, c=c)
    for actual, expected in ((result.a, a + 9), (result.b, b[:, ::-1]), (result.c, -c)):
        np.testing.assert_array_equal(actual, expected)
    if device != "cpu":
        assert groups(result) == [[0, 1, 2]]


def test_independent_chains_fuse_both_ways(queue, device, k):
    def script(a):
        for row in range(10):
            each(queue, k["shift"], 300, a[row], row)
        for row in range(10):
            each(queue, k["negate"], 300, a[row])

    a = ints(10, 300)
    result = fused(queue, script, a=a)
    np.testing.assert_array_equal(result.a, -(a + np.arange(10)[:, None]))
    assert groups(result) == ([[row, 10 + row] for row in range(10)] if device == "cpu" else [list(range(20))])


@pytest.mark.usefixtures("plans_here")
def test_launches_are_split_where_their_code_differs_too_often(queue, device, k, monkeypatch):
    def script(**arrays):
        for step, array in enumerate(arrays.values(), start=2):
            each(queue, k["sparse"], 20, array, step)

    monkeypatch.setattr(horizontal, "_MOST_KINDS", 2)
    result = fused(queue, script, **{name: ints(200) for name in "abcdef"})
    if device != "cpu":
        assert groups(result) == [[0, 1], [2, 3], [4, 5]]


def test_launches_are_split_at_the_parameter_limit(queue, device, k):
    def script(x):
        for row, coefficients in enumerate(weights):
            each(queue, k["polynomial"], 20, x[row], *coefficients)

    rng = np.random.default_rng(0)
    weights, x = rng.random((150, 32)), rng.random((150, 20))
    assert 32_764 < weights.nbytes < 1.5 * 32_764
    result = fused(queue, script, x=x)
    np.testing.assert_allclose(result.x, [np.polyval(*each) for each in zip(weights, x, strict=True)])
    if device != "cpu":
        first, second = groups(result)
        assert first + second == list(range(150))
