"""Lambdas and functors, as Thrust and Kokkos pass them, in short chains outside any loop."""

import numpy as np
import pytest

import kfuse
from harness import cuda, floats, fused, gpu_fixture, groups
from kfuse.interop.cudart import build

KOKKOS = """
struct View {
    void* record;
    float* data;
    size_t extent;
    __device__ float& operator()(long i) const { return data[i]; }
};
template <class Functor, class Index> struct ParallelFor {
    Functor functor;
    Index begin, end;
    __device__ void operator()() const {
        const Index stride = blockDim.y * gridDim.x;
        for (Index i = begin + threadIdx.y + Index(blockDim.y) * blockIdx.x; i < end;
             i = i < end - stride ? i + stride : end)
            functor(i);
    }
};
struct Fill { View to; float value; __device__ void operator()(long i) const { to(i) = value; } };
struct Copy { View from, to; __device__ void operator()(long i) const { to(i) = from(i); } };
struct Axpy { View x, y; float a; __device__ void operator()(long i) const { y(i) += a * x(i); } };
struct Slope { View u, to; __device__ void operator()(long i) const { to(i) = u(i + 1) - u(i - 1); } };
struct Edges { View u; __device__ void operator()(long i) const { u(i ? u.extent - 1 : 0) = -1; } };
#define DRIVER(F) KERNEL run##F(const ParallelFor<F, INDEX> driver) { driver(); }
DRIVER(Fill) DRIVER(Copy) DRIVER(Axpy) DRIVER(Slope) DRIVER(Edges)
"""
THRUST = r"""
#include <cstdio>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/zip_iterator.h>
#include <thrust/tuple.h>
struct Add {
    int factor;
    template <class Tuple> __device__ void operator()(Tuple t) const {
        thrust::get<2>(t) = factor * thrust::get<0>(t) + thrust::get<1>(t);
    }
};
int main() {
    constexpr int n = 5000;
    static int seen[n];
    int *x, *y, *z;
    for (int** each : {&x, &y, &z}) cudaMalloc(each, sizeof seen);
    auto policy = thrust::cuda::par_nosync;
    thrust::counting_iterator<int> first(0);
    thrust::for_each(policy, first, first + n, [=] __device__(int i) { x[i] = i; y[i] = i % 7; });
    auto rows = thrust::make_zip_iterator(x, y, z);
    thrust::for_each(policy, rows, rows + n, Add{3});
    thrust::for_each_n(policy, z, n, [] __device__(int& each) { each -= 5; });
    cudaMemcpy(seen, z, sizeof seen, cudaMemcpyDeviceToHost);
    int wrong = 0;
    for (int i = 0; i < n; i++) wrong += seen[i] != 3 * i + i % 7 - 5;
    printf("%d wrong", wrong);
}
"""
N = 5000

device = gpu_fixture()


@pytest.fixture(params=["int", "size_t"])
def parallel_for(queue, request):
    program = cuda(f"#define INDEX {request.param}\n{KOKKOS}")

    def launch(name, begin, end, *fields, blocks=None):
        functor = tuple((None, each, each.size) if isinstance(each, kfuse.Array) else each for each in fields)
        queue.launch(program[f"run{name}"], blocks or -(-(end - begin) // 128), (1, 128, 1), (functor, begin, end))

    return launch


@pytest.mark.parametrize("blocks", [None, 7])
def test_a_fill_an_update_and_a_copy(queue, parallel_for, blocks):
    def script(x, y):
        t = queue.empty_like(x)
        parallel_for("Fill", 0, N, t, 1.5, blocks=blocks)
        parallel_for("Axpy", 0, N, x, t, 2.0, blocks=blocks)
        parallel_for("Copy", 0, N, t, y, blocks=blocks)

    result = fused(queue, script, x=floats(N), y=floats(N, seed=1))
    assert groups(result) == [[0, 1, 2]], result.report
    assert (result.y == 1.5 + 2 * result.x).all()


def test_a_stencil_its_edges_and_a_copy(queue, parallel_for):
    def script(u, y):
        t = queue.empty_like(u)
        parallel_for("Slope", 1, N - 1, u, t)
        parallel_for("Edges", 0, 2, t)
        parallel_for("Copy", 0, N, t, y)

    result = fused(queue, script, u=floats(N), y=floats(N, seed=1))
    assert groups(result) == [[0, 1, 2]], result.report
    assert (result.y == np.r_[-1, result.u[2:] - result.u[:-2], -1]).all()


def test_a_copy_back_waits_for_the_stencil(queue, parallel_for):
    def script(u):
        t = queue.empty_like(u)
        parallel_for("Slope", 1, N - 1, u, t)
        parallel_for("Copy", 1, N - 1, t, u)
        parallel_for("Edges", 0, 2, u)

    u = floats(N)
    result = fused(queue, script, u=u)
    assert groups(result) == [[0], [1, 2]], result.report
    assert (result.u == np.r_[-1, u[2:] - u[:-2], -1]).all()


@pytest.mark.slow
def test_thrusts_loops_over_counting_and_zip_iterators(device):
    try:
        build.find_tools()
    except kfuse.CompileError as error:
        pytest.skip(str(error))
    run = kfuse.run_cuda(THRUST, device=device, options=["--extended-lambda"])
    assert (run.status, run.output) == (0, "0 wrong"), run.errors
    assert groups(run) == [[0, 1, 2]], run.report
