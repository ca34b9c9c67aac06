"""Shared memory, barriers, warp operations and atomics, from CUDA C++, on every device."""

import numpy as np
import pytest

T = np.arange(64)
LANE = T % 32


def per_thread(run, expressions, guard="true", block=64):
    """Return each expression's value in each thread of one block, or -1 where the guard made the thread exit."""
    stores = "".join(f"out[{row * block} + T] = {text};" for row, text in enumerate(expressions))
    out = np.full((len(expressions), block), -1, np.int64)
    run(f"KERNEL(long long* out) {{ if (!({guard})) return; {stores} }}", 1, block, out)
    return out


def check_per_thread(run, cases, guard="true", active=True):
    for (text, expected), actual in zip(cases.items(), per_thread(run, cases, guard), strict=True):
        assert actual.tolist() == np.where(active, np.broadcast_to(expected, 64), -1).tolist(), text


@pytest.mark.parametrize("barrier", ["", "__syncthreads();"])
def test_ids_in_three_dimensions(run, barrier):
    source = """KERNEL(int* out) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, lane;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        asm("mov.u32 %0, %%laneid;" : "=r"(lane));
        BARRIER
        out[block * blockDim.x * blockDim.y * blockDim.z + thread] += 10000 * lane + 100 * block + thread;
    }""".replace("BARRIER", barrier)
    out = np.zeros((24, 70), np.int32)
    run(source, (2, 3, 4), (5, 7, 2), out)
    block, thread = np.indices(out.shape)
    np.testing.assert_array_equal(out, 10000 * (thread % 32) + 100 * block + thread)


def test_static_and_dynamic_shared_memory_do_not_overlap(run):
    source = """KERNEL(const int* x, double* sums) {
        __shared__ char signs[3];
        extern __shared__ double part[];
        if (T < 3) signs[T] = T - 1;
        part[T] = x[I];
        for (int half = blockDim.x / 2; half; half /= 2) {
            __syncthreads();
            if (T < half) part[T] += part[T + half];
        }
        if (T == 0) sums[blockIdx.x] = part[0] * signs[blockIdx.x % 3];
    }"""
    x, sums = np.arange(7 * 1024, dtype=np.int32).reshape(7, -1), np.zeros(7)
    run(source, 7, 1024, x, sums, shared_bytes=8192)
    np.testing.assert_array_equal(sums, x.sum(1) * (np.arange(7) % 3 - 1))


def test_a_pointer_that_may_be_shared_local_or_global(run):
    source = """KERNEL(int* x, int* spaces) {
        __shared__ int shared[96];
        int local[4] = {};
        int* p = T % 3 == 0 ? shared + T : T % 3 == 1 ? local + x[T] % 4 : x + T;
        shared[T] = 0;
        __syncthreads();
        *p += 1000;
        spaces[T] = __isShared(p) + 2 * __isLocal(p) + 4 * __isGlobal(p);
        __syncthreads();
        x[T] += 2 * shared[T] + 3 * local[T % 4];
    }"""
    t = np.arange(96, dtype=np.int32)
    x, spaces = t.copy(), t.copy()
    run(source, 1, 96, x, spaces)
    np.testing.assert_array_equal(x, t + np.array([2000, 3000, 1000])[t % 3])
    np.testing.assert_array_equal(spaces, 1 << t % 3)


def test_barriers_that_count_and_vote(run):
    cases = {
        "__syncthreads_count(T % 3 == 0)": 22,
        "!!__syncthreads_and(T < 63)": 0,
        "!!__syncthreads_and(T < 64)": 1,
        "!!__syncthreads_or(T == 40)": 1,
        "!!__syncthreads_or(T == 64)": 0,
    }
    check_per_thread(run, cases)


def test_threads_that_have_exited_are_not_waited_for(run):
    cases = {"__syncthreads_count(T % 2)": 10, "__ballot_sync(~0u, 1)": 2**20 - 1}
    check_per_thread(run, cases, "T < 20", T < 20)


def test_named_barriers_pass_values_from_producer_to_consumer(run):
    source = """KERNEL(int* out) {
        __shared__ int box[32];
        if (T >= 64) return;
        for (int round = 0; round < 5; round++) {
            if (T < 32) {
                box[T] = 100 * round + T;
                asm volatile("bar.arrive 1, 64;" ::: "memory");
                asm volatile("bar.sync 2, 64;" ::: "memory");
            } else {
                asm volatile("bar.sync 1, 64;" ::: "memory");
                out[32 * round + LANE] = box[31 - LANE];
                asm volatile("bar.arrive 2, 64;" ::: "memory");
            }
        }
    }"""
    out = np.zeros((5, 32), np.int32)
    run(source, 1, 96, out)
    np.testing.assert_array_equal(out, 100 * np.arange(5)[:, None] + np.arange(32)[::-1])


def test_shuffles(run):
    cases = {
        "__shfl_sync(~0u, T, 5)": T - LANE + 5,
        "__shfl_sync(~0u, T, T + 1, 8)": T - T % 8 + (T + 1) % 8,
        "__shfl_up_sync(~0u, T, 3)": np.where(LANE < 3, T, T - 3),
        "__shfl_up_sync(~0u, T, 3, 16)": np.where(T % 16 < 3, T, T - 3),
        "__shfl_down_sync(~0u, T, 7)": np.where(LANE + 7 > 31, T, T + 7),
        "__shfl_down_sync(~0u, T, 1, 4)": np.where(T % 4 == 3, T, T + 1),
        "__shfl_xor_sync(~0u, T, 21)": T ^ 21,
        "__shfl_xor_sync(~0u, T, 8, 8)": T & ~8,  # a segment may read earlier ones, but not later ones
        "__shfl_xor_sync(~0u, T * 0.5f, 1) * 2": T ^ 1,
        "__shfl_xor_sync(~0u, (long long)T << 40, 2)": (T ^ 2) << 40,
        """[] { int in_range; asm volatile(
            "{ .reg .pred p; .reg .b32 v; shfl.sync.down.b32 v|p, %1, 4, 31, -1; selp.b32 %0, 1, 0, p; }"
            : "=r"(in_range) : "r"(T)); return in_range; }()""": LANE < 28,
    }
    check_per_thread(run, cases)


def test_votes_matches_and_reductions(run):
    cases = {
        "__ballot_sync(~0u, T % 4 == 0)": 0x1111_1111,
        "!!__all_sync(~0u, T < 40)": T < 32,
        "!!__any_sync(~0u, T == 40)": T >= 32,
        "!!__uni_sync(~0u, T > 40)": T < 32,
        "__match_any_sync(~0u, T / 8)": 0xFF << (LANE & ~7),
        "__match_any_sync(~0u, (long long)(T % 2) << 32)": 0x5555_5555 << T % 2,
        "[] { int same; return __match_all_sync(~0u, T / 40, &same) + 1ll * !!same; }()": (T < 32) * 2**32,
        "__reduce_add_sync(~0u, T)": np.where(T < 32, T[:32].sum(), T[32:].sum()),
        "__reduce_min_sync(~0u, 5 - (int)T)": 5 - (T | 31),
        "__reduce_max_sync(~0u, 5 - T)": np.where(T < 32, 2**32 - 1, 2**32 - 27),
        "__reduce_xor_sync(~0u, 1u << LANE)": 2**32 - 1,
        '[] { unsigned mask; asm("mov.u32 %0, %%lanemask_lt;" : "=r"(mask)); return mask; }()': (1 << LANE) - 1,
    }
    check_per_thread(run, cases)


def test_halves_of_a_warp_that_diverge(run):
    cases = {
        "T % 2 ? __ballot_sync(0xAAAAAAAA, LANE < 8) : __shfl_xor_sync(0x55555555, T, 2)": np.where(T % 2, 0xAA, T ^ 2),
        "__reduce_add_sync(0xFFFF << (T & 16), 1)": 16,
        "LANE < 5 ? __activemask() : 0": np.where(LANE < 5, 31, 0),
    }
    check_per_thread(run, cases)


def test_syncwarp_orders_shared_memory_in_a_partial_warp(run):
    source = """KERNEL(int* out) {
        __shared__ int box[40];
        box[T] = T;
        __syncwarp(T < 32 ? ~0u : 0xFF);
        out[T] = box[T ^ 7];
    }"""
    run(source, 1, 40, out := np.zeros(40, np.int32))
    np.testing.assert_array_equal(out, np.arange(40) ^ 7)


def test_a_thread_may_spin_on_another_of_its_block(run):
    source = """KERNEL(volatile int* turn, int* order) {
        while (*turn != 63 - T) __nanosleep(20);
        order[63 - T] = T;
        __threadfence();
        *turn = 64 - T;
    }"""
    run(source, 1, 64, np.zeros(1, np.int32), order := np.zeros(64, np.int32))
    np.testing.assert_array_equal(order, T[::-1])


def test_a_lock_made_of_atomics(run):
    source = """KERNEL(int* lock, volatile int* total) {
        while (atomicCAS(lock, 0, 1)) {}
        __threadfence();
        *total = *total + I;
        __threadfence();
        atomicExch(lock, 0);
    }"""
    run(source, 6, 40, np.zeros(1, np.int32), total := np.zeros(1, np.int32))
    assert total[0] == sum(range(240))


def test_atomics(run):
    source = """KERNEL(int* s, unsigned* u, unsigned long long* wide, float* f, double* d) {
        __shared__ int count;
        int i = I;
        if (T == 0) count = 0;
        __syncthreads();
        atomicAdd_block(&count, 1);
        atomicAdd(s, i), atomicSub_system(s + 1, 2), atomicMin(s + 2, 7 - i), atomicMax(s + 3, i - 7);
        atomicOr(u, 1u << i % 20), atomicXor(u + 1, i), atomicInc(u + 2, 6), atomicDec(u + 3, 6);
        atomicAdd(wide, 1ull << 33), atomicMax(wide + 1, (unsigned long long)i << 32);
        atomicAdd(f, 0.5f), atomicAdd(d, 0.25);
        __syncthreads();
        if (T == 0) atomicAdd(s + 4, count);
    }"""
    n = 50 * 99
    s, u, wide = np.zeros(5, np.int32), np.zeros(4, np.uint32), np.zeros(2, np.uint64)
    run(source, 50, 99, s, u, wide, f := np.zeros(1, np.float32), d := np.zeros(1))
    assert s.tolist() == [sum(range(n)), -2 * n, 8 - n, n - 8, n]
    assert u.tolist() == [2**20 - 1, np.bitwise_xor.reduce(np.arange(n)), n % 7, -n % 7]
    assert (wide.tolist(), f[0], d[0]) == ([n << 33, n - 1 << 32], n / 2, n / 4)


def test_atomic_float_addition_flushes_only_in_global_memory(run):
    source = """KERNEL(float tiny, float* sums) {
        __shared__ float shared;
        shared = 0;
        atomicAdd(sums, tiny), atomicAdd(&shared, tiny);
        sums[2] = atomicAdd(sums + 1, 2.0f), sums[3] = shared;
    }"""
    run(source, 1, 1, 2.0**-140, sums := np.array([0, 1, 0, 0], np.float32))
    assert sums.tolist() == [0, 3, 1, 2.0**-140]
