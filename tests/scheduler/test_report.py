import json
import re
import tracemalloc

import pytest

import kfuse
from kfuse.fusion.refusal import Refusal
from kfuse.scheduler.history import History
from kfuse.scheduler.report import KernelReport, Submission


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


def test_an_empty_report_says_why(queue):
    with queue.fusion() as region:
        pass
    assert "nothing has been submitted" in str(region.report)
    assert (region.report.launches, region.report.kernels, region.report.eliminated_bytes) == (0, [], 0)


def test_hostile_names_stay_inside_their_strings_in_dot():
    def skeleton(name):
        refusal = Refusal(0, 1, kfuse.Reason.SLOWER, name)
        dot = report_of([Submission(2, (kernel(name), kernel(name, 1)), ((0, 1),), (refusal,))]).to_dot()
        return re.sub(r'"(?:[^"\\\n]|\\.)*"', "TEXT", dot)

    assert skeleton('"]; k9 -> k8 \\"\n} <b>\\') == skeleton("plain")
    assert "k0 -> k1 [style=dashed, label=SLOWER, tooltip=TEXT];" in skeleton("plain")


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
