"""Runs a one-line kernel into a temporary, which a second kernel reads."""

import functools

import numpy as np

import kfuse

N = 1000
X = np.arange(N, dtype=np.int32) * 7 % 1001 - 500
INDEX = np.arange(N)


@functools.cache
def kernel(body, extra=""):
    prologue = "int i = blockIdx.x * blockDim.x + threadIdx.x, threads = blockDim.x * gridDim.x;"
    source = f'extern "C" __global__ void k(int* x, int* y, int n{extra}) {{ {prologue} {body} }}'
    return kfuse.Program.from_cuda(source)["k"]


def then_increment(queue, producer, *extra, blocks=4, block=256):
    """Run `producer` into a temporary, and add one to that."""
    x, y = queue.array(X), queue.zeros(N, np.int32)
    with queue.fusion() as region:
        t = queue.empty_like(x)
        queue.launch(producer, blocks, block, x, t, N, *extra)
        queue.launch(kernel("if (i < n) y[i] = x[i] + 1;"), 4, 256, t, y, N)
        del t
    return y.numpy(), region.report


def check_fused(result, report, expected):
    np.testing.assert_array_equal(result, expected)
    assert (len(report.kernels), report.eliminated_bytes) == (1, X.nbytes)
