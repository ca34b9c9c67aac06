import dataclasses

import numpy as np
import pytest

import kfuse
from kfuse.planner import client, work

SOURCE = """
#include <cuda_bf16.h>
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
struct Line { float slope; double offset; };

__global__ void scale(const float* x, float a, float* out, int n) { EACH(i, n) out[i] = a * x[i]; }
__global__ void add(const float* x, const float* y, float* out, int n) { EACH(i, n) out[i] = x[i] + y[i]; }
__global__ void mirror(const float* x, float* out, int n) {
    EACH(i, n) out[i] = x[i] + x[(int)(n - 1.0f - i)];  // an index that no proof can follow
}
__global__ void __launch_bounds__(64) bounded(float* out) { out[threadIdx.x] = 1; }
__global__ void optional(const float* x, float* out) { *out = x ? *x : -1; }
__global__ void line(Line line, double* out) { *out = 2 * line.slope + line.offset; }
__global__ void narrow(__nv_bfloat16 value, __nv_bfloat16* out) { *out = value; }
__global__ void scalars(signed char a, unsigned short b, long long c, unsigned long long d, bool e, long long* out) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}
__global__ void next(const float* x, float* out, int n) { EACH(i, n) out[i] = x[i] + x[i + 1]; }
__global__ void note(const float* x, float* log, int step) { log[step] = x[0]; }
__global__ void sweep(float* rows, int row, int n) {
    EACH(i, n) rows[(row + 1) * n + i] = rows[row * n + (i + 1) % n] + 1;
}
__global__ void keep(float* x, float** slot) { *slot = x; }
__global__ void follow(float* const* slot, float* out, int n) { EACH(i, n) out[i] = (*slot)[i]; }
"""


@pytest.fixture(scope="session")
def program():
    return kfuse.Program.from_cuda(SOURCE)


@pytest.fixture
def launch(queue, program):
    """Launch an element-wise kernel over its last argument, which is its output."""

    def over_output(name, *args, on=queue, size=None, **options):
        size = args[-1].size if size is None else size
        return on.launch(program[name], -(-size // 64), 64, *args, size, **options)

    return over_output


@pytest.fixture
def host():
    return np.arange(1, 201, dtype=np.float32)


@pytest.fixture
def x(queue, host):
    return queue.array(host)


@pytest.fixture
def y(queue, host):
    return queue.zeros_like(host)


@pytest.fixture
def planned(monkeypatch):
    """The number of launches in each batch that is planned."""
    sizes, ask = [], client.ask

    def counting(question, job, *rest):
        if question is work.plan:
            sizes.append(len(job.batch.launches))
        return ask(question, job, *rest)

    monkeypatch.setattr(client, "ask", counting)
    return sizes


@pytest.fixture
def counted():
    """Return how much one of `kfuse.stats()` has grown since the last call that named it, or since the test began."""
    last = dataclasses.asdict(kfuse.stats())

    def since(name):
        before, last[name] = last[name], getattr(kfuse.stats(), name)
        return last[name] - before

    return since
