"""Guards that test the sign or the high bits of a bitwise operation."""

import numpy as np
import pytest

from harness import cuda, each, floats, fused, groups

SOURCE = """
KERNEL twice(const float* x, float* t, int n) { ID; if (i < n) t[i] = 2 * x[i]; }
KERNEL choose(const float* t, float* out, int seed, int n) {
    ID; if (i >= n) return;
    int a = START, b = seed - a, c = a - 50;
    ROUNDS
    if ((a ^ b ^ c) < 0) out[i] = t[i];
}
"""
ROUND = "{ int d = (a ^ b) | c, e = (a & c) ^ b, f = (b | a) & (c ^ d); a = d; b = e; c = f; }"


@pytest.mark.parametrize("start", ["i - 5", "i * i - 900"])
@pytest.mark.parametrize("rounds", [1, 13])
def test_logic_that_reuses_its_values_still_fuses(queue, start, rounds):
    program, n, seed = cuda(SOURCE.replace("START", start).replace("ROUNDS", ROUND * rounds)), 300, 7

    def script(x, out):
        t = queue.empty_like(x)
        each(queue, program["twice"], n, x, t)
        each(queue, program["choose"], n, t, out, seed)

    result = fused(queue, script, x=floats(n), out=np.zeros(n, np.float32))
    a = np.arange(n) - 5 if start == "i - 5" else np.arange(n) ** 2 - 900
    b, c = seed - a, a - 50
    for _ in range(rounds):
        d = (a ^ b) | c
        a, b, c = d, (a & c) ^ b, (b | a) & (c ^ d)
    assert groups(result) == [[0, 1]]
    assert np.array_equal(result.out, np.where((a ^ b ^ c) < 0, 2 * result.x, 0))


@pytest.mark.parametrize("limit", [16, 15, 1 << 31])
@pytest.mark.parametrize("guard", ["(x | y) < LIMIT", "!((x | y) > LIMIT - 1)"])
def test_one_guard_for_two_coordinates(queue, guard, limit):
    """A temporary stays out of memory only if it is certain which threads write it."""
    head = f"unsigned x = threadIdx.x - 2, y = blockIdx.x; int k = 32 * y + threadIdx.x; if ({guard})"
    program = cuda(f"""#define LIMIT {limit}u
    KERNEL make(const float* a, float* t) {{ {head} t[k] = 2 * a[k]; }}
    KERNEL use(const float* t, float* out) {{ {head} out[k] = t[k] + 1; }}""")

    def script(a, out):
        queue.launch(program["make"], 20, 32, a, t := queue.empty_like(a))
        queue.launch(program["use"], 20, 32, t, out)

    result = fused(queue, script, a=floats(640), out=np.zeros(640, np.float32))
    y, x = np.divmod(np.arange(640, dtype=np.uint32), 32)
    assert np.array_equal(result.out, np.where((x - 2 | y) < limit, 2 * result.a + 1, 0))
    assert bool(result.report.eliminated_bytes) == (limit != 15)
