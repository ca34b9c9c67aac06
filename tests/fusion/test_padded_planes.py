"""A map on a plane, with or without a border, before a reduction that takes its array as flat."""

import numpy as np
import pytest

import kfuse
from harness import cuda, floats, fused, gpu_fixture, groups, plane
from kfuse.interop.cudart import build

device = gpu_fixture()
K = """
KERNEL square(const float* a, float* r, int pitch, int border, int w, int h) {
    XY;
    int at = (y + border) * pitch + x + border;
    if (x < w && y < h) r[at] = a[at] * a[at];
}
KERNEL partial_sums(const float* r, float* sums, int n) {
    float sum = 0;
    #pragma unroll
    for (int k = 0; k < 8; k++) {
        int i = blockIdx.x * 1024 + k * 128 + threadIdx.x;
        if (i < n) sum += r[i];
    }
    for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
    if (threadIdx.x % 32 == 0) sums[blockIdx.x * 4 + threadIdx.x / 32] = sum;
}
"""
WITH_CUB = """
#include <cstdio>
#include <cub/device/device_reduce.cuh>
const int W = 300, H = 70, N = (W + 4) * (H + 4);
__global__ void residual(int* r) {
    int x = blockIdx.x * 32 + threadIdx.x + 2, y = blockIdx.y * 8 + threadIdx.y + 2;
    if (x < W + 2 && y < H + 2) r[y * (W + 4) + x] = x - y;
}
int main() {
    int *r, *sum, found;
    void* work;
    size_t bytes;
    cudaMalloc(&r, 4 * N), cudaMalloc(&sum, 4), cudaMemset(r, 0, 4 * N), cudaDeviceSynchronize();
    cub::DeviceReduce::Sum(nullptr, bytes, r, sum, N), cudaMalloc(&work, bytes);
    residual<<<dim3(10, 9), dim3(32, 8)>>>(r);
    cub::DeviceReduce::Sum(work, bytes, r, sum, N);
    cudaMemcpy(&found, sum, 4, cudaMemcpyDeviceToHost);
    printf("%d", found);
}
"""


@pytest.mark.parametrize(("width", "border"), [(256, 1), (250, 1), (100, 3), (130, 0)])
def test_a_plane_runs_in_the_blocks_of_a_flat_sum(queue, width, border):
    """The grid is wider than a row in all but the first."""
    k, height = cuda(K), 60
    a = floats(height + 2 * border, width + 2 * border)
    blocks = -(-a.size // 1024)

    def script(a, r, sums):
        plane(queue, k["square"], width, height, a, r, a.shape[1], border, block=(32, 4))
        queue.launch(k["partial_sums"], blocks, 128, r, sums, r.size)

    result = fused(queue, script, a=a, r=np.ones_like(a), sums=np.zeros(4 * blocks, np.float32))
    inner = a[border : border + height, border : border + width]
    np.testing.assert_allclose(result.sums.sum(), (inner**2).sum() + a.size - inner.size, rtol=1e-4)
    assert groups(result) == [[0, 1]]


def test_a_narrow_strip_gets_no_threads_for_its_gaps(queue):
    k, a = cuda(K), floats(64, 8192)

    def script(a, r, sums):
        plane(queue, k["square"], 50, 64, a, r, a.shape[1], 0, block=(32, 4))
        queue.launch(k["partial_sums"], 2, 128, r, sums, 2048)

    result = fused(queue, script, a=a, r=np.ones_like(a), sums=np.zeros(8, np.float32))
    assert max(np.prod(each.grid) for each in result.report.kernels) <= 2 * 16 + 2


@pytest.mark.slow
def test_a_plane_with_a_border_runs_in_cubs_sum(device):
    if not build.find_nvcc():
        pytest.skip("needs nvcc")
    run = kfuse.run_cuda(WITH_CUB, device=device)
    assert int(run.output) == sum(x - y for x in range(300) for y in range(70))
    assert any(len(each.members) > 1 and "residual" in each.member_names for each in run.report.kernels), run.report
