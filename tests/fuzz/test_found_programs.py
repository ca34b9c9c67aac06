"""Programs that the generator once found to differ, cut down."""

import islpy as isl
import pytest

import kfuse
from fuzz.features import has_fused
from fuzz.programs import Buffer, Copy, Fill, Kernel, Launch, Program, Read, View
from fuzz.running import check
from kfuse.fusion.isl import budgets, sets
from kfuse.fusion.isl.coalescing import coalesce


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


@pytest.mark.slow
def test_a_conflict_on_which_lexmin_fails_still_gets_its_witness():
    shape, types, larger = (17, 64), ("float32", "float32"), "(u if u > v else v + s)"
    a, b, c, d = (View(number, shape) for number in range(4))
    periodic = Kernel("periodic", "numba", 2, *types, guard="chunk", formula="u * v", crosswise=True)
    gather = Kernel("gather", "llvm", 2, *types, guard="stride", index="uint32", formula=larger, crosswise=True)
    flat, plane = (Kernel("map", "llvm", rank, *types, index="uint32", formula=larger) for rank in (1, 2))
    steps = (
        Copy(c, a),
        Launch(Kernel("unary", "cuda", 2, *types, guard="none", formula="u * s"), (8, 4), b, (c,)),
        Launch(gather, (3, 5), d, (c, b)),
        Launch(periodic, (64, 1), View(1, (17, 61), offset=3), (View(3, (17, 61)),), k=1),
        Launch(plane, (64, 1), c, (b, b), s=2, k=2),
        Launch(flat, (32,), View(0, (1088,)), (View(2, (1088,)),) * 2, s=2, k=5),
        Launch(periodic, (8, 4), View(2, shape, offset=2, steps=(1, 2)), (a,), k=1),
        Launch(plane, (64, 1), d, (c, c), s=2, k=2),
        Copy(a, d),
    )
    assert has_fused(check(kfuse.Queue("sim"), Program((Buffer("float32"),) * 4, steps)))


def test_a_failed_optimum_counts_as_giving_up_and_other_errors_do_not():
    with sets.LOCK:
        with pytest.raises(budgets.OverBudgetError), budgets.budget():
            isl.Set("{ [i] : i < 0 }").lexmin()
        with pytest.raises(isl.Error), budgets.budget():
            isl.Set("{ [i] }").intersect(isl.Set("{ [i, j] }"))
        assert sets.least(isl.Set("{ [i, j] : 0 < i < 9 and i % 3 = 0 and j = 20 - i }")) == [3, 17]


def test_an_empty_part_of_a_set_adds_nothing_to_its_extent():
    text = """{
        [i, j, k, 153 - 19i - 2j - 8k] : i <= 7 and k <= 7 and (
            (j <= 7 and 154 - 19i - 3j <= 8k <= 153 - 19i - 2j) or (j >= 0 and 146 - 19i - 2j <= 8k <= 152 - 19i - 3j));
        [i, j, k, j] : 8k = 153 - 19i - 3j and 0 <= j <= 7 and (6 <= i <= 7 or (j <= 48 - 9i and 3j >= 97 - 19i))
    }"""
    with sets.LOCK:
        points = isl.Set(text).fix_val(sets.SET, 0, sets.val(4))
        assert points.get_basic_sets()[0].is_empty()
        assert (sets.extent(points, 1), sets.least(points)) == ((7, 7), [4, 7, 7, 7])


def test_a_placement_that_isl_cannot_coalesce_is_no_internal_error(queue):
    types, (a, b, c) = ("float64", "float64"), (View(number, (515,)) for number in range(3))
    steps = (
        Launch(Kernel("unary", "numba", 1, *types, guard="none", formula="u * s"), (32,), c, (a,)),
        Launch(Kernel("total", "llvm", 1, *types, guard="chunk"), (32,), b, (c,), k=1),
        Launch(Kernel("window", "numba", 1, *types, guard="stride", formula="u * v"), (96,), b, (a,), k=2),
    )
    assert has_fused(check(queue, Program((Buffer("float64"),) * 3, steps)))


def test_a_placement_with_empty_pieces_does_not_crash_isl(queue):
    types, (a, b, c) = ("int32", "int32"), (View(number, (515,)) for number in range(3))
    periodic = Kernel("periodic", "numba", 1, *types, guard="stride", formula="u + s")
    broadcast = Kernel("broadcast", "cuda", 1, *types, guard="none", index="int64", formula="u * v")
    steps = (
        Launch(periodic, (32,), c, (a,), s=2, k=1),
        Launch(Kernel("tile", "llvm", 1, *types, guard="none", formula="u * s"), (32,), b, (a,), k=2),
        Launch(periodic, (32,), c, (b,), s=2, k=1),
        Launch(broadcast, (7,), b, (a, c), k=1),
    )
    dropped = Buffer("int32", start="empty", dropped=True)
    assert has_fused(check(queue, Program((Buffer("int32"), dropped, dropped), (*steps, Read(b)))))


def test_rows_summed_after_a_transposed_map_do_not_crash_isl(queue):
    shape, types = (2, 16), ("float64", "float64")
    a, b, c, d = (View(number, shape) for number in range(4))
    plane = Kernel("map", "numba", 2, *types, guard="stride")
    steps = (
        Launch(plane, (8, 4), d, (b, b), s=2, k=5),
        Launch(plane, (3, 5), c, (a, d), s=3),
        Launch(plane, (3, 5), View(3, shape, offset=1, transposed=True), (c, c), s=3, k=1),
        Launch(Kernel("row_sum", "llvm", 2, *types), (64, 1), c, (d,), s=7),
    )
    assert has_fused(check(queue, Program((Buffer("float64"),) * 4, steps)))


def test_coalescing_loses_nothing_with_the_empty_pieces_that_it_drops():
    text = "{ [i, j] : 0 <= i < 40 and ((i + j) % 8 <= 1 and j % 8 <= 1 and 0 <= j < 40 or 100 <= j < 110) }"
    with sets.LOCK:
        points = isl.Set(text).fix_val(sets.SET, 0, sets.val(4))
        assert any(piece.is_empty() for piece in points.get_basic_sets())
        left = isl.Set("{ [4, j] : 100 <= j < 110 }")
        column = sets.coordinate(2, 1)
        assert coalesce(points).is_equal(left)
        assert coalesce(isl.Map.from_domain(points)).is_equal(isl.Map.from_domain(left))
        assert coalesce(isl.PwAff.alloc(points, column.as_aff())).is_equal(column.intersect_domain(left))
