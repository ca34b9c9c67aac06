"""Edge kernels that meet in a few places are fused, with the threads that meet gathered into one."""

import pytest

from fusion.batches import launch_of
from harness import cuda, each, fused, groups, ints, reasons
from kfuse import Reason
from kfuse.fusion.isl import sets
from kfuse.fusion.members import members_of
from kfuse.fusion.placement import Placement
from kfuse.fusion.search.corners import is_beyond_gathering, ties_cells

SOURCE = """
KERNEL rows(int* a, int w, int h, int n) { ID; if (i < n) { a[i] = 1; a[(h - 1) * w + i] = 2; } }
KERNEL columns(int* a, int w, int h, int n) { ID; if (i < n) { a[i * w] = 3; a[i * w + w - 1] = 4; } }
KERNEL wrap_rows(int* a, int w, int h, int n) {
    ID;
    if (i < n) { a[i] = a[(h - 2) * w + i]; a[(h - 1) * w + i] = a[w + i]; }
}
KERNEL wrap_columns(int* a, int w, int h, int n) {
    ID;
    if (i < n) { a[i * w] = a[i * w + w - 2]; a[i * w + w - 1] = a[i * w + 1]; }
}
KERNEL bump(int* a, int n) { ID; if (i < n) a[i] += i; }
KERNEL shift(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i + 1]; }
KERNEL pairs(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + a[i + 1]; }
KERNEL swap_ends(int* a, int ends, int last, int n) {
    ID;
    if (i < n) { a[n + i] = a[i]; if (i < ends) a[n + i] += a[last - i]; }
}
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


@pytest.mark.parametrize(("w", "h"), [(300, 300), (301, 77)])
@pytest.mark.parametrize("names", ["rows columns", "columns rows", "wrap_rows wrap_columns", "wrap_columns wrap_rows"])
def test_the_later_kernel_has_the_corners(queue, k, names, w, h):
    def script(a):
        for name in names.split():
            each(queue, k[name], w if "rows" in name else h, a, w, h)

    assert groups(fused(queue, script, a=ints(h, w))) == [[0, 1]]


@pytest.mark.parametrize(("ends", "fuses"), [(2, True), (40, False)])
def test_only_a_few_threads_are_gathered(queue, k, ends, fuses):
    def script(a):
        each(queue, k["bump"], 1000, a)
        each(queue, k["swap_ends"], 1000, a, ends, 999)

    result = fused(queue, script, a=ints(2000))
    assert (len(result.report.kernels), reasons(result)) == ((1, []) if fuses else (2, [Reason.CROSS_THREAD_READ]))


@pytest.mark.parametrize(("block", "wanted"), [(2, [Reason.CROSS_THREAD_READ]), (128, [])])
def test_a_kernel_whose_threads_all_conflict_is_not_run_by_one(queue, k, block, wanted):
    """Within one block, a barrier keeps the order instead."""

    def script(a):
        each(queue, k["bump"], 6, a, block=block)
        each(queue, k["swap_ends"], 6, a, 6, 5, block=block)

    result = fused(queue, script, a=ints(12))
    assert reasons(result) == wanted
    assert [each.block[0] for each in result.report.kernels] == [block] * (1 + len(wanted))


@pytest.mark.parametrize(
    ("name", "n", "buffers", "ties", "is_hopeless"),
    [
        ("shift", 999, [0, 1], False, False),
        ("pairs", 999, [2, 1], False, False),
        ("pairs", 7, [0, 1], True, False),
        ("pairs", 999, [0, 1], True, True),
    ],
)
def test_a_point_that_conflicts_with_two_cells_ends_the_search(k, name, n, buffers, ties, is_hopeless):
    with sets.LOCK:
        writer, reader = members_of(launch_of(k["bump"], 1000, [0]))[0], members_of(launch_of(k[name], n, buffers))[0]
        placed = [Placement.of(writer, [writer.points.identity()])]
        assert (ties_cells(reader, placed), is_beyond_gathering(reader, placed)) == (ties, is_hopeless)
