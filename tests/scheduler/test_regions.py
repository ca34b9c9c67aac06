from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import kfuse
from kfuse.errors import InternalErrorWarning
from kfuse.scheduler.plans.planning import Planning


@pytest.fixture
def triple(launch, x, y):
    """Two launches that can fuse, and leave 3x in y."""

    def run():
        launch("scale", x, 2, y)
        launch("add", x, y, y)

    return run


def groups(region):
    return [kernel.members for kernel in region.report.kernels]


def fail_with(error):
    def find_plan(*_, **__):
        raise error

    return find_plan


@pytest.mark.parametrize(("enabled", "inside", "in_all"), [(True, 0, 1), (False, 2, 2)])
def test_only_fusion_defers(queue, triple, y, host, enabled, inside, in_all):
    before = kfuse.stats().device_launches
    with queue.fusion(enabled) as region:
        triple()
        assert kfuse.stats().device_launches - before == inside
    assert kfuse.stats().device_launches - before == len(region.report.kernels) == in_all
    assert_array_equal(y.numpy(), 3 * host)


def test_the_inner_region_wins(queue, triple):
    with queue.fusion() as outer:
        triple()
        with queue.fusion(False) as middle:
            with queue.fusion() as inner:
                triple()
            triple()
        triple()
    assert groups(inner) == [(0, 1)]
    assert groups(middle) == [(0, 1), (2,), (3,)]
    assert groups(outer) == [(0, 1), (2, 3), (4,), (5,), (6, 7)]
    assert outer.report.early_submissions == {"an inner region": 1, "the end of an inner region": 1}
    assert not inner.report.early_submissions


def test_a_region_can_be_entered_again_but_not_inside_itself(queue, triple):
    region = queue.fusion()
    for _ in range(2):
        with region:
            triple()
            with pytest.raises(kfuse.LaunchError, match="open already"), region:
                pass
    assert groups(region) == [(0, 1), (2, 3)]


def test_cancel_runs_what_is_pending_unfused(queue, triple, y, host):
    with queue.fusion() as region:
        triple()
        region.cancel()
        assert_array_equal(y.numpy(), 3 * host)
        triple()
    assert groups(region) == [(0,), (1,), (2, 3)]


@pytest.mark.parametrize(
    ("cause", "force"),
    [("a read", lambda _, y: float(y[0])), ("flush()", lambda q, _: q.flush()), ("a wait", lambda q, _: q.wait())],
)
def test_the_report_says_what_forced_a_submission(queue, triple, y, cause, force):
    with queue.fusion() as region:
        triple()
        force(queue, y)
        triple()
    assert groups(region) == [(0, 1), (2, 3)]
    assert f"submitted early by {cause}: 1 time" in str(region.report)


def test_what_was_recorded_runs_if_the_block_raises(queue, triple, launch, y, host):
    with pytest.raises(ZeroDivisionError), queue.fusion() as region:
        triple()
        raise ZeroDivisionError
    launch("scale", y, 2, y)
    assert groups(region) == [(0, 1)]
    assert_array_equal(y.numpy(), 6 * host)


def test_a_failure_to_fuse_warns_once_and_runs_unfused(queue, triple, y, host, monkeypatch):
    monkeypatch.setattr(Planning, "find", fail_with(AssertionError("oops")))
    with pytest.warns(InternalErrorWarning, match="oops"), queue.fusion() as region:
        triple()
    assert [refusal.reason for refusal in region.report.refusals] == [kfuse.Reason.INTERNAL_ERROR]
    assert_array_equal(y.numpy(), 3 * host)
    with queue.fusion() as region:  # a second warning would be an error here
        triple()
    assert len(region.report.kernels) == 2


def test_an_interrupt_while_fusing_keeps_the_order(queue, triple, launch, y, host, monkeypatch):
    monkeypatch.setattr(Planning, "find", fail_with(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt), queue.fusion():
        triple()
    monkeypatch.undo()
    launch("scale", y, 2, y)
    assert_array_equal(y.numpy(), 6 * host)


def test_kfuse_disable_turns_fusion_off(queue, triple, monkeypatch):
    monkeypatch.setenv("KFUSE_DISABLE", "1")
    with queue.fusion() as region:
        triple()
    assert groups(region) == [(0,), (1,)]
    assert "KFUSE_DISABLE" in str(region.report)


def test_two_queues_take_turns_on_one_array(device, queue, triple, launch, y, host):
    other = kfuse.Queue(device)
    with queue.fusion() as first, other.fusion() as second:
        triple()
        launch("scale", y, 2, y, on=other)
        launch("scale", y, 5, y)
    assert first.report.early_submissions == second.report.early_submissions == {"another queue": 1}
    assert_array_equal(y.numpy(), 30 * host)


def test_threads_can_share_a_queue(queue, launch, x, host):
    def work(factor):
        out = queue.empty_like(x)
        with queue.fusion(False):
            launch("scale", x, factor, out)
            launch("add", x, out, out)
        return out.numpy()

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(work, range(40))), [(factor + 1) * host for factor in range(40)])
