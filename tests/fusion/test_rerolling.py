import pytest

import kfuse
from harness import cuda, floats
from kfuse.fusion.analysis.footprint import analyze
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.rerolling import reroll
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.isl import sets
from kfuse.ir.printer import print_module

GRID, BLOCK, SIZE = 3, 32, 4096

SOURCE = """
#define LOOP(name) KERNEL name(const float* a, float* b, int n)
#define UNROLLED _Pragma("unroll 4") for
#define ROLLED _Pragma("unroll 1") for
#define STEP(i) b[i] = a[i] * 3 + (i)

LOOP(grid_stride) { ID; UNROLLED (; i < n; i += blockDim.x * gridDim.x) STEP(i); }
LOOP(fixed_stride) { ID; UNROLLED (; i < n; i += 96) STEP(i); }
LOOP(downwards) { ID; UNROLLED (i = n - 1 - i; i >= 0; i -= 96) STEP(i); }
LOOP(block_stride) { UNROLLED (int k = threadIdx.x; k < n; k += 32) STEP(blockIdx.x * n + k); }
LOOP(nested) {
    ROLLED (int row = blockIdx.x; row < 7; row += gridDim.x)
        UNROLLED (int k = threadIdx.x; k < n / 2; k += 32) b[row * (n / 2) + k] = a[k] + row;
}
LOOP(sums) {
    ID; float sum = 0, squares = 0;
    UNROLLED (int k = i; k < n; k += 96) { sum += a[k]; squares += a[k] * a[k]; }
    b[i] = sum - squares;
}
LOOP(squared) { ID; UNROLLED (; i < n; i += 96) b[i] = a[i] + i * i; }
LOOP(guarded) {
    ID;
    ROLLED (; i + 192 < n; i += 288) { STEP(i); STEP(i + 96); STEP(i + 192); }
    if (i < n) { STEP(i); if (i + 96 < n) STEP(i + 96); }
}

#define PAIRS(name, body) LOOP(name) { ID; int me = i; float s = 1, t = 1; ROLLED (; i < n; i += 192) { body; } \\
    b[2048 + me] = s + t; }
PAIRS(pairs, s = s * a[i] + 1; s = s * a[i + 96] + 1)
PAIRS(other_constant, s = s * a[i] + 1; s = s * a[i + 96] + 2)
PAIRS(other_operation, b[i] = a[i] + 1; b[i + 96] = a[i + 96] * 3)
PAIRS(uneven_steps, STEP(i); STEP(i + 1000))
PAIRS(two_sums, s += a[i]; t += a[i + 96])
PAIRS(sum_of_sums, s += a[i] + a[i + 96])
PAIRS(stale_sum, float old = s; s = old + a[i]; b[i] = s; s = old + a[i + 96]; b[i + 96] = s)
PAIRS(loads_first, float x = a[i]; float y = a[i + 96]; b[i] = x; b[i + 96] = y)
PAIRS(stops_on_data, STEP(i); if (a[i] > 2) break; STEP(i + 96))
LOOP(plain) { ID; ROLLED (; i < n; i += 96) STEP(i); }

#define TAILED(name, tail) LOOP(name) { ID; int me = i; float s = 0; \\
    ROLLED (; i + 96 < n; i += 192) { s += a[i]; s += a[i + 96]; } tail; b[me] = s; }
TAILED(tail, ROLLED (; i < n; i += 96) s += a[i])
TAILED(tail_skips, ROLLED (; i < n; i += 96) s += a[i + 1])
TAILED(tail_after_a_change, s = -s; ROLLED (; i < n; i += 96) s += a[i])
TAILED(tail_is_kept_apart, float t = s; ROLLED (; i < n; i += 96) t += a[i]; s = s * t)
"""


def footprint(kernel, n, grid=GRID):
    return analyze(summary_of(kernel), Grid((grid, 1, 1), (BLOCK, 1, 1)), (1, 1, n))


def loads(found):
    return sum(each.opcode == "load" for each in found.code.function.instructions())


def assert_same_result(kernel, rolled, n):
    variant = kfuse.Program.from_llvm(print_module(rolled.code.module))[kernel.name]
    with kfuse.Queue("cpu") as queue:
        results = []
        for each in (kernel, variant):
            b = queue.array(floats(SIZE, seed=1))
            queue.launch(each, GRID, BLOCK, queue.array(floats(SIZE)), b, n)
            results.append(b.numpy().tobytes())
    assert results[0] == results[1]


@pytest.mark.parametrize("n", [50, 200, 1111])
@pytest.mark.parametrize(
    "name", ["grid_stride", "fixed_stride", "downwards", "block_stride", "nested", "sums", "squared", "guarded", "tail"]
)
def test_an_unrolled_loop_becomes_one_countable_loop(name, n):
    kernel = cuda(SOURCE)[name]
    unrolled = footprint(kernel, n)
    rolled = reroll(unrolled)
    assert loads(unrolled) > loads(rolled) == 1
    assert len(rolled.code.flow.loops) == len(rolled.evaluation.countable) == 1 + (name == "nested")
    assert all(sets.as_linear(access.offset) and access.may.is_equal(access.must) for access in rolled.accesses)
    assert_same_result(kernel, rolled, n)


@pytest.mark.parametrize(
    "name",
    [
        *("other_constant", "other_operation", "uneven_steps", "two_sums", "sum_of_sums", "stale_sum"),
        *("loads_first", "stops_on_data", "plain"),
    ],
)
def test_other_loops_are_left_alone(name):
    found = footprint(cuda(SOURCE)[name], 1111)
    assert reroll(found) is found


@pytest.mark.parametrize("name", ["tail_skips", "tail_after_a_change", "tail_is_kept_apart"])
def test_a_loop_that_does_not_carry_on_is_no_remainder(name):
    kernel = cuda(SOURCE)[name]
    rolled = reroll(footprint(kernel, 1111))
    assert loads(rolled) > 1
    assert_same_result(kernel, rolled, 1111)


def test_the_proof_is_for_one_launch():
    kernel = cuda(SOURCE)["pairs"]
    even, ragged = footprint(kernel, 1111), footprint(kernel, 200)  # no linear bound gives threads 2 or 4 iterations
    assert (loads(reroll(even)), reroll(ragged)) == (1, ragged)
    assert_same_result(kernel, reroll(even), 1111)


def test_a_large_launch_is_rolled():
    rolled = reroll(footprint(cuda(SOURCE)["grid_stride"], 2**26 + 5, grid=1000))
    assert [access.span for access in rolled.accesses] == [(0, 4 * (2**26 + 5) - 1)] * 2
