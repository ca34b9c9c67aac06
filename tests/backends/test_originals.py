"""Kernels that need their parameters as they were declared, or cannot be lifted."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, fused, gpu_fixture, groups, reasons
from kfuse.backends.cuda.cooperative import is_cooperative
from kfuse.backends.nvptx import codegen, originals
from kfuse.backends.registry import find_device

device = gpu_fixture()

SOURCE = """
struct alignas(64) Map { int words[32]; };
#define MAP(name) const __grid_constant__ Map name
__device__ int is_local(const void* at) {
    int answer;
    asm volatile("{ .reg .pred p; isspacep.local p, %1; selp.s32 %0, 1, 0, p; }" : "=r"(answer) : "l"(at));
    return answer;
}
KERNEL asks(int* x, MAP(map), int by) { ID; x[i] = map.words[i] + by + 1000 * is_local(&map.words[i]); }
KERNEL picks(int* x, MAP(map), int by) {
    ID;
    const void* places[32] = {};
    places[by] = &map;
    x[i] = map.words[i] + by + 1000 * is_local(places[x[i] + by]);
}
KERNEL shares(int* x, MAP(map), int by) {
    __shared__ const int* theirs[32];
    theirs[threadIdx.x] = &map.words[31 - threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = *theirs[31 - threadIdx.x] + by;
}
KERNEL reads(int* x, MAP(map), int by) { ID; x[i] = map.words[i] + by; }
KERNEL twice(int* x) { ID; x[i] *= 2; }
__device__ int variable;
KERNEL both(int* x, MAP(map)) { *x = variable + is_local(&map); }
"""
TMA = r"""
KERNEL load(int* out, MAP(map)) {
    __shared__ alignas(128) int tile[32];
    __shared__ unsigned long long barrier;
    unsigned b = __cvta_generic_to_shared(&barrier), t = __cvta_generic_to_shared(tile), done = 0;
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(b) : "memory");
        asm volatile("fence.proxy.async;" ::: "memory");
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 128;" :: "r"(b) : "memory");
        asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2}], [%3];" :: "r"(t), "l"(&map), "r"(0), "r"(b) : "memory");
    }
    __syncthreads();
    for (long long start = clock64(); !done && clock64() - start < 1000000000;)
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(b) : "memory");
    out[threadIdx.x] = done ? tile[threadIdx.x] : -1;
}"""
MAP = np.array([(np.arange(32),)], [("words", "i4", 32)])[0]


@pytest.mark.parametrize("name", ["asks", "picks", "shares", "reads"])
def test_a_grid_constant_is_copied_only_if_its_address_stays_in_the_thread(queue, name):
    def script(x):
        queue.launch(cuda(SOURCE)[name], 1, 32, x, MAP, 5)
        queue.launch(cuda(SOURCE)["twice"], 1, 32, x)

    result = fused(queue, script, x=np.zeros(32, np.int32))
    assert_array_equal(result.x, 2 * (np.arange(32) + 5))
    if name == "reads":
        assert groups(result) == [[0, 1]]
    else:
        assert reasons(result) == [kfuse.Reason.OPAQUE_KERNEL]
        assert "__grid_constant__" in result.report.refusals[0].detail


def test_one_that_also_has_a_variable_is_refused(queue):
    with pytest.raises(kfuse.CompileError, match=r"(?s)__grid_constant__.*pass the variable as an argument"):
        queue.launch(cuda(SOURCE)["both"], 1, 1, queue.zeros(1, np.int32), MAP)


def test_one_from_llvm_ir_asks_for_ptx(queue):
    program = kfuse.Program.from_llvm("""target triple = "nvptx64-nvidia-cuda"
        define ptx_kernel void @k(ptr %x, ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map) {
            store ptr %map, ptr %x
            ret void
        }""")
    with pytest.raises(kfuse.CompileError, match=r"__grid_constant__.*only as PTX"):
        queue.launch(program["k"], 1, 1, queue.zeros(1, np.int64), MAP)


@pytest.mark.parametrize("more", ["", ", .param .align 4 .b8 large[8000]"])
@pytest.mark.parametrize(("name", "expected"), [("sm_90", [0, 48, 112]), ("sm_100", [0, 64, 128])])
def test_offsets_are_the_machine_codes(name, expected, more):
    parameters = f".param .u64 x, .param .align 64 .b8 s[64], .param .u32 y{more}"
    ptx = f".version 8.8\n.target sm_75\n.address_size 64\n.visible .entry k({parameters}) {{ ret; }}"
    offsets = originals.parameter_offsets(codegen.build_ptx(ptx, "k", name).data, "k")
    assert offsets == expected + [expected[-1] + 4] * bool(more)


def test_only_the_kernel_that_waits_for_its_grid_is_cooperative():
    program = cuda("""#include <cooperative_groups.h>
        __device__ __noinline__ void wait() { cooperative_groups::this_grid().sync(); }
        KERNEL waits() { wait(); }
        KERNEL other(int* x) { *x = 1; }""")
    originals.parse_cached.cache_clear()
    found = [is_cooperative(program[name].original_ptx, program[name].symbol) for name in ("waits", "other")]
    assert found == [True, False]
    assert originals.parse_cached.cache_info().misses == 1


@pytest.mark.gpu
def test_clusters_take_an_aligned_parameter_beside_a_cooperative_kernel():
    if find_device("cuda").target.architecture.capability < 90:
        pytest.skip("needs clusters")
    source = "#include <cooperative_groups.h>\nKERNEL waits() { cooperative_groups::this_grid().sync(); }\n"
    source += SOURCE + "KERNEL __cluster_dims__(2, 1, 1) k(int* x, MAP(map)) { ID; x[i] = map.words[threadIdx.x]; }"
    queue = kfuse.Queue("cuda")
    queue.launch(cuda(source)["k"], 100_000, 32, x := queue.zeros((100_000, 32), np.int32), MAP)
    assert (x.numpy() == np.arange(32)).all()


@pytest.mark.gpu
def test_tma_reads_a_tensor_map_that_is_a_parameter():
    if find_device("cuda").target.architecture.capability < 90:
        pytest.skip("needs TMA")
    queue = kfuse.Queue("cuda")
    x, out = queue.array(np.arange(32, dtype=np.int32)), queue.zeros(32, np.int32)
    shape = [cu.cuuint64_t(32)], [cu.cuuint64_t(128)], [cu.cuuint32_t(32)], [cu.cuuint32_t(1)]
    plain = cu.CUtensorMapInterleave, cu.CUtensorMapSwizzle, cu.CUtensorMapL2promotion, cu.CUtensorMapFloatOOBfill
    of, address = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_INT32, x.__cuda_array_interface__["data"][0]
    error, tensor_map = cu.cuTensorMapEncodeTiled(of, 1, address, *shape, *(each(0) for each in plain))
    assert not error
    record = np.frombuffer(ctypes.string_at(tensor_map.getPtr(), 128), MAP.dtype)[0]
    queue.launch(cuda(SOURCE + TMA)["load"], 1, 32, out, record)
    assert_array_equal(out.numpy(), np.arange(32))


def test_a_kernel_with_tma_needs_its_parameters():
    assert cuda(SOURCE + TMA)["load"].body.listing.needs_its_parameters


@pytest.mark.gpu
def test_wgmma_runs():
    if find_device("cuda").architecture != "sm_90":
        pytest.skip("needs sm_90")
    source = '__global__ void k(int* x) { asm volatile("wgmma.fence.sync.aligned;"); x[threadIdx.x] = 1; }'
    queue, kernel = kfuse.Queue("cuda"), kfuse.Program.from_cuda(source, options=["-arch=compute_90a"])["k"]
    queue.launch(kernel, 1, 128, x := queue.zeros(128, np.int32))
    assert x.numpy().all()
