"""Kernels that aim at the corners of the proofs behind element-wise fusion."""

import numpy as np
import pytest

from fusion.producers import INDEX, N, X, check_fused, kernel, then_increment


@pytest.mark.parametrize(
    "body",
    [
        "for (unsigned j = i; j < n; j += threads) y[j] = x[j];",
        "for (size_t j = i; j < n; j += threads) y[j] = x[j];",
        "for (int j = n - 1 - i; j >= 0; j -= threads) y[j] = x[j];",
        "int c = (n + threads - 1) / threads; for (int j = i * c; j < min(n, i * c + c); j++) y[j] = x[j];",
        "for (int *p = x + i, *q = y + i; p < x + n; p += threads, q += threads) *q = *p;",
    ],
    ids=["unsigned", "size_t", "downwards", "chunks", "pointers"],
)
def test_a_loop_becomes_points(queue, body):
    check_fused(*then_increment(queue, kernel(body), blocks=3, block=32), X + 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = x[(i ^ 0x155) & 511];", X[(INDEX ^ 0x155) & 511]),
        ("y[i] = x[(signed char)i + 128];", X[INDEX.astype(np.int8).astype(int) + 128]),
        ("y[i] = x[(i - 500) / -3 + 200];", X[np.trunc((INDEX - 500) / -3).astype(int) + 200]),
        ("y[i] = unsigned(i - 1) < 5u ? x[i - 1] : 9;", np.where((INDEX >= 1) & (INDEX < 6), np.roll(X, 1), 9)),
        ("int a[8]; for (int k = 0; k < 8; k++) a[k] = x[i] * k; y[i] = a[x[i] & 7];", X * (X & 7)),
        ("if (x == y) y[i] = 1; else y[i] = x[i];", X),
    ],
    ids=["masks", "narrowing", "negative-division", "range-check", "local-array", "pointer-comparison"],
)
def test_integers_keep_their_meaning(queue, body, expected):
    check_fused(*then_increment(queue, kernel(f"if (i < n) {{ {body} }}")), expected + 1)


def test_a_second_counter_wraps(queue):
    step = 0x9E3779B97F4A7C15
    body = "size_t h = i * c; for (int j = i; j < n; j += threads, h += threads * c) y[j] = h >> 40;"
    expected = np.array([j * step % 2**64 >> 40 for j in range(N)])
    check_fused(*then_increment(queue, kernel(body, ", size_t c"), step, blocks=1), expected + 1)


def test_a_null_pointer_is_part_of_the_plan(queue):
    optional = kernel("if (i < n) y[i] = x[i] + (bias ? bias[i] : 7);", ", int* bias")
    check_fused(*then_increment(queue, optional, None), X + 8)
    check_fused(*then_increment(queue, optional, queue.array(X)), 2 * X + 1)


def test_a_store_through_the_distance_between_two_arrays_is_seen(queue):
    result, report = then_increment(queue, kernel("if (i < n) x[i + (y - x)] = x[i];"))
    np.testing.assert_array_equal(result, X + 1)
    assert len(report.kernels) == 2
