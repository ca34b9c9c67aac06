"""A store of a float's low bits takes those bits. The assembler of CUDA 13.0 would convert the value."""

import re

import numpy as np
import pytest

from harness import cuda, each, fused, groups
from kfuse.backends.nvptx.narrow_stores import truncate_before_storing

SOURCE = """
#include <cuda_fp16.h>
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
#define TWICE(name, Real) KERNEL name(const Real* a, Real* b, int n) { ID; if (i < n) b[i] = a[i] + a[i]; }
#define LOW(name, Wide, Narrow) KERNEL name(const Wide* a, Narrow* b, int n) { ID; if (i < n) b[3 * i] = a[i]; }
TWICE(twice_2, __half) TWICE(twice_4, float) TWICE(twice_8, double)
LOW(low_2_1, u16, u8) LOW(low_4_1, u32, u8) LOW(low_4_2, u32, u16)
LOW(low_8_1, u64, u8) LOW(low_8_2, u64, u16) LOW(low_8_4, u64, u32)
"""


@pytest.mark.parametrize(("wide", "narrow"), [(2, 1), (4, 1), (4, 2), (8, 1), (8, 2), (8, 4)])
def test_a_fused_reader_stores_the_low_bits_of_a_float(queue, wide, narrow):
    def script(a, out):
        t = queue.empty_like(a)
        each(queue, cuda(SOURCE)[f"twice_{wide}"], a.size, a, t)
        each(queue, cuda(SOURCE)[f"low_{wide}_{narrow}"], a.size, t, out)

    a = np.random.default_rng(0).uniform(1, 100, 99).astype(f"f{wide}")
    result = fused(queue, script, a=a, out=np.zeros(3 * a.size, f"u{narrow}"))
    assert groups(result) == [[0, 1]]
    np.testing.assert_array_equal(result.out[::3], (a + a).view(f"u{narrow}")[:: wide // narrow])
    if ptx := result.report.kernels[0].ptx:
        assert {"%low0"} == set(re.findall(rf"st\.global\.b{8 * narrow}\s+\[.*\], (%\w+)", ptx))


@pytest.mark.parametrize(
    ("store", "rewritten"),
    [
        ("st.global.b32 [%rd1+4], %r2;", None),
        ("st.global.b8 [%rd1], 0;", None),
        ("st.global.L2::cache_hint.b32 [%rd1], %r2, %rd3;", None),
        ("st.b32 [%rd1], %rd2;", "{ .reg .b32 %low0; cvt.u32.u64 %low0, %rd2; st.b32 [%rd1], %low0; }"),
        (
            "@!%p1 st.shared::cta.v2.u16 [%r1], {%rs2, %r3};",
            "{ .reg .b16 %low0; cvt.u16.u32 %low0, %r3; @!%p1 st.shared::cta.v2.u16 [%r1], {%rs2, %low0}; }",
        ),
    ],
)
def test_only_the_values_of_a_narrow_store_change(store, rewritten):
    assert truncate_before_storing(store) == (rewritten or store)
