"""Grid-stride loops that divide their index into coordinates."""

import numpy as np
import pytest
from numba import cuda as numba_cuda

import kfuse
from footprints import audited
from harness import cuda, fused, groups, ints, plane
from kfuse.fusion.analysis.launches import footprint_of
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer, Launch

W, H, PITCH, BLOCKS, THREADS = 37, 200, 41, 3, 32
SOURCE = """
#define EACH for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < w * h; i += gridDim.x * blockDim.x)
#define AT(i) ((i) / w * 41 + (i) % w)
KERNEL padded(const int* a, int* b, int w, int h) { EACH if (i % w) b[AT(i)] = a[AT(i)] + i / w + threadIdx.x; }
KERNEL around(const int* a, int* b, int w, int h) {
    EACH if (i != 500) b[i] = a[(i / w + 1) % h * w + (i % w + w - 1) % w];
}
KERNEL running(const int* a, int* b, int w, int h) { int sum = 0; EACH if (i % w) b[AT(i)] = sum += a[AT(i)]; }
KERNEL chained(const int* a, int* b, int w, int h) { EACH if (i / w >= 96) b[AT(i)] = a[i] + b[AT(i) - 96 * 41]; }
KERNEL twice(const int* b, int* c, int w, int h) { XY; if (x < w && y < h) c[y * 41 + x] = 2 * b[y * 41 + x]; }
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def footprint(kernel):
    arrays = (Address(Buffer(number, False), 0) for number in range(2))
    with sets.LOCK:
        return footprint_of(Launch(kernel, (BLOCKS, 1, 1), (THREADS, 1, 1), 0, (*arrays, W, H)))


def then_twice(queue, k, kernel):
    def script(a, b, c):
        queue.launch(kernel, BLOCKS, THREADS, a, b, W, H)
        plane(queue, k["twice"], W, H, b, c)

    return fused(queue, script, **{name: ints(H * PITCH, seed=seed) for seed, name in enumerate("abc")})


@pytest.mark.parametrize("name", ["padded", "around"])
def test_each_iteration_is_a_thread_with_coordinates(k, name):
    grid = footprint(k[name]).evaluation.grid
    assert (grid.iterations, grid.radices) == (W * H, (W,))
    queue = kfuse.Queue("sim")
    with audited() as audit:
        queue.launch(k[name], BLOCKS, THREADS, queue.array(ints(H * PITCH)), queue.array(ints(H * PITCH)), W, H)
    assert audit.exact == 1


def test_it_fuses_and_keeps_its_own_thread_ids(queue, k):
    assert groups(then_twice(queue, k, k["padded"])) == [[0, 1]]


def test_a_loop_that_hands_on_a_value_keeps_its_threads(queue, k):
    assert not footprint(k["running"]).evaluation.grid.iterations
    then_twice(queue, k, k["running"])


def test_iterations_that_meet_in_memory_keep_their_order(queue, k):
    """With 96 threads, the element 96 rows above is the same thread's."""
    assert footprint(k["chained"]).evaluation.grid.iterations
    assert groups(then_twice(queue, k, k["chained"])) == [[0], [1]]


def test_pythons_floor_division(queue, k):
    @numba_cuda.jit
    def rows(a, b, w, h):
        for i in range(numba_cuda.grid(1), w * h, numba_cuda.gridsize(1)):
            at = i // w % h * PITCH + i % w
            b[at] = a[at] + np.int32(1)

    assert groups(then_twice(queue, k, rows)) == [[0, 1]]
