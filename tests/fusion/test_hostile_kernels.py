"""Kernels that aim at the corners of the proofs behind element-wise fusion."""

import numpy as np
import pytest

import kfuse
from fusion.producers import INDEX, N, X, check_fused, kernel, then_increment
from harness import fused, groups, reasons


@pytest.mark.parametrize(
    "body",
    [
        "for (unsigned j = i; j < n; j += threads) y[j] = x[j];",
        "for (size_t j = i; j < n; j += threads) y[j] = x[j];",
        "for (int j = n - 1 - i; j >= 0; j -= threads) y[j] = x[j];",
        "int c = (n + threads - 1) / threads; for (int j = i * c; j < min(n, i * c + c); j++) y[j] = x[j];",
        "for (int *p = x + i, *q = y + i; p < x + n; p += threads, q += threads) *q = *p;",
    ],
    ids=["unsigned", "size_t", "downwards", "chunks", "pointers"],
)
def test_a_loop_becomes_points(queue, body):
    check_fused(*then_increment(queue, kernel(body), blocks=3, block=32), X + 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = x[(i ^ 0x155) & 511];", X[(INDEX ^ 0x155) & 511]),
        ("y[i] = x[(signed char)i + 128];", X[INDEX.astype(np.int8).astype(int) + 128]),
        ("y[i] = x[(i - 500) / -3 + 200];", X[np.trunc((INDEX - 500) / -3).astype(int) + 200]),
        ("y[i] = unsigned(i - 1) < 5u ? x[i - 1] : 9;", np.where((INDEX >= 1) & (INDEX < 6), np.roll(X, 1), 9)),
        ("int a[8]; for (int k = 0; k < 8; k++) a[k] = x[i] * k; y[i] = a[x[i] & 7];", X * (X & 7)),
        ("if (x == y) y[i] = 1; else y[i] = x[i];", X),
    ],
    ids=["masks", "narrowing", "negative-division", "range-check", "local-array", "pointer-comparison"],
)
def test_integers_keep_their_meaning(queue, body, expected):
    check_fused(*then_increment(queue, kernel(f"if (i < n) {{ {body} }}")), expected + 1)


def test_a_second_counter_wraps(queue):
    step = 0x9E3779B97F4A7C15
    body = "size_t h = i * c; for (int j = i; j < n; j += threads, h += threads * c) y[j] = h >> 40;"
    expected = np.array([j * step % 2**64 >> 40 for j in range(N)])
    check_fused(*then_increment(queue, kernel(body, ", size_t c"), step, blocks=1), expected + 1)


def test_a_null_pointer_is_part_of_the_plan(queue):
    optional = kernel("if (i < n) y[i] = x[i] + (bias ? bias[i] : 7);", ", int* bias")
    check_fused(*then_increment(queue, optional, None), X + 8)
    check_fused(*then_increment(queue, optional, queue.array(X)), 2 * X + 1)


def test_a_store_through_the_distance_between_two_arrays_is_seen(queue):
    result, report = then_increment(queue, kernel("if (i < n) x[i + (y - x)] = x[i];"))
    np.testing.assert_array_equal(result, X + 1)
    assert len(report.kernels) == 2


LLVM_KERNEL = """
target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @put(ptr %words, ptr %flags) {{
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %i = zext i32 %thread to i64
  %word = getelementptr i64, ptr %words, i64 %i
  %flag = getelementptr i32, ptr %flags, i64 %i
  {body}
  ret void
}}
"""
ALIGNED_OR_NOT = """
  %loaded = load i32, ptr %flag
  %is_aligned = icmp sgt i32 %loaded, 0
  br i1 %is_aligned, label %{}, label %{}
aligned:
  %real = sitofp i64 %i to double
  store double %real, ptr %word, align 8
  br label %done
unaligned:
  store i64 %i, ptr %word, align 1
  br label %done
done:
"""


def llvm_kernel(body):
    return kfuse.Program.from_llvm(LLVM_KERNEL.format(body=body))["put"]


@pytest.mark.parametrize("value", ["{i8, i32} {i8 1, i32 2}", "{i32, i8} {i32 1, i8 2}"])
def test_a_store_leaves_a_structs_padding_alone(queue, value):
    put = llvm_kernel(f"store {value}, ptr %word, align 8")

    def script(words, copies):
        queue.launch(put, 1, 64, words, None)
        queue.copy(copies, words)

    result = fused(queue, script, words=np.full(64, -1), copies=np.full(64, 0))
    assert (result.copies.view(np.uint8) == 255).sum() == 3 * 64


def test_a_copied_struct_has_the_same_padding_as_unfused(queue):
    put = llvm_kernel(
        """%from = getelementptr i64, ptr %flags, i64 %i
        %struct = load {i8, i32}, ptr %from, align 8
        store {i8, i32} %struct, ptr %word, align 8"""
    )

    def script(words, structs):
        queue.fill(structs, 0x0101_0101_0101_0101)
        queue.launch(put, 1, 64, words, structs)

    result = fused(queue, script, words=np.full(64, -1), structs=np.full(64, 0))
    assert reasons(result) == [kfuse.Reason.OPAQUE_KERNEL]


def test_a_read_of_three_bytes_finds_its_place_in_a_recomputed_word():
    queue = kfuse.Queue("sim")
    put = llvm_kernel("%scaled = mul i64 %i, 21474836483  store i64 %scaled, ptr %word, align 8")
    take = llvm_kernel(
        """%upper = getelementptr i8, ptr %word, i64 4  %next = getelementptr i8, ptr %word, i64 8
        %three = load i24, ptr %upper, align 4  %four = load i32, ptr %next, align 4
        %wide = zext i24 %three to i32  %sum = add i32 %wide, %four  store i32 %sum, ptr %flag"""
    )

    def script(sums):
        words = queue.empty(64, np.int64)
        queue.launch(put, 1, 64, words, None)
        queue.launch(take, 1, 63, words, sums)

    result = fused(queue, script, sums=np.zeros(63, np.int32))
    assert (groups(result), result.sums.tolist()) == ([[0, 1]], [5 * i + 3 * (i + 1) for i in range(63)])


@pytest.mark.parametrize(("arms", "flag"), [(("aligned", "unaligned"), 0), (("unaligned", "aligned"), 1)])
def test_a_store_that_does_not_run_promises_no_alignment(queue, arms, flag):
    put = llvm_kernel(ALIGNED_OR_NOT.format(*arms))

    def script(data, flags):
        queue.fill(flags, flag)
        queue.launch(put, 1, 64, data[1:], flags)

    result = fused(queue, script, data=np.zeros(1 + 8 * 64, np.uint8), flags=np.zeros(64, np.int32))
    assert (groups(result), result.data[1::8].tolist()) == ([[0, 1]], list(range(64)))
