"""A profiler shows the name of the PTX entry."""

import re

import numpy as np
import pytest
from numba import cuda as numba_cuda

import kfuse
from harness import PRELUDE, each, gpu_fixture
from kfuse.fusion.emission.naming import LONGEST_NAME, kernel_name

SOURCE = """
namespace ops { template <class T> __global__ void scale(T* a, int n) { ID; if (i < n) a[i] *= 3; } }
namespace { __global__ void add_one(int* a, int n) { ID; if (i < n) a[i] += 1; } }
KERNEL negate(int* a, int n) { ID; if (i < n) a[i] = -a[i]; }
"""
N = 256


@pytest.fixture(scope="module")
def k():
    return kfuse.Program.from_cuda(PRELUDE + SOURCE, instantiate=["ops::scale<int>"])


device = gpu_fixture()


def entries(region):
    return [re.search(r"\.entry (\S+)\(", kernel.ptx)[1] for kernel in region.report.kernels]


@pytest.mark.parametrize(
    ("members", "name"),
    [
        (["first_moment", "descend", "first_moment", "descend"], "fused_first_moment__descend"),
        (["ns::apply<Add, 4>", "ns::apply<Mul, 4>"], "fused_ns_apply_Add_4__ns_apply_Mul_4"),
        (["cupy_add__float32_float32", "__main__::step"], "fused_cupy_add_float32_float32__main_step"),
        (["étape", "update_ρ", "Δt", "λ"], "fused_etape__update_rho__Delta_t__lambda"),  # noqa: RUF001
        (["加", "乘"], "fused_u52a0__u4e58"),
        (["$", '"\n;', "\udc80"], "fused_kernel__udc80"),
        ([f"lib::map<lib::{'Long' * 30}<{k}>>" for k in range(3)] + ["sum"], "fused_map__sum"),
        (["x" * 500, "last"], f"fused_{'x' * 40}__last"),
    ],
)
def test_any_spelling_gives_a_readable_identifier(members, name):
    assert kernel_name(members) == name


def test_a_long_name_keeps_whole_members_and_counts_the_rest():
    members = [f"stage_{k}" for k in range(128)]
    name = kernel_name(members)
    *shown, rest = name.removeprefix("fused_").split("__")
    assert LONGEST_NAME - 10 < len(name) <= LONGEST_NAME
    assert (shown, rest) == (members[: len(shown)], f"and_{128 - len(shown)}_more")


def test_the_entry_is_named_after_cuda_kernels_copies_and_fills(queue, k):
    a, b = queue.zeros(N, np.int32), queue.zeros(N, np.int32)
    with queue.fusion() as region:
        queue.fill(a, 2)
        for name in ("ops::scale<int>", "add_one", "ops::scale<int>"):
            each(queue, k[name], N, a)
        queue.copy(b, a)
    assert entries(region) == ["fused_fill__ops_scale_int__add_one__copy"]
    assert (b.numpy() == 21).all()


def test_the_entry_is_named_after_numba_kernels_in_any_script(queue):
    @numba_cuda.jit
    def update_ρ(a):
        a[numba_cuda.grid(1)] += 1

    @numba_cuda.jit
    def 乘(a):
        a[numba_cuda.grid(1)] *= 3

    a = queue.zeros(N, np.int32)
    with queue.fusion() as region:
        queue.launch(update_ρ, 1, N, a)
        queue.launch(乘, 1, N, a)
    assert entries(region) == ["fused_update_rho__u4e58"]
    assert (a.numpy() == 3).all()


def test_kernels_side_by_side_name_each_member_once(queue, k):
    arrays = [queue.zeros(N, np.int32) for _ in range(3)]
    with queue.fusion() as region:
        for array, second in zip(arrays, ("negate", "ops::scale<int>", "negate"), strict=True):
            each(queue, k["add_one"], N, array)
            each(queue, k[second], N, array)
    assert entries(region) == ["fused_add_one__negate__ops_scale_int"]
    assert [array.numpy()[0] for array in arrays] == [-1, 3, -1]
