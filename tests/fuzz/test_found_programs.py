"""Programs that the generator once found to differ, cut down."""

import islpy as isl

from fuzz.features import has_fused
from fuzz.programs import Buffer, Fill, Kernel, Launch, Program, View
from fuzz.running import check
from kfuse.fusion import sets


def test_an_offset_that_is_whole_only_for_some_threads_is_no_base_for_others(queue):
    shape, types = (17, 8), ("float32", "float32")
    padded, bins, sums = View(0, shape, offset=3, padding=4), View(2, shape), View(3, shape)
    mark = Kernel("mark", "numba", 2, *types, guard="stride", crosswise=True)
    steps = (
        Fill(bins),
        Launch(Kernel("histogram", "cuda", 2, *types, index="int64"), (32, 4), bins, (padded,)),
        Launch(Kernel("update", "llvm", 2, *types, guard="none"), (32, 4), sums, (padded,)),
        Launch(mark, (8, 4), bins, (View(3, shape, 0, (-1, 2), 1, transposed=True),)),
    )
    buffers = (Buffer("float32"),) * 2 + (Buffer("float32", dropped=True),) * 2
    assert has_fused(check(queue, Program(buffers, steps)))


def test_a_simplified_function_is_an_integer_everywhere():
    with sets.LOCK:
        half = sets.simplify(isl.PwAff("{ [i] -> [floor(i / 2)] }"), isl.Set("{ [i] : i % 2 = 0 and 0 <= i < 9 }"))
        assert sets.value_at(half, [6]) == 3
        assert half.as_map().domain().is_equal(sets.universe(1))


def test_a_placement_that_isl_cannot_simplify_is_no_internal_error(queue):
    shape, types = (33, 3), ("float32", "float32")
    clamped = Kernel("clamped", "numba", 2, *types, guard="flat")
    given, padded = View(0, shape), View(3, shape, offset=1, padding=1)
    steps = (
        Launch(clamped, (64, 1), padded, (given, given)),
        Launch(Kernel("unary", "llvm", 2, *types), (64, 1), View(1, shape, offset=2, padding=4), (padded,)),
        Launch(clamped, (3, 5), View(2, shape), (View(1, shape, 49, (2, -2), 4), given)),
    )
    check(queue, Program((Buffer("float32"),) * 4, steps))
