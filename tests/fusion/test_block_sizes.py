"""The size of a fused kernel's blocks, its bound on registers, and where its stores stand."""

import re

import numpy as np
import pytest

import kfuse
from contenders import Bench, Launches
from harness import cuda, each, floats, fused, groups
from workloads import WORKLOADS

SOURCE = """
template <int PLANES> __device__ void mix(const float* a, float* b, int n) {
    ID;
    if (i >= n) return;
    float v[PLANES], sum = 0;
    #pragma unroll
    for (int k = 0; k < PLANES; k++) sum += v[k] = a[k * n + i];
    #pragma unroll
    for (int k = 0; k < PLANES; k++) b[k * n + i] = v[k] * sum;
}
KERNEL few_planes(const float* a, float* b, int n) { mix<9>(a, b, n); }
KERNEL many_planes(const float* a, float* b, int n) { mix<72>(a, b, n); }
KERNEL halve(float* a, int n) { ID; if (i < n) a[i] *= 0.5f; }
KERNEL look_up(const float* table, float* a, int n) { ID; if (i < n) a[i] += table[(int)a[i] & 7]; }
KERNEL sample(const float* a, int* count, int n) { ID; if (i < n && i % 64 == 0) atomicAdd(count, a[i] > 0); }
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


@pytest.fixture
def queue():
    return kfuse.Queue("sim")


@pytest.mark.parametrize(
    ("name", "planes", "n", "threads"),
    [("few_planes", 9, 2048, 128), ("few_planes", 9, 2051, 384), ("many_planes", 72, 2051, 128)],
)
def test_ragged_planes_get_large_blocks_if_registers_allow(queue, k, name, planes, n, threads):
    a = floats(planes, n)
    result = fused(queue, lambda a, b: each(queue, k[name], n, a, b, block=64), a=a, b=0 * a)
    assert [kernel.block for kernel in result.report.kernels] == [(threads, 1, 1)]


def test_a_short_kernel_with_edges_gets_fewer_blocks(queue, k):
    def script(a):
        each(queue, k["halve"], a.size, a)
        each(queue, k["halve"], a.size - 9, a)

    assert [kernel.block for kernel in fused(queue, script, a=floats(5000)).report.kernels] == [(256, 1, 1)]


def test_a_guarded_member_does_not_delay_the_loads_before_it(queue, k):
    def script(table, a, count):
        each(queue, k["look_up"], a.size, table, a)
        each(queue, k["sample"], a.size, a, count)

    result = fused(queue, script, table=floats(8), a=floats(300_000), count=np.zeros(1, np.int32))
    assert groups(result) == [[0, 1]]
    interior = re.search(r"load <4 x float>.*?store <4 x float>", result.report.kernels[0].llvm_ir, re.DOTALL)[0]
    assert (interior.count("load float"), interior.count("br ")) == (4, 0)


def test_a_stencil_leaves_room_for_four_blocks(queue):
    workload = WORKLOADS["harris"](np.random.default_rng(0), 1024**2)
    launches = Launches(Bench("harris", workload, queue, None))
    with queue.record() as graph:
        launches.launch_all()
    (kernel,) = graph.report.kernels
    assert kernel.registers <= 128
    assert kernel.local_bytes == 0
