import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE, each
from kfuse.frontends.module_variables import variables_reached
from kfuse.frontends.ptx import parse_ptx

SOURCE = """
__constant__ float table[4] = {1, 2, 3, 4};
namespace stats { __device__ int calls; namespace inner { __device__ double scale = 0.5; } }
namespace { __device__ int hidden = 7; }
__device__ float unused[2][3];
__device__ int* alias = &stats::calls;
__device__ __noinline__ float weight(int i) { return table[i & 3] * FACTOR; }
KERNEL apply(const float* x, float* out, int n) { ID; if (i < n) out[i] = x[i] * weight(i); }
KERNEL count() { stats::calls += hidden++; }
KERNEL count_through() { *alias += 100; }
KERNEL report(double* out) { *out = stats::calls * stats::inner::scale; }
"""
IR = """
@bias = addrspace(4) externally_initialized constant float 2.0
@fixed = addrspace(4) constant float 3.0
define ptx_kernel void @apply(ptr %out) {
  %bias = load float, ptr addrspace(4) @bias
  store float %bias, ptr %out
  ret void
}"""
N = 1000
TABLE = np.resize(np.float32([1, 2, 3, 4]), N)


def compiled(factor=1):
    return kfuse.Program.from_cuda(PRELUDE + SOURCE, options=[f"-DFACTOR={factor}"])


@pytest.fixture
def program():
    return compiled()


def test_variables_start_with_their_initial_values(queue, program):
    assert queue.variable(program, "table", np.float32).numpy().tolist() == [1, 2, 3, 4]
    assert queue.variable(program, "stats::inner::scale", np.float64, ()).numpy() == 0.5
    assert queue.variable(program, "_ZN5stats5callsE", np.int32).item() == 0
    assert queue.variable(program, "hidden", np.int32).item() == 7
    assert_array_equal(queue.variable(program, "unused", np.float32, (2, 3)).numpy(), np.zeros((2, 3)))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_constant_table_changes_between_two_launches(queue, program, fuse):
    x, first, second = queue.array(np.ones(N, np.float32)), queue.empty(N, np.float32), queue.empty(N, np.float32)
    table = queue.variable(program, "table", np.float32)
    with queue.fusion(fuse):
        each(queue, program["apply"], N, x, first)
        queue.copy(table, np.float32([10, 20, 30, 40]))
        each(queue, program["apply"], N, first, second)
        table[0] = 0
    assert_array_equal(first.numpy(), TABLE)
    assert_array_equal(second.numpy(), 10 * TABLE**2)
    assert table.numpy().tolist() == [0, 20, 30, 40]


def test_kernels_queues_and_the_host_share_one_copy(queue, device, program):
    out, calls = queue.zeros(1), kfuse.Queue(device).variable(program, "stats::calls", np.int32)
    with queue.fusion():
        for name in ("count", "count_through", "count"):
            queue.launch(program[name], 1, 1)
        queue.launch(program["report"], 1, 1, out)
        assert calls.item() == 115
    assert out.item() == 57.5


def test_each_device_has_its_own_copy(program):
    cpu, sim = (kfuse.Queue(name).variable(program, "hidden", np.int32) for name in ("cpu", "sim"))
    cpu[0] = 1
    assert (cpu.item(), sim.item()) == (1, 7)


def test_programs_with_the_same_names_fuse_and_keep_their_own_variables(queue):
    one, other = compiled(1), compiled(3)
    queue.fill(queue.variable(other, "table", np.float32), 5)
    x, out = queue.array(np.ones(N, np.float32)), queue.empty(N, np.float32)
    with queue.fusion() as region:
        each(queue, one["apply"], N, x, out)
        each(queue, other["apply"], N, out, out)
    assert_array_equal(out.numpy(), 15 * TABLE)
    assert [kernel.member_names for kernel in region.report.kernels] == [("apply", "apply")]


def test_a_variable_of_llvm_ir(queue):
    program, out = kfuse.Program.from_llvm(IR), queue.zeros(1, np.float32)
    queue.fill(queue.variable(program, "bias", np.float32), 9)
    queue.launch(program["apply"], 1, 1, out)
    assert out.item() == 9
    with pytest.raises(kfuse.LaunchError, match=r"no variable 'fixed'; the program has bias$"):
        queue.variable(program, "fixed", np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("calls", "i4"), "no variable 'calls'; the program has .*stats::calls"),
        ((3, "i4"), "no variable 3"),
        (("table", "f4", 5), r"16 bytes, which do not hold float32 of shape \(5,\)"),
        (("hidden", "f8"), "4 bytes, which do not hold whole elements of float64"),
    ],
)
def test_mistakes_are_named(program, arguments, message):
    with pytest.raises(kfuse.LaunchError, match=message):
        kfuse.Queue("cpu").variable(program, *arguments)


def test_the_variables_of_a_kernel_are_found_without_lifting_it(program):
    ptx = parse_ptx(program["apply"].original_ptx)
    assert [variables_reached(ptx, name) for name in ("apply", "count_through")] == [["table"], ["alias"]]
