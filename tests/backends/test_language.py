"""What one thread can do in CUDA C++, on every device."""

import ctypes

import numpy as np
import pytest

from kfuse.errors import CompileError, DeviceError

RANDOM = np.random.default_rng(0)


def test_a_local_array_with_a_computed_index(run):
    source = """KERNEL(int* rows) {
        int row[16];
        for (int n = 0; n < 16; n++) {
            int value = rows[16 * I + n], at = n;
            for (; at && row[at - 1] > value; at--) row[at] = row[at - 1];
            row[at] = value;
        }
        for (int n = 0; n < 16; n++) rows[16 * I + n] = row[n];
    }"""
    rows = RANDOM.integers(-99, 99, (150, 16), np.int32)
    expected = np.sort(rows)
    run(source, 3, 50, rows)
    np.testing.assert_array_equal(rows, expected)


def test_vector_types(run):
    source = """KERNEL(float4* f, uchar4* c, double2* d) {
        float4 a = f[I]; uchar4 b = c[I]; double2 e = d[I];
        f[I] = make_float4(a.w, a.z, a.y, a.x), c[I] = make_uchar4(b.w, b.z, b.y, b.x), d[I] = make_double2(e.y, e.x);
    }"""
    arrays = [RANDOM.integers(0, 256, (90, lanes)).astype(dtype) for lanes, dtype in ((4, "f4"), (4, "u1"), (2, "f8"))]
    expected = [array[:, ::-1].tolist() for array in arrays]
    run(source, 2, 45, *arrays)
    assert [array.tolist() for array in arrays] == expected


def test_a_struct_by_value(run):
    source = """struct Line { char sign; double slope; short offsets[3]; };
    KERNEL(bool negate, Line line, double* out) {
        out[I] = (negate ? -1 : 1) * line.sign * line.slope * I + line.offsets[I % 3];
    }"""
    layout = np.dtype([("sign", "i1"), ("slope", "f8"), ("offsets", "i2", 3)], align=True)
    run(source, 1, 10, True, np.array([(2, 0.25, (-1, 2, 3))], layout)[0], out := np.zeros(10))
    np.testing.assert_array_equal(out, -0.5 * np.arange(10) + np.resize([-1, 2, 3], 10))


def test_recursion_and_function_pointers(run):
    source = """
    __device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __device__ __noinline__ int plus_id(int n) { return n + 100 * I; }
    KERNEL(int* x) {
        int (*volatile chosen)(int) = x[I] % 2 ? fibonacci : plus_id;
        __syncthreads();
        x[I] = chosen(x[I]);
    }"""
    run(source, 2, 5, x := np.arange(10, dtype=np.int32))
    assert x.tolist() == [0, 1, 202, 2, 404, 5, 606, 13, 808, 34]


def test_half(run):
    source = """#include <cuda_fp16.h>
    KERNEL(const double* x, __half* out, __half2* sum) {
        __half a = __double2half(x[I]), b = __float2half(x[I ^ 1]);
        __half2 pair = __hmul2(__halves2half2(a, b), __halves2half2(b, b));
        __half results[] = {a, __hadd(a, b), __hfma(a, b, a), pair.x, pair.y, __hmax(a, b), __int2half_rn(2040 + I)};
        for (int n = 0; n < 7; n++) out[n * 200 + I] = results[n];
        atomicAdd(sum, __floats2half2_rn(1, -2)), atomicAdd(&sum[1].y, __half(1));
    }"""
    x = RANDOM.normal(size=200) * 10.0 ** RANDOM.integers(-6, 2, 200)
    run(source, 2, 100, x, out := np.zeros((7, 200), np.float16), total := np.zeros(4, np.float16))
    a, b = x.astype("f2").astype("f8"), x[np.arange(200) ^ 1].astype("f4").astype("f2").astype("f8")
    expected = [a, a + b, a * b + a, a * b, b * b, np.maximum(a, b), 2040 + np.arange(200)]
    np.testing.assert_array_equal(out, np.array(expected).astype("f2"))
    assert total.tolist() == [200, -400, 0, 200]


def to_bfloat(values):
    """Round doubles to eight significant bits, or to a multiple of the smallest subnormal."""
    unit = 2.0 ** np.maximum(np.frexp(values)[1] - 8, -133)
    return np.round(values / unit) * unit


def test_bfloat16(run):
    source = """#include <cuda_bf16.h>
    KERNEL(const float* x, float* out) {
        __nv_bfloat16 a = __float2bfloat16(x[I]), b = __float2bfloat16(x[I ^ 1]);
        __nv_bfloat162 pair = __hadd2(__floats2bfloat162_rn(x[I], 1), __halves2bfloat162(b, b));
        __nv_bfloat16 results[] = {a, __hmul(a, b), __hfma(a, b, a), pair.x, pair.y, __hneg(a)};
        for (int n = 0; n < 6; n++) out[n * 200 + I] = __bfloat162float(results[n]);
    }"""
    x = np.array([1e-39, 3, 1 + 2**-8, 1 + 3 * 2**-8, *RANDOM.normal(size=196)], np.float32)
    run(source, 2, 100, x, out := np.zeros((6, 200), np.float32))
    a = to_bfloat(x.astype("f8"))
    b = a[np.arange(200) ^ 1]
    np.testing.assert_array_equal(out, to_bfloat(np.array([a, a * b, a * b + a, a + b, 1 + b, -a])))


def test_device_and_constant_variables_last_between_launches(run):
    source = """
    __constant__ int weights[3] = {1, 10, 100};
    __device__ int total = 5;
    KERNEL(int* before) { *before = total; total += weights[total % 3]; }"""
    seen = np.zeros((3, 1), np.int32)
    for before in seen:
        run(source, 1, 1, before)
    assert seen.ravel().tolist() == [5, 105, 106]


def test_printf(run, capfd):
    source = r"""KERNEL(float x, long long big) {
        if (I == 3) printf("%d|%5.2f|%lld|%-4s|%c|%#x|%e|%u|100%%\n", -(int)I, x, big, "ab", 'z', 255, 1e10, -1);
        __syncthreads();
        if (I == 0) printf("done\n");
    }"""
    run(source, 1, 8, 1.5, -(2**40))
    ctypes.CDLL(None).fflush(None)  # a GPU prints through C's stdout
    assert capfd.readouterr().out == f"-3| 1.50|{-(2**40)}|ab  |z|0xff|1.000000e+10|4294967295|100%\ndone\n"


@pytest.mark.parametrize("device", ["cpu", "sim"])  # on a GPU, it would spoil the context for every later test
def test_a_failed_assertion_gives_its_text(run):
    source = "KERNEL(int n) { assert(I != n); }"
    with pytest.raises(DeviceError, match=r"thread \(1, 0, 0\) of block \(2, 0, 0\).*!= n` failed"):
        run(source, 3, 4, 9)
    run(source, 3, 4, 12)


def test_the_clock_advances(run):
    source = "KERNEL(long long* out) { long long start = clock64(); while ((*out = clock64() - start) < 1000) {} }"
    run(source, 1, 1, out := np.zeros(1, np.int64))
    assert out[0] >= 1000


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_what_the_host_cannot_emulate_is_refused_by_its_source_name(run):
    source = '__global__ void k(int* x) { asm volatile("pmevent 1;"); }'
    with pytest.raises(CompileError, match=r"^k cannot run without a GPU: the host cannot emulate"):
        run(source, 1, 1, np.zeros(1, np.int32))
