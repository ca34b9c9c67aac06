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
