import numpy as np
import pytest

import kfuse
from harness import cuda, each, floats, fused, groups, ints, plane

SOURCE = """
#include <cuda_fp16.h>
KERNEL twice(const int* a, int* b, int n) { ID; if (i < n) b[i] = 2 * a[i]; }
KERNEL plus(const int* a, const int* b, int* c, int n) { ID; if (i >= n) return; c[i] = a[i] + b[i]; }
KERNEL lookup(const int* table, const int* keys, int* out, int n) { ID; if (i < n) out[i] = table[keys[i] & 63]; }
KERNEL strided(const int* a, int* b, int n) {
    int stride = blockDim.x * gridDim.x;
    for (ID; i < n; i += stride) b[i] = a[i] - 1;
}
KERNEL strided_wide(const int* a, int* b, size_t n) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    while (i < n) { b[i] = a[i] - 1; i += (size_t)blockDim.x * gridDim.x; }
}
KERNEL strided_down(const int* a, int* b, int n) {
    ID;
    for (int k = n - 1 - i; k >= 0; k -= blockDim.x * gridDim.x) b[k] = a[k] - 1;
}
KERNEL strided_pointers(const int* a, int* b, int n) {
    ID;
    const int* end = a + n;
    for (a += i, b += i; a < end; a += blockDim.x * gridDim.x, b += blockDim.x * gridDim.x) *b = *a - 1;
}
KERNEL strided_chunks(const int* a, int* b, int n) {
    int chunk = (n + gridDim.x - 1) / gridDim.x, stop = min(n, (blockIdx.x + 1) * chunk);
    for (int k = blockIdx.x * chunk + threadIdx.x; k < stop; k += blockDim.x) b[k] = a[k] - 1;
}
KERNEL tiles(const int* a, int* b, int w, int h) { XY; if (x < w && y < h) b[y * w + x] = a[y * w + x] + y; }
KERNEL either(const int* a, int* b, int* count, int n) {
    ID;
    if (i < n) { if (a[i] > 900) { b[i] = 1; atomicAdd(count, 1); } else b[i] = a[i]; }
}
KERNEL optional(const int* a, const int* bias, int* b, int n) { ID; if (i < n) b[i] = a[i] + (bias ? bias[i] : 7); }
KERNEL narrow(const float* a, __half* b, int n) { ID; if (i < n) b[i] = __float2half(a[i]); }
KERNEL wave(const float* a, float* b, int n) { ID; if (i < n) b[i] = sinf(1e5f * a[i]); }
"""

NEGATE_LLVM = """
target triple = "nvptx64-nvidia-cuda"
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
define i32 @helper(i32 %v) noinline { %r = sub i32 0, %v
  ret i32 %r }
define void @unused_kernel() { ret void }
define void @negate(i32* noalias %a, i32* noalias %b, i32 %n) {
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %c = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %s = mul nsw i32 %c, 32
  %i = add nsw i32 %s, %t
  %in = icmp slt i32 %i, %n
  br i1 %in, label %work, label %done
work:
  %p = getelementptr inbounds i32, i32* %a, i32 %i
  %q = getelementptr inbounds i32, i32* %b, i32 %i
  %v = load i32, i32* %p
  %r = call i32 @helper(i32 %v)
  store i32 %r, i32* %q
  br label %done
done:
  ret void
}
!nvvm.annotations = !{!0, !1, !2}
!0 = !{void (i32*, i32*, i32)* @negate, !"kernel", i32 1}
!1 = !{void (i32*, i32*, i32)* @negate, !"reqntidx", i32 32}
!2 = !{void ()* @unused_kernel, !"kernel", i32 1}
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


@pytest.mark.parametrize("n", [1, 3, 512, 1001])
def test_any_block_sizes_become_one_kernel(queue, k, n):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["twice"], n, a, t, block=96)
        each(queue, k["plus"], n, t, a, out, block=1024)

    a = ints(n)
    result = fused(queue, script, a=a, out=ints(n + 5, seed=1))
    assert groups(result) == [[0, 1]]
    assert result.report.eliminated_bytes == 4 * n
    np.testing.assert_array_equal(result.out, np.r_[3 * a, ints(n + 5, seed=1)[n:]])


@pytest.mark.parametrize("name", ["strided", "strided_wide", "strided_down", "strided_pointers", "strided_chunks"])
def test_loop_iterations_are_points(queue, k, name):
    def script(a, out):
        t, u = queue.empty_like(a), queue.empty_like(a)
        queue.launch(k[name], 3, 64, a, t, a.size)
        each(queue, k["twice"], a.size, t, u)
        queue.launch(k[name], 5, 32, u, out, a.size)

    a = ints(5003)
    result = fused(queue, script, a=a, out=0 * a)
    assert groups(result) == [[0, 1, 2]]
    assert result.report.eliminated_bytes == 2 * a.nbytes
    np.testing.assert_array_equal(result.out, 2 * (a - 1) - 1)


def test_two_producers_join_their_consumer(queue, k):
    def script(a, b, out):
        t, u = queue.empty_like(a), queue.empty_like(a)
        each(queue, k["twice"], a.size, a, t)
        each(queue, k["lookup"], a.size, a, b, u)
        each(queue, k["plus"], a.size, t, u, out)

    a, b = ints(999), ints(999, seed=1)
    result = fused(queue, script, a=a, b=b, out=0 * a)
    assert groups(result) == [[0, 1, 2]]
    np.testing.assert_array_equal(result.out, 2 * a + a[b & 63])


def test_flat_and_tiled_kernels_fuse(queue, k):
    def script(a, out):
        t = queue.empty_like(a)
        plane(queue, k["tiles"], 37, 21, a, t)
        each(queue, k["twice"], a.size, t, out)

    a = ints(21, 37)
    result = fused(queue, script, a=a, out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)
    np.testing.assert_array_equal(result.out, 2 * (a + np.arange(21)[:, None]))


def test_a_write_in_both_arms_of_a_branch_covers(queue, k):
    def script(a, count, out):
        t = queue.empty_like(a)
        each(queue, k["either"], a.size, a, t, count)
        each(queue, k["optional"], a.size, t, None, out)

    a = ints(2000)
    result = fused(queue, script, a=a, count=np.zeros(1, np.int32), out=0 * a)
    assert (groups(result), result.report.eliminated_bytes) == ([[0, 1]], a.nbytes)
    assert result.count[0] == (a > 900).sum()
    np.testing.assert_array_equal(result.out, np.where(a > 900, 1, a) + 7)


@pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 1), (2, 3), (3, 0)])
def test_unaligned_views_leave_their_neighbours_alone(queue, k, source, target):
    def script(a, out):
        t = queue.empty(1001, np.int32)
        each(queue, k["twice"], 1001, a[source:], t)
        each(queue, k["twice"], 1001, t, out[target:])

    a, expected = ints(1010), ints(1010, seed=1)
    result = fused(queue, script, a=a, out=expected)
    expected[target : target + 1001] = 4 * a[source : source + 1001]
    assert groups(result) == [[0, 1]]
    np.testing.assert_array_equal(result.out, expected)


def test_maths_with_local_arrays_and_mixed_widths(queue, k):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, k["wave"], a.size, a, t)
        each(queue, k["narrow"], a.size, t, out)

    a = floats(1500)
    result = fused(queue, script, a=a, out=np.zeros(1500, np.float16))
    assert groups(result) == [[0, 1]]
    np.testing.assert_allclose(result.out, np.sin((np.float32(1e5) * a).astype(float)), atol=1e-3)


def three_front_ends(queue, k):
    ptx = kfuse.Program.from_ptx(k["plus"].original_ptx)["plus"]
    llvm = kfuse.Program.from_llvm(NEGATE_LLVM)["negate"]

    def script(a, out):
        t, u = queue.empty_like(a), queue.empty_like(a)
        each(queue, k["twice"], a.size, a, t)
        each(queue, llvm, a.size, t, u, block=32)
        each(queue, ptx, a.size, u, a, out)

    return fused(queue, script, a=ints(4099), out=ints(4099))


def test_front_ends_fuse_with_each_other(queue, k):
    result = three_front_ends(queue, k)
    assert groups(result) == [[0, 1, 2]]
    np.testing.assert_array_equal(result.out, -result.a)


def test_annotations_and_arguments_are_groomed(k):
    (kernel,) = three_front_ends(kfuse.Queue("sim"), k).report.kernels
    assert kernel.llvm_ir.count("define") == kernel.llvm_ir.count("ptx_kernel") == kernel.ptx.count(".entry") == 1
    for leftover in ("unused_kernel", "helper", "reqntid", "nvvm.annotations"):
        assert leftover not in kernel.llvm_ir
    assert ".maxntid 384" in kernel.ptx
    assert kernel.ptx.count(".ptr") == 2  # `a` once, and `out`


def test_accesses_are_16_bytes_wide(k):
    (kernel,) = three_front_ends(kfuse.Queue("sim"), k).report.kernels
    assert kernel.ptx.count("ld.global.nc.v4.b32") == kernel.ptx.count("st.global.v4.b32") == 1
    assert kernel.local_bytes == 0


def test_other_sizes_share_the_code(queue, k):
    def step(n):
        a = queue.array(ints(n))
        with queue.fusion():
            each(queue, k["twice"], n, a, a)
            each(queue, k["plus"], n, a, a, a)
        np.testing.assert_array_equal(a.numpy(), 4 * ints(n))

    step(3001)
    before = kfuse.stats().compiles
    step(7003)
    assert kfuse.stats().compiles == before


def test_a_loop_that_the_compiler_copied_into_both_arms_of_a_branch_covers_its_temporary():
    program = cuda("""
    KERNEL choose(const float* x, float limit, float* t, int n) {
        ID;
        if (i >= n) return;
        if (limit < 0) do t[i] = limit; while ((i += blockDim.x * gridDim.x) < n);
        else do t[i] = fminf(x[i], limit); while ((i += blockDim.x * gridDim.x) < n);
    }
    KERNEL square(const float* t, float* out, int n) { ID; if (i < n) out[i] = t[i] * t[i]; }""")
    queue, host = kfuse.Queue("sim"), floats(3000)
    x, t, out = queue.array(host), queue.empty_like(host), queue.empty_like(host)
    with queue.record() as graph:
        each(queue, program["choose"], x.size, x, kfuse.Param("limit", 0.5), t)
        each(queue, program["square"], x.size, t, out)
    del t
    for limit, want in ((0.5, np.minimum(host, 0.5) ** 2), (-3, 9)):
        graph.replay(limit=limit)
        np.testing.assert_array_equal(out.numpy(), want)
    assert graph.report.eliminated_bytes == host.nbytes
