"""What Numba kernels can say, against NumPy."""

import cmath
import ctypes
import math

import numpy as np
import pytest
from numba import cuda, float32, int32
from numba.cuda import libdevice, random
from numpy.testing import assert_allclose, assert_array_equal

import kfuse
from frontends.numba_support import run

WARP = 0xFFFFFFFF
TABLE = np.array([[3, 1, 4], [1, 5, 9]], np.int16)


def test_negative_indices_and_slices(queue):
    @cuda.jit
    def mirror(x, out):
        i = cuda.grid(1)
        out[i] = x[-1 - i, -1] + x[::-1, 1:][i, 0] + x.T[0, i - 3]

    x = np.arange(24).reshape(8, 3) ** 2
    assert_array_equal(run(queue, mirror, 2, 4, x, np.zeros(8, int)), x[::-1, 2] + x[::-1, 1] + np.roll(x[:, 0], 3))


def test_reshaping(queue):
    @cuda.jit
    def corner(x, out):
        out[0] = x.reshape((3, 4))[2, 1] + x.view(np.int32)[2]

    assert run(queue, corner, 1, 1, np.arange(12), np.zeros(1, int)) == 10


def test_device_functions_closures_and_constants(queue):
    def make(shift):
        @cuda.jit(device=True)
        def split(value):
            return value // 3, value % 3

        @cuda.jit(lineinfo=True)
        def look_up(value):
            row, column = split(value)
            return cuda.const.array_like(TABLE)[row, column]

        @cuda.jit(lineinfo=True)
        def kernel(out):
            def shifted(value):
                return value + shift

            i = cuda.grid(1)
            out[i] = shifted(look_up(i)) * TABLE[split(i)]

        return kernel

    for shift in (1, 20):
        assert_array_equal(run(queue, make(shift), 1, 6, np.zeros(6, int)), ((TABLE + shift) * TABLE).ravel())


@cuda.jit(device=True)
def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


def test_recursion(queue):
    @cuda.jit
    def table(out):
        out[cuda.grid(1)] = fibonacci(cuda.grid(1))

    assert list(run(queue, table, 1, 8, np.zeros(8, int))) == [0, 1, 1, 2, 3, 5, 8, 13]


def test_an_exception_ends_only_its_thread(queue):
    @cuda.jit(device=True)
    def check(i):
        if i == 2:
            raise ValueError("two")

    @cuda.jit
    def mark(out):
        check(cuda.grid(1))
        out[cuda.grid(1)] = True

    assert list(run(queue, mark, 1, 4, np.zeros(4, bool))) == [True, True, False, True]


def test_grid_stride_loops(queue):
    @cuda.jit
    def number(out):
        (x, y), (width, height) = cuda.grid(2), cuda.gridsize(2)
        for i in range(y, out.shape[0], height):
            for j in range(x, out.shape[1], width):
                out[i, j] += i * out.shape[1] + j

    assert_array_equal(run(queue, number, (2, 3), (4, 2), np.zeros((13, 21), int)).ravel(), np.arange(13 * 21))


def test_local_and_shared_arrays(queue):
    @cuda.jit
    def shuffle(x, out):
        own, tile = cuda.local.array(4, int32), cuda.shared.array((32, 4), int32)
        t = cuda.threadIdx.x
        for k in range(4):
            own[(k + t) % 4] = x[cuda.blockIdx.x, t, k]
        for k in range(4):
            tile[t, k] = own[k]
        cuda.syncthreads()
        out[cuda.blockIdx.x, t] = tile[-1 - t, 0]

    x, t = np.arange(256, dtype=np.int32).reshape(2, 32, 4), np.arange(32)[::-1]
    assert_array_equal(run(queue, shuffle, 2, 32, x, np.zeros((2, 32), np.int32)), x[:, t, -t % 4])


def test_dynamic_shared_arrays_alias_and_know_their_size(queue):
    @cuda.jit(device=True)
    def last_word():
        return cuda.shared.array(0, int32)[-1]

    @cuda.jit
    def fill(out):
        words = cuda.shared.array(0, np.uint32)
        for k in range(cuda.threadIdx.x, words.size, cuda.blockDim.x):
            words[k] = k
        cuda.syncthreads()
        out[cuda.grid(1)] += last_word()

    out = queue.zeros(64, np.int32)
    for _ in range(2):
        with queue.fusion() as region:
            queue.launch(fill, 2, 32, out, shared_bytes=400)
            queue.launch(fill, 2, 32, out, shared_bytes=40)
    assert_array_equal(out.numpy(), 2 * (99 + 9))
    assert len(region.report.kernels) == (2 if queue.device == "cpu" else 1)


ATOMICS = {
    "add": np.add,
    "sub": np.subtract,
    "max": np.maximum,
    "min": np.minimum,
    "nanmax": np.fmax,
    "nanmin": np.fmin,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@pytest.mark.parametrize("name", ATOMICS)
def test_atomic_reductions(queue, name):
    names = {"cuda": cuda}
    exec(f"def reduce(x, out): i = cuda.grid(1); cuda.atomic.{name}(out, i % 4, x[i])", names)
    reduce = cuda.jit(names["reduce"])

    for dtype in (np.int32, np.uint64) if name in ("and_", "or_", "xor") else (np.int32, np.float32, np.float64):
        x, start = np.random.default_rng(1).integers(-99, 99, 64).astype(dtype), np.full(4, 77, dtype)
        if name.startswith("nan") and dtype != np.int32:
            x[5] = start[2] = np.nan
        expected = ATOMICS[name].reduce([start, *x.reshape(-1, 4)])
        assert_array_equal(run(queue, reduce, 2, 32, x, start), expected)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_atomic_counters_and_exchanges(queue, dtype):
    @cuda.jit
    def count(out):
        cuda.atomic.inc(out, 0, 9)
        cuda.atomic.dec(out, 1, 9)
        cuda.atomic.add(out, 3, cuda.atomic.exch(out, 2, 5))
        if cuda.atomic.cas(out, 4, 0, 8) == 0:
            cuda.atomic.add(out, 5, 1)

    assert list(run(queue, count, 2, 32, np.zeros(6, dtype))) == [4, 6, 5, 5 * 63, 8, 1]


def test_warp_operations(queue):
    @cuda.jit
    def exchange(x, out):
        lane, value = cuda.laneid, x[cuda.laneid]
        out[0, lane] = cuda.shfl_sync(WARP, value, 5)
        out[1, lane] = cuda.shfl_up_sync(WARP, value * 0.5, 1) * 2
        out[2, lane] = cuda.shfl_down_sync(WARP, float32(value), 2)
        out[3, lane] = cuda.shfl_xor_sync(WARP, int32(value), 1)
        cuda.syncwarp(WARP)
        out[4, lane] = cuda.ballot_sync(WARP, lane < 4)
        out[5, lane] = 4 * cuda.all_sync(WARP, lane < 4) + 2 * cuda.any_sync(WARP, lane < 4) + cuda.eq_sync(WARP, True)
        out[6, lane] = cuda.popc(cuda.match_any_sync(WARP, lane // 8))
        out[7, lane] = 2 * cuda.match_all_sync(WARP, x[0])[1] + cuda.match_all_sync(WARP, value)[1]
        out[8, lane] = cuda.popc(cuda.lanemask_lt())

    lanes = np.arange(32)
    x = lanes * lanes
    expected = [25, np.r_[x[0], x[:-1]], np.r_[x[2:], x[-2:]], x[lanes ^ 1], 15, 3, 8, 2, lanes]
    assert_array_equal(run(queue, exchange, 1, 32, x, np.zeros((9, 32), int)), np.broadcast_arrays(*expected))


def test_barriers_that_count(queue):
    @cuda.jit
    def poll(out):
        t = cuda.threadIdx.x
        out[t, 0] = cuda.syncthreads_count(t % 3)
        out[t, 1], out[t, 2] = cuda.syncthreads_and(t), cuda.syncthreads_or(t)
        cuda.threadfence_block()
        cuda.threadfence()

    assert_array_equal(run(queue, poll, 1, 64, np.zeros((64, 3), int)), [[42, 0, 1]] * 64)


def test_printing(queue, capfd):
    @cuda.jit
    def greet(x):
        print("100% !dbg !1", cuda.grid(1), x[0], True)

    run(queue, greet, 1, 1, np.array([1.5], np.float32))
    queue.wait()
    ctypes.CDLL(None).fflush(None)  # a GPU prints through C's stdout
    assert capfd.readouterr().out == "100% !dbg !1 0 1.500000 True\n"


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_maths(queue, dtype, tolerance):
    @cuda.jit
    def evaluate(x, out):
        i = cuda.grid(1)
        v = x[i]
        out[0, i], out[1, i], out[2, i], out[3, i] = math.exp(v), math.log(v), math.sin(v), math.atan2(v, x[0])
        out[4, i], out[5, i], out[6, i], out[7, i] = v**v, v**3, math.floor(v), round(v)
        out[8, i], out[9, i] = libdevice.cbrt(v), math.frexp(v)[0]
        out[10, i] = libdevice.sincos(v)[1]

    x = np.linspace(0.25, 2.9, 16, dtype=dtype)
    expected = [np.exp(x), np.log(x), np.sin(x), np.arctan2(x, x[0]), x**x, x**3, np.floor(x), np.round(x)]
    out = run(queue, evaluate, 1, 16, x, np.zeros((11, 16), dtype))
    assert_allclose(out, [*expected, np.cbrt(x), np.frexp(x)[0], np.cos(x)], rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.complex64, 1e-5), (np.complex128, 1e-13)])
def test_complex_numbers(queue, dtype, tolerance):
    @cuda.jit
    def evaluate(z, c, out):
        i = cuda.grid(1)
        out[i] = cmath.exp(z[i]) * c + cmath.sqrt(z[i].conjugate()) / c + abs(z[i])

    z, c = (np.linspace(-1, 2, 8) + 0.7j).astype(dtype), dtype(2 - 1j)
    expected = np.exp(z) * c + np.sqrt(z.conj()) / c + abs(z)
    assert_allclose(run(queue, evaluate, 1, 8, z, c, np.zeros_like(z)), expected, rtol=tolerance)


def test_half_floats(queue):
    @cuda.jit
    def evaluate(x, y, out):
        i = cuda.grid(1)
        out[i] = -(x[i] * y) if x[i] < y else float32(x[i] + y) * 3

    x, y = np.linspace(-3, 3, 32, dtype=np.float16), np.float16(0.3)
    expected = np.where(x < y, -(x * y), (x + y).astype(np.float64) * 3).astype(np.float16)
    assert_array_equal(run(queue, evaluate, 1, 32, x, y, np.zeros_like(x)), expected)


def test_random_states_advance(queue):
    @cuda.jit
    def draw(states, out):
        i = cuda.grid(1)
        out[i] = random.xoroshiro128p_uniform_float64(states, i)

    seeds = np.random.default_rng(2).integers(1, 2**63, (32, 2), np.uint64)
    states, (low, high) = queue.array(seeds.view(random.xoroshiro128p_dtype).ravel()), seeds.T
    for _ in range(2):
        assert_array_equal(run(queue, draw, 1, 32, states, np.zeros(32)), ((low + high) >> 11) * 2.0**-53)
        high = high ^ low
        low, high = (low << 55 | low >> 9) ^ high ^ high << 14, high << 36 | high >> 28


def divide_and_root(x, y, out):
    i = cuda.grid(1)
    out[0, i], out[1, i], out[2, i] = x[i] / y[i], math.sqrt(x[i]), x[i] * y[i]


def operands():
    x, y = np.random.default_rng(3).uniform(0.5, 2, (2, 256)).astype(np.float32)
    x[0] = 1e-40
    return x, y, np.zeros((3, 256), np.float32)


def test_division_and_roots_are_precise_and_keep_subnormals(queue):
    x, y, out = operands()
    assert_array_equal(run(queue, cuda.jit(divide_and_root), 1, 256, x, y, out), [x / y, np.sqrt(x), x * y])


def test_fastmath_flushes_only_in_its_own_kernel(queue):
    x, y, fast = map(queue.array, operands())
    precise = queue.empty_like(fast)
    with queue.fusion() as region:
        queue.launch(cuda.jit(fastmath=True)(divide_and_root), 1, 256, x, y, fast)
        queue.launch(cuda.jit(divide_and_root), 1, 256, x, y, precise)
    assert len(region.report.kernels) == 1
    assert not fast.numpy()[:, 0].any() and precise.numpy()[:, 0].all()
    assert_allclose(fast.numpy()[:, 1:], precise.numpy()[:, 1:], rtol=1e-6)


def test_launch_bounds_and_register_limits_reach_the_assembler():
    queue = kfuse.Queue("sim")
    for options, directive in [
        ({"launch_bounds": (256, 2)}, ".minnctapersm 2"),
        ({"max_registers": 40}, ".maxnreg 40"),
    ]:
        with queue.fusion(False) as region:
            run(queue, cuda.jit(**options)(divide_and_root), 1, 256, *operands())
        assert directive in region.report.kernels[0].ptx
    with pytest.raises(kfuse.LaunchError, match="at most 128 threads"):
        run(queue, cuda.jit(launch_bounds=128)(divide_and_root), 1, 256, *operands())
