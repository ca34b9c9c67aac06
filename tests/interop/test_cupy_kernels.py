import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kfuse
from harness import each, floats

cupy = pytest.importorskip("cupy")
N = 5000
SOURCE = """
#include <cupy/complex.cuh>
#define EACH int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
__constant__ float gain;
float doubled(float x) { return FACTOR * x; }
extern "C" __global__ void twice(const float* x, float* out, int n) { EACH out[i] = doubled(x[i]); }
extern "C" __global__ void magnitude(const complex<float>* z, float* out, int n) { EACH out[i] = abs(z[i]); }
extern "C" __global__ void amplify(float* x, float bias, int n) { EACH x[i] = gain * x[i] + bias; }
template <int K> __global__ void times(float* x, int n) { EACH x[i] *= K; }
"""


def raw(name):
    return cupy.RawKernel(SOURCE, name, options=("-DFACTOR=2",))


def test_raw_kernels_fuse_with_cupys_headers_and_options(queue):
    z = floats(2 * N).view(np.complex64)
    t, out = queue.empty(N, np.float32), queue.empty(N, np.float32)
    with queue.fusion() as region:
        each(queue, raw("magnitude"), N, queue.array(z), t)
        each(queue, raw("twice"), N, t, out)
    assert len(region.report.kernels) == 1
    assert_allclose(out.numpy(), 2 * abs(z), rtol=1e-5)


def test_denormals_are_flushed_as_under_cupy(queue):
    x = queue.array(np.full(4, 1e-40, np.float32))
    each(queue, raw("twice"), 4, x, x)
    assert_array_equal(x.numpy(), 0)


def test_mistakes_are_kfuse_errors(queue):
    with pytest.raises(kfuse.CompileError, match="missing"):
        queue.launch(cupy.RawKernel('extern "C" __global__ void k() { missing(); }', "k"), 1, 1)
    with pytest.raises(kfuse.LaunchError, match="no kernel 'thrice'"):
        queue.launch(raw("thrice"), 1, 1)
    with pytest.raises(kfuse.LaunchError, match="takes a kernel"):
        queue.launch(cupy.ElementwiseKernel("T x", "T y", "y = x"), 1, 1)


def test_a_kernel_with_variables_needs_cupy_and_so_a_gpu():
    queue = kfuse.Queue("cpu")
    with pytest.raises(kfuse.LaunchError, match="shares the variable gain with CuPy; that needs a GPU"):
        each(queue, raw("amplify"), N, queue.zeros(N, np.float32), 1.0)


def test_a_kernel_that_cupy_runs_is_looked_at_once_and_gets_converted_numbers(monkeypatch):
    from kfuse.interop.cupy import kernels, private

    looks, passed, look = [], [], private.source_of_raw_kernel

    class Spy(cupy.RawKernel):
        def __call__(self, grid, block, arguments, shared_mem):
            passed.append([argument.tobytes() for argument in arguments])

    def run_foreign(scheduler, foreign, arguments, after):
        foreign.launch(0, arguments)
        return scheduler.count_one()

    monkeypatch.setattr(private, "source_of_raw_kernel", lambda kernel: looks.append(kernel) or look(kernel))
    monkeypatch.setattr(kernels, "run_foreign", run_foreign)
    monkeypatch.setattr(kernels, "as_cupy_stream", contextlib.nullcontext)
    monkeypatch.setattr(cupy.cuda, "Device", contextlib.nullcontext)
    queue, amplify = kfuse.Queue("cpu"), Spy(SOURCE, "amplify", options=("-DFACTOR=2",))
    for _ in range(2):
        queue.launch(amplify, 1, 1, None, 1.5, 7)
    assert looks == [amplify]
    assert passed == [[bytes(8), np.float32(1.5).tobytes(), np.int32(7).tobytes()]] * 2
    with pytest.raises(kfuse.LaunchError, match="shared_bytes must be an integer"):
        queue.launch(amplify, 1, 1, None, 1.5, 7, shared_bytes=-1)


@pytest.mark.gpu
@pytest.mark.parametrize("replayed", [False, True])
def test_a_kernel_with_variables_runs_through_cupy_in_order(replayed):
    module = cupy.RawModule(code=SOURCE, options=("-DFACTOR=2",), name_expressions=["times<5>"])
    cupy.ndarray((), np.float32, module.get_global("gain"))[...] = 3
    queue, times = kfuse.Queue("cuda"), module.get_function("times<5>")
    x = queue.array(np.ones(N, np.float32))
    with queue.record() if replayed else queue.fusion() as block:
        each(queue, times, N, x)
        each(queue, module.get_function("amplify"), N, x, 1)
        each(queue, times, N, x)
    if replayed:
        block.replay()
    assert_array_equal(x.numpy(), 80)
    assert len(block.report.kernels) == 3 and "variable gain" in str(block.report)
