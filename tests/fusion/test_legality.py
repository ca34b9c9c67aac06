import islpy as isl
import numpy as np
import pytest

import kfuse
from harness import cuda, each, fused, groups, ints, reasons, run
from kfuse import Reason
from kfuse.fusion import legality
from kfuse.fusion.cell_space import ROW, CellSpace
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.members import members_of
from kfuse.fusion.placement import Placement

SOURCE = """
KERNEL grow(int* a, int n) { ID; if (i < n) a[i] += 1; }
KERNEL twice(const int* a, int* b, int n) { ID; if (i < n) b[i] = 2 * a[i]; }
KERNEL pairs(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + a[i + 1]; }
KERNEL rotate(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[(i + 1) % n]; }
KERNEL chase(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[abs(b[i]) % n]; }
KERNEL leak(int* a, int** slot) { *slot = a; }
KERNEL follow(int** slot, int n) { ID; if (i < n) (*slot)[n - 1 - i] *= 3; }
KERNEL fenced(int* a, int n) { ID; if (i < n) a[i] += 5; __threadfence(); }
KERNEL shout(int* a, int n) { ID; if (i == 0) printf("%d\\n", a[0]); if (i < n) a[i] += 1; }
KERNEL carried(int* a, int n) { for (ID; i < n; i += 64) a[i + 64] += a[i]; }
KERNEL wraps(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[(unsigned char)i]; }
"""
N = 1000


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def grow_then(queue, k, name):
    def script(a, b):
        each(queue, k["grow"], N + 1, a)
        each(queue, k[name], N, a, b)

    return script


def test_reading_a_neighbour_is_refused_with_a_witness(queue, k):
    a = ints(N + 1)
    result = fused(queue, grow_then(queue, k, "pairs"), a=a, b=ints(N))
    (refusal,) = result.report.refusals
    assert (refusal.first, refusal.second, refusal.reason) == (0, 1, Reason.CROSS_THREAD_READ)
    assert refusal.detail == "thread 0 of pairs reads a[1], which thread 1 of grow writes"
    np.testing.assert_array_equal(result.b, a[:-1] + a[1:] + 2)


def test_a_witness_says_why_threads_with_one_id_stay_apart(queue, k):
    def script(a, b):
        each(queue, k["grow"], N, a)
        each(queue, k["rotate"], N, a, b)
        each(queue, k["twice"], N, a, b)

    details = [refusal.detail for refusal in fused(queue, script, a=ints(N), b=ints(N)).report.refusals]
    conflict = "thread 0 of twice writes b[0], which thread 0 of rotate writes"
    assert details == [f"{conflict}, and other accesses keep these two threads apart"]


def test_overwriting_what_a_neighbour_read_is_refused(queue, k):
    def script(a, b):
        each(queue, k["pairs"], N, a, b)
        each(queue, k["grow"], N, a)

    assert reasons(fused(queue, script, a=ints(N + 1), b=ints(N))) == [Reason.CROSS_THREAD_WRITE]


def test_an_unknown_index_into_a_written_array_is_refused(queue, k):
    assert reasons(fused(queue, grow_then(queue, k, "chase"), a=ints(N + 1), b=ints(N))) == [Reason.UNKNOWN_INDEX]


def test_an_index_that_wraps_is_not_taken_for_the_identity(queue, k):
    a = ints(N + 1)
    result = fused(queue, grow_then(queue, k, "wraps"), a=a, b=ints(N))
    assert groups(result) == [[0], [1]]
    np.testing.assert_array_equal(result.b, a[np.arange(N) % 256] + 1)


def test_an_escaped_address_may_be_behind_any_pointer(queue, k):
    def script(a):
        slot = queue.empty(1, np.uint64)
        queue.launch(k["leak"], 1, 1, a, slot)
        queue.flush()
        each(queue, k["grow"], N, a)
        each(queue, k["follow"], N, slot)

    result = fused(queue, script, a=ints(N))
    assert reasons(result) == [Reason.UNKNOWN_POINTER]
    np.testing.assert_array_equal(result.a, 3 * (ints(N) + 1))


def test_an_opaque_launch_does_not_stop_the_others(queue, k):
    def script(a, b):
        each(queue, k["grow"], N, a)
        each(queue, k["fenced"], N, b)
        each(queue, k["grow"], N, a)
        each(queue, k["grow"], N, b)

    result = fused(queue, script, a=ints(N), b=ints(N))
    assert any({0, 2} <= set(group) for group in groups(result))
    assert [1] in groups(result)
    assert Reason.OPAQUE_KERNEL in reasons(result)


def test_printed_lines_keep_their_order(queue, k, capfd):
    def script(a):
        each(queue, k["shout"], N, a)
        each(queue, k["shout"], N, a)

    assert reasons(fused(queue, script, a=np.zeros(N, np.int32))) == [Reason.OUTPUT_ORDER]
    assert capfd.readouterr().out.split() == ["0", "1", "0", "1"]


def test_iterations_that_depend_on_each_other_stay_in_order(queue, k):
    def script(a):
        queue.launch(k["carried"], 1, 64, a, 960)
        each(queue, k["grow"], 1024, a)

    result = fused(queue, script, a=ints(1024))
    np.testing.assert_array_equal(result.a, ints(1024).reshape(16, 64).cumsum(0).ravel() + 1)


@pytest.mark.usefixtures("plans_here")
def test_sim_catches_a_check_that_always_says_yes(monkeypatch):
    queue, k = kfuse.Queue("sim"), cuda(SOURCE + "// its own kernels, so that no other test finds this plan")
    host = {"a": ints(N + 1), "b": ints(N)}
    honest = run(queue, grow_then(queue, k, "pairs"), False, host)
    monkeypatch.setattr(legality, "check_pair", lambda *_: None)
    reckless = run(queue, grow_then(queue, k, "pairs"), True, host)
    assert groups(reckless) == [[0, 1]]
    assert (reckless.b != honest.b).any()


BUFFERS = [Address(Buffer(number), 0) for number in range(2)]


def placed(kernel, *turns):
    """Each turn is a relation from cells to points."""
    inputs = (*BUFFERS[: len(kernel.parameters) - 1], 64)
    (member,) = members_of(Launch(kernel, (1, 1, 1), (64, 1, 1), 0, inputs))
    return Placement.of(member, (isl.Map(turn).intersect_range(member.points) for turn in turns))


BLOCKS = CellSpace(3, threads=(64,))
ONE_BLOCK, TWO_BLOCKS = "{ [0, t, 0] -> [t] }", "{ [b, t, 0] -> [32b + t] : 0 <= t < 32 }"


@pytest.mark.parametrize(
    ("producer", "consumer", "order", "is_legal"),
    [
        (ONE_BLOCK, ONE_BLOCK, BLOCKS.same_block, True),
        (ONE_BLOCK, ONE_BLOCK, BLOCKS.same_thread, False),
        (TWO_BLOCKS, TWO_BLOCKS, BLOCKS.same_block, False),
        ("{ [0, 0, s] -> [s] }", "{ [0, 0, s] -> [s - 1] }", BLOCKS.same_thread_from_step, True),
        ("{ [0, 0, s] -> [s] }", "{ [0, 0, s] -> [s] }", BLOCKS.same_thread_from_step, False),
    ],
    ids=["barrier", "no barrier", "two blocks", "an iteration behind", "too early"],
)
def test_conflicts_must_fall_on_ordered_cells(k, producer, consumer, order, is_legal):
    objection = legality.check_pair(placed(k["grow"], producer), placed(k["pairs"], consumer), order)
    assert (objection is None) == is_legal


def test_only_a_private_result_may_be_recomputed(k):
    twice_over = placed(k["twice"], "{ [c] -> [c] }", "{ [c] -> [c + 1] }")
    assert legality.check_member(twice_over, ROW).reason is Reason.NO_PLACEMENT
    assert legality.check_member(twice_over, ROW, {BUFFERS[1].buffer}) is None


def test_a_recomputed_value_must_be_in_the_cell_that_reads_it(k):
    reader, private = placed(k["pairs"], "{ [c] -> [c] }"), {BUFFERS[0].buffer}
    both = placed(k["grow"], "{ [c] -> [c] }", "{ [c] -> [c + 1] }")
    assert legality.check_pair(both, reader, ROW.same_cell, private) is None
    one = placed(k["grow"], "{ [c] -> [c] }")
    assert legality.check_pair(one, reader, ROW.same_cell, private).reason is Reason.CROSS_THREAD_READ


def test_a_point_that_is_left_out_is_noticed(k):
    assert legality.check_member(placed(k["grow"], "{ [c] -> [c] : c > 0 }"), ROW).reason is Reason.NO_PLACEMENT


def test_iterations_that_hand_on_values_through_memory_keep_their_order(queue):
    program = cuda("""
    KERNEL running(int* a, int rows, int n) {
        ID;
        if (i < n) for (int r = 0; r < rows; r++) a[(r + 2) * n + i] += a[r * n + i];
    }
    KERNEL negate(int* a, int n) { ID; if (i < n) a[i] = -a[i]; }""")

    def script(a):
        each(queue, program["running"], 500, a, 70)
        each(queue, program["negate"], a.size, a)

    start = ints(72, 500)
    want = start.reshape(36, 2, 500).cumsum(0).reshape(72, 500)
    np.testing.assert_array_equal(fused(queue, script, a=start).a, -want)


def test_a_write_that_may_not_happen_leaves_the_one_before_it_alive(queue):
    program = cuda(
        SOURCE + "KERNEL patch(const int* a, int* b, int n) { ID; if (i < n && a[n - 1 - i] > 0) b[i] = 7; }"
    )

    def script(a, b, c):
        each(queue, program["twice"], a.size, a, b)
        each(queue, program["twice"], a.size, b, c)
        each(queue, program["patch"], a.size, c, b)

    a = ints(5000)
    result = fused(queue, script, a=a, b=0 * a, c=0 * a)
    assert groups(result) == [[0, 1], [2]]
    np.testing.assert_array_equal(result.b, np.where(a[::-1] > 0, 7, 2 * a))
