"""The toolkit's headers, and the C library's that kernels include by habit, need no set-up."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kfuse

THREAD = np.arange(64)
CASES = {
    "narrow floats and complex numbers": (
        "cuda_fp16.h cuda_bf16.h cuComplex.h",
        """float z = cuCabsf(cuCmulf(make_cuComplex(3, 4), make_cuComplex(0, i)));
        out[i] = z + __half2float(__float2half(i) * __float2half(0.5f)) + __bfloat162float(__float2bfloat16(257));""",
        5.5 * THREAD + 256,
    ),
    "CUB": (
        "cub/block/block_scan.cuh cub/warp/warp_reduce.cuh",
        """__shared__ cub::BlockScan<int, 64>::TempStorage block;
        __shared__ cub::WarpReduce<int>::TempStorage warps[2];
        int rank;
        cub::BlockScan<int, 64>(block).InclusiveSum(1, rank);
        int total = cub::WarpReduce<int>(warps[i / 32]).Sum(rank);
        out[i] = i % 32 ? rank : total;""",
        np.where(THREAD % 32, THREAD + 1, 528 + 32 * THREAD),
    ),
    "libcu++": (
        "cuda/std/array cuda/std/limits",
        "cuda::std::array<float, 2> pair{1, cuda::std::numeric_limits<char>::digits}; out[i] = pair[i % 2];",
        1 + 6 * (THREAD % 2),
    ),
    "C": (
        "cuda_runtime.h stdio.h stdlib.h string.h assert.h math.h stdint.h float.h limits.h cmath cstdint cstdio",
        "uint8_t k = i; assert(k < INT_MAX); out[i] = isnan(NAN) * fminf(INFINITY, M_PI * k + FLT_MIN * sqrt(0.0));",
        np.pi * THREAD,
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    headers, body, want = CASES[request.param]
    includes = "".join(f"#include <{name}>\n" for name in headers.split())
    return kfuse.Program.from_cuda(f"{includes}__global__ void k(float* out) {{ int i = threadIdx.x; {body} }}"), want


def test_a_header_works(queue, case):
    program, want = case
    queue.launch(program["k"], 1, 64, out := queue.zeros(64, np.float32))
    assert_allclose(out.numpy(), want, rtol=1e-6)


def test_the_users_own_header_wins():
    source = "#include <math.h>\n__global__ void k(int* out) { *out = MINE; }"
    queue, program = kfuse.Queue("cpu"), kfuse.Program.from_cuda(source, headers={"math.h": "#define MINE 3"})
    queue.launch(program["k"], 1, 1, out := queue.zeros(1, np.int32))
    assert out.item() == 3
