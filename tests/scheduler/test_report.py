import json
import re
import tracemalloc

import pytest

import kfuse
from kfuse.fusion.refusal import Refusal
from kfuse.report import KernelReport, Submission, Temporary
from kfuse.report.history import History


@pytest.fixture
def report(queue, launch, x, y):
    """Of two launches that fuse, and a third that reads across their threads."""
    kept = queue.empty_like(x)
    with queue.fusion() as region:
        dropped = queue.empty_like(x)
        launch("scale", x, 2, dropped)
        launch("add", x, dropped, kept)
        launch("mirror", kept, y)
        del dropped
    return region.report


def kernel(name, position=0):
    return KernelReport(name, (position,), (name,), (1, 1, 1), (32, 1, 1), None)


def report_of(submissions):
    history = History()
    for submission in submissions:
        history.add(submission)
    return kfuse.Report(history)


def test_fields(device, report):
    assert (report.launches, report.eliminated_bytes, report.edges) == (3, 800, [(0, 1)])
    fused, alone = report.kernels
    assert (fused.members, alone.members, alone.grid, alone.block) == ((0, 1), (2,), (4, 1, 1), (64, 1, 1))
    assert "define ptx_kernel" in fused.llvm_ir
    if device == "cpu":
        assert (fused.ptx, fused.registers, fused.shared_bytes, fused.local_bytes) == (None,) * 4
    else:
        assert (fused.ptx.count(".entry"), fused.shared_bytes, fused.local_bytes) == (1, 0, 0)
        assert fused.registers > 0
    assert (report.dependencies, report.temporaries) == ([(0, 1), (1, 2)], [Temporary(0, "scale", "out", 800)])
    (refusal,) = report.refusals
    assert (refusal.first, refusal.second, refusal.reason) == (1, 2, kfuse.Reason.UNKNOWN_INDEX)


def test_printing(report):
    headline, _, fused, alone, refusal = str(report).splitlines()
    assert headline == "3 launches -> 2 kernels, 800 bytes of temporaries eliminated"
    assert (fused.split()[:4], alone.split()[:4]) == (["0-1", "scale", "+", "add"], ["2", "mirror", "4", "64"])
    assert report.refusals[0].detail in refusal


def test_to_dict_survives_json(report):
    plain = report.to_dict()
    assert json.loads(json.dumps(plain)) == plain
    assert [kernel["members"] for kernel in plain["kernels"]] == [[0, 1], [2]]
    assert plain["refusals"][0]["reason"] == "UNKNOWN_INDEX"
    assert plain["dependencies"] == [[0, 1], [1, 2]]
    assert plain["temporaries"] == [{"position": 0, "kernel": "scale", "parameter": "out", "nbytes": 800}]


def test_a_temporary_counts_for_its_first_writer(queue, launch, x, y):
    """Two views of one array are two temporaries, and writing one again adds none."""
    with queue.fusion() as region:
        launch("mirror", x, y)
        queue.flush()
        both = queue.empty(400, x.dtype)
        launch("scale", x, 2, both[:200])
        launch("add", x, x, both[200:])
        launch("scale", both[:200], 2, both[:200])
        launch("add", both[:200], both[200:], y)
        del both
    assert region.report.temporaries == [Temporary(1, "scale", "out", 800), Temporary(2, "add", "out", 800)]
    assert region.report.dependencies == [(1, 3), (2, 4), (3, 4)]


def test_temporaries_of_kernels_that_run_side_by_side(queue, launch, x, y):
    other = queue.empty_like(x)
    with queue.fusion() as region:
        first, second = queue.empty_like(x), queue.empty(100, x.dtype)
        launch("scale", x, 2, first)
        launch("add", other[:100], other[:100], second)
        launch("scale", first, 2, y)
        launch("scale", second, 2, other[:100])
        del first, second
    assert region.report.temporaries == [Temporary(0, "scale", "out", 800), Temporary(1, "add", "out", 400)]


def test_an_empty_report_says_why(queue):
    with queue.fusion() as region:
        pass
    assert "nothing has been submitted" in str(region.report)
    assert (region.report.launches, region.report.kernels, region.report.eliminated_bytes) == (0, [], 0)


def test_dot_has_launches_groups_temporaries_and_refusals(report):
    lines = [line.strip() for line in report.to_dot().splitlines()]
    group = lines[lines.index("subgraph cluster_0 {") : lines.index("}")]
    assert group[2:] == [r'n0 [label="0: scale\n" + "out: 800 bytes eliminated"];', 'n1 [label="1: add"];']
    assert lines[-5:-2] == ['n2 [label="2: mirror"];', "n0 -> n1;", "n1 -> n2;"]
    assert lines[-2].startswith('n1 -> n2 [style=dashed, label="UNKNOWN_INDEX')


def named(name):
    refusal, temporary = Refusal(0, 1, kfuse.Reason.SLOWER, name), Temporary(0, name, name, 4)
    return report_of([Submission(2, (kernel(name), kernel(name, 1)), ((0, 1),), (refusal,), (temporary,))])


def test_names_are_spelled_out_where_they_would_not_show():
    report = named("ж\x1b[2J\udc80&lt;")
    assert str(report).count(r"ж\x1b[2J\udc80&lt;") == 2
    assert r'"1: ж\\x1b[2J\\udc80&amp;lt;"' in report.to_dot()


def test_hostile_names_stay_inside_their_strings_in_dot():
    def skeleton(name):
        return re.sub(r'"(?:[^"\\\n]|\\.)*"', "TEXT", named(name).to_dot())

    assert skeleton('"]; k9 -> k8 \\"\n} <b>\\') == skeleton("plain")
    assert "n0 -> n1 [style=dashed, label=TEXT + TEXT];" in skeleton("plain")


def test_repeats_keep_their_order_and_print_as_one_row():
    steps = [Submission(1, (kernel(name),)) for name in "abc"]
    report = report_of(steps * 1500)
    assert [(each.name, *each.members) for each in report.kernels] == list(zip("abc" * 1500, range(4500), strict=True))
    assert [line.split()[:5] for line in str(report).splitlines()[2:]] == [
        [str(position), "and", "1499", "alike", name] for position, name in enumerate("abc")
    ]


def test_a_long_loop_takes_little_memory():
    submissions = [Submission(1, (kernel(name),)) for name in "abc"] * 20_000
    tracemalloc.start()
    try:
        assert str(report_of(submissions)).startswith("60000 launches -> 60000 kernels")
        assert tracemalloc.get_traced_memory()[1] < len(submissions)
    finally:
        tracemalloc.stop()
