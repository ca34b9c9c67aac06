import islpy as isl
import numpy as np
import pytest

import kfuse
from harness import cuda, each, fused, groups, ints, reasons, run
from kfuse import Reason
from kfuse.fusion import legality
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.members import members_of
from kfuse.fusion.placement import Placement

SOURCE = """
KERNEL grow(int* a, int n) { ID; if (i < n) a[i] += 1; }
KERNEL twice(const int* a, int* b, int n) { ID; if (i < n) b[i] = 2 * a[i]; }
KERNEL pairs(const int* a, int* b, int n) { ID; if (i < n) b[i] = a[i] + a[i + 1]; }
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


def test_sim_catches_a_check_that_always_says_yes(monkeypatch):
    queue, k = kfuse.Queue("sim"), cuda(SOURCE + "// its own kernels, so that no other test finds this plan")
    host = {"a": ints(N + 1), "b": ints(N)}
    honest = run(queue, grow_then(queue, k, "pairs"), False, host)
    monkeypatch.setattr(legality, "check_pair", lambda *_: None)
    reckless = run(queue, grow_then(queue, k, "pairs"), True, host)
    assert groups(reckless) == [[0, 1]]
    assert (reckless.b != honest.b).any()


BUFFERS = [Address(Buffer(number, 4 * 1024), 0) for number in range(2)]


def placed(kernel, relation, schedule):
    inputs = (*BUFFERS[: len(kernel.parameters) - 1], 64)
    (member,) = members_of(Launch(kernel, (1, 1, 1), (64, 1, 1), 0, inputs))
    return Placement(member, isl.Map(relation).intersect_domain(member.points), isl.Map(schedule))


@pytest.mark.parametrize(
    ("producer", "consumer", "is_legal"),
    [
        ("[0, c, 0, 0]", "[0, c, 1, 0]", True),  # one block, a barrier between
        ("[0, c, 0, 0]", "[0, c, 0, 0]", False),  # one block, no barrier
        ("[floor(c / 32), c mod 32, 0, 0]", "[floor(c / 32), c mod 32, 1, 0]", False),  # a barrier, but two blocks
        ("[0, 0, 0, c]", "[0, 0, 0, c + 1]", True),  # one thread, the consumer an iteration behind
        ("[0, 0, 0, c]", "[0, 0, 0, c]", False),  # one thread, the consumer too early
    ],
)
def test_moments_order_conflicts(k, producer, consumer, is_legal):
    first, second = (
        placed(k[name], "{ [i] -> [i, 0] }", f"{{ [c, turn] -> {moment} }}")
        for name, moment in (("grow", producer), ("pairs", consumer))
    )
    assert (legality.check_pair(first, second) is None) == is_legal


def test_only_a_private_result_may_be_recomputed(k):
    schedule, private = "{ [c, turn] -> [c, 0, 0, 0] }", {BUFFERS[1].buffer}
    twice_over = placed(k["twice"], "{ [i] -> [c, turn] : c = i - turn and 0 <= turn <= 1 }", schedule)
    assert legality.check_member(twice_over).reason is Reason.NO_PLACEMENT
    assert legality.check_member(twice_over, private) is None
