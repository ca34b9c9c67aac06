"""Launch sequences that have made other fusers wrong, each with its exact right answer.

`fuses=True` marks those that must also become one kernel, so that refusing everything does not pass.
"""

import math

import numpy as np

from workloads import KERNELS, Launch, View, Workload, f32, flat, i32

HAZARDS = {}


def hazard(make):
    HAZARDS[make.__name__] = make
    return make


def case(arrays, launches, expected, dead=None, fuses=False, file=KERNELS / "hazards.cu"):
    return Workload(file, arrays, dead or {}, list(expected), launches, lambda xp, a: expected, 0, 1 if fuses else None)


def ints(rng, n):
    return rng.integers(-1000, 1000, n, dtype=i32)


def each(kernel, n, *args):
    return flat(kernel, n, *args, i32(n))


def part(array, start, stop=None):
    return View(array, slice(start, stop))


def windows(rng, n, offset):
    x = ints(rng, 2 * n)
    after = np.concatenate([x[:n] + 1, x[n:]])
    launches = [each("bump", n, "x", i32(1)), each("add", n, "x", part("x", offset), "out")]
    expected = {"x": after, "out": after[:n] + after[offset : offset + n]}
    return case({"x": x, "out": ints(rng, n)}, launches, expected, fuses=offset == n)


@hazard
def disjoint_views(rng, n):
    return windows(rng, n, n)


@hazard
def same_launches_with_overlapping_views(rng, n):
    return windows(rng, n, 2)


@hazard
def shift_in_place(rng, n):
    x = ints(rng, n + 1)
    launches = [each("copy", n, "x", "t"), each("copy", n, "t", part("x", 1))]
    return case({"x": x}, launches, {"x": np.concatenate([x[:1], x[:-1]])}, {"t": (n, i32)})


@hazard
def add_own_reverse(rng, n):
    x = ints(rng, n)
    launches = [each("reverse", n, "x", "t"), each("add", n, "x", "t", "x")]
    return case({"x": x}, launches, {"x": x + x[::-1]}, {"t": (n, i32)})


@hazard
def copy_before_its_source_changes(rng, n):
    x, at = ints(rng, n), rng.permutation(n).astype(i32)
    launches = [each("copy", n, "x", "a"), each("take", n, "x", "at", "b"), each("bump", n, "x", i32(1))]
    return case({"x": x, "at": at, "a": 0 * x, "b": 0 * x}, launches, {"a": x, "b": x[at], "x": x + 1})


@hazard
def diamond_with_an_unfusible_side(rng, n):
    """Fusing the first launch with the last would put a cycle in the command graph."""
    x, at = ints(rng, n), rng.permutation(n).astype(i32)
    launches = [each("bump", n, "x", i32(1)), each("take", n, "x", "at", "t"), each("add", n, "x", "t", "x")]
    return case({"x": x, "at": at}, launches, {"x": x + x[at] + 2}, {"t": (n, i32)})


@hazard
def broadcast_then_write(rng, n):
    launches = [each("spread", n, "s", "out"), Launch("negate_first", (1,), (1,), ("s",))]
    return case({"s": np.array([5], i32), "out": ints(rng, n)}, launches, {"out": np.full(n, 5), "s": np.array([-5])})


@hazard
def address_escapes(rng, n):
    x = ints(rng, n)
    launches = [
        each("copy", n, "x", "t"),
        Launch("keep_address", (1,), (1,), ("t", "table")),
        each("copy_through", n, "table", "out"),
    ]
    return case({"x": x, "out": 0 * x}, launches, {"out": x}, {"t": (n, i32), "table": (1, np.uint64)})


@hazard
def shorter_writer(rng, n):
    x = ints(rng, n + 300)
    after = np.concatenate([np.ones(n, i32), x[n:]])
    launches = [each("fill", n, "x", i32(1)), each("copy", n + 300, "x", "out")]
    return case({"x": x, "out": 0 * x}, launches, {"x": after, "out": after}, fuses=True)


@hazard
def masked_overwrite(rng, n):
    x = ints(rng, n)
    launches = [each("copy", n, "x", "t"), each("fill_where_odd", n, "x", "t", i32(7)), each("copy", n, "t", "out")]
    return case({"x": x, "out": 0 * x}, launches, {"out": np.where(x & 1, 7, x)}, {"t": (n, i32)}, fuses=True)


@hazard
def unaligned_views_between_canaries(rng, n):
    x, y = ints(rng, n + 8), ints(rng, n + 8)
    after = np.concatenate([y[:3], x[1 : n + 1] + 2, y[n + 3 :]])
    launches = [each("copy", n, part("x", 1), part("y", 3)), each("bump", n, part("y", 3), i32(2))]
    return case({"x": x, "y": y}, launches, {"x": x, "y": after}, fuses=True)


@hazard
def empty_array_in_a_chain(rng, n):
    x, bump = ints(rng, n), each("bump", n, "x", i32(1))
    launches = [bump, Launch("bump", (1,), (64,), ("none", i32(1), i32(0))), bump]
    return case({"x": x, "none": ints(rng, 0)}, launches, {"x": x + 2}, fuses=True)


@hazard
def same_bytes_read_as_another_type(rng, n):
    x = ints(rng, n)
    launches = [each("copy", n, "x", "t"), each("low_bytes", n, "t", "out")]
    return case({"x": x, "out": 0 * x}, launches, {"out": x.view(np.uint8)[:n]}, {"t": (n, i32)})


@hazard
def atomics_then_their_reader(rng, n):
    launches = [each("fill", 16, "bins", i32(0)), each("histogram", n, "bins"), each("read_bins", n, "bins", "out")]
    counts = np.bincount(np.arange(n) % 16)
    return case({"out": ints(rng, n)}, launches, {"out": counts[np.arange(n) % 16]}, {"bins": (16, i32)})


@hazard
def early_return_before_a_barrier(rng, n):
    blocks = n // 256 + 1
    x = ints(rng, blocks * 256)
    launches = [each("bump_or_return", n, "x"), Launch("block_sums", (blocks,), (256,), ("x", "sums"), 1024)]
    sums = (x + (np.arange(x.size) < n)).reshape(blocks, 256).sum(1)
    return case({"x": x, "sums": ints(rng, blocks)}, launches, {"sums": sums}, fuses=True)


@hazard
def exit_before_its_own_barrier(rng, n):
    blocks = n // 256 + 1
    x, y = ints(rng, n), ints(rng, blocks * 256)
    after = np.concatenate([np.repeat(x[::256], 256)[:n], y[n:]])
    launches = [each("first_of_block", n, "x", "y"), Launch("block_sums", (blocks,), (256,), ("y", "sums"), 1024)]
    return case({"x": x, "y": y, "sums": ints(rng, blocks)}, launches, {"sums": after.reshape(blocks, 256).sum(1)})


@hazard
def one_shared_variable_launched_twice(rng, n):
    x, y = ints(rng, n), ints(rng, n)
    launches = [each("first_of_block", n, "x", "a"), each("first_of_block", n, "y", "b")]
    expected = {"a": np.repeat(x[::256], 256)[:n], "b": np.repeat(y[::256], 256)[:n]}
    return case({"x": x, "y": y, "a": 0 * x, "b": 0 * x}, launches, expected)


@hazard
def loop_whose_iterations_overwrite_each_other(rng, n):
    n = n // 128 * 128
    x = ints(rng, n)
    launches = [each("bump", n, "x", i32(1)), Launch("keep_last", (2,), (64,), ("x", "last", i32(n)))]
    return case({"x": x, "last": ints(rng, 128)}, launches, {"last": x[-128:] + 1})


@hazard
def two_users_of_dynamic_shared_memory(rng, n):
    blocks = n // 256 + 1
    x, shape = ints(rng, blocks * 256), ((blocks,), (256,))
    launches = [Launch("flip_in_shared", *shape, ("x", "y"), 1024), Launch("block_sums", *shape, ("y", "sums"), 1024)]
    expected = {"y": x.reshape(-1, 256)[:, ::-1].ravel(), "sums": x.reshape(-1, 256).sum(1)}
    return case({"x": x, "y": 0 * x, "sums": ints(rng, blocks)}, launches, expected, fuses=True)


@hazard
def read_only_load_of_what_was_just_written(rng, n):
    """__restrict__ and __ldg hold for one kernel, not for the fused one."""
    blocks = n // 256 + 1
    x = ints(rng, blocks * 256)
    launches = [each("bump", x.size, "x", i32(1)), Launch("flip_read_only", (blocks,), (256,), ("x", "out"))]
    expected = {"x": x + 1, "out": x.reshape(-1, 256)[:, ::-1].ravel() + 1}
    return case({"x": x, "out": 0 * x}, launches, expected, fuses=True)


@hazard
def flat_then_tiled(rng, n):
    tiles = math.isqrt(n) // 16 + 1
    side = 16 * tiles
    x = ints(rng, side * side)
    launches = [each("bump", x.size, "x", i32(1)), Launch("transpose", (tiles,) * 2, (16, 16), ("x", "out", i32(side)))]
    return case({"x": x, "out": 0 * x}, launches, {"out": x.reshape(side, side).T.ravel() + 1})


@hazard
def blocks_that_signal_each_other(rng, n):
    x = ints(rng, n)
    launches = [
        each("bump", n, "x", i32(1)),
        Launch("sum_by_last_block", (64,), (32,), ("x", "partial", "done", "sum", i32(n))),
        each("spread", n, "sum", "x"),
    ]
    dead = {"partial": (64, i32), "sum": (1, i32)}
    return case({"x": x, "done": np.zeros(1, np.uint32)}, launches, {"x": np.full(n, x.sum() + n)}, dead)


@hazard
def each_kernel_sees_its_own_ids(rng, n):
    k = n // 1536 + 1
    shapes = [((6 * k, 1, 1), (256, 1, 1)), ((k, 3, 2), (8, 8, 4)), ((4, 4 * k, 1), (32, 3, 1))]
    x = ints(rng, 1536 * k)
    after, i = x.copy(), np.arange(x.size)
    for grid, block in shapes:
        after += i % math.prod(block) % block[0] + 1000 * (i // math.prod(block) % grid[0]) + grid[1]
    return case({"x": x}, [Launch("add_ids", *shape, ("x",)) for shape in shapes], {"x": after}, fuses=True)


@hazard
def no_fma_across_kernels(rng, n):
    arrays = {"a": np.full(n, 1 + 2**-12, f32), "c": np.full(n, 1 + 2**-11, f32), "out": np.ones(n, f32)}
    launches = [each("square", n, "a", "t"), each("minus", n, "t", "c", "out")]
    return case(arrays, launches, {"out": np.zeros(n)}, {"t": (n, f32)}, fuses=True)


@hazard
def half_temporary_still_rounds(rng, n):
    launches = [each("to_half", n, "x", "t"), each("from_half", n, "t", "x")]
    return case({"x": np.full(n, 2049, f32)}, launches, {"x": np.full(n, 2048)}, {"t": (n, np.float16)}, fuses=True)


@hazard
def forwarded_constant_still_saturates(rng, n):
    launches = [each("fill_huge", n, "t"), each("to_int", n, "t", "out")]
    return case({"out": ints(rng, n)}, launches, {"out": np.full(n, 2**31 - 1)}, {"t": (n, f32)}, fuses=True)


@hazard
def zeros_of_both_signs(rng, n):
    launches = [each("with_sign", n, "x", f32(0.0), "a"), each("with_sign", n, "x", f32(-0.0), "b")]
    one = np.ones(n, f32)
    return case({"x": one, "a": 0 * one, "b": 0 * one}, launches, {"a": one, "b": -one}, fuses=True)


@hazard
def struct_by_value(rng, n):
    x, f = ints(rng, n), np.array([(3, -7)], np.dtype([("slope", i32), ("offset", np.int16)], align=True))[0]
    launches = [each("affine", n, "x", f, "t"), each("affine", n, "t", f, "x")]
    return case({"x": x}, launches, {"x": 3 * (3 * x - 7) - 7}, {"t": (n, i32)}, fuses=True)


@hazard
def more_arguments_than_one_kernel_takes(rng, n):
    arrays = {f"x{k}": ints(rng, 3 + k % 5) for k in range(4200 if n > 100_000 else 600)}
    launches = [each("bump", x.size, name, i32(k)) for k, (name, x) in enumerate(arrays.items())]
    return case(arrays, launches, {name: x + k for k, (name, x) in enumerate(arrays.items())})
