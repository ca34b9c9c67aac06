"""Planning is bounded by what fusing can gain, and launches that differ only in their arrays are planned once."""

import pytest

from fusion.batches import launch_of, plan_of
from harness import cuda, each, floats, fused, groups, reasons
from kfuse import Reason, memos
from kfuse.fusion.accesses import BufferAccess, accesses_of
from kfuse.fusion.isl.budgets import OverBudgetError
from kfuse.fusion.launch import Address, Batch, Buffer, Launch
from kfuse.fusion.liveness import Liveness, reads_from_before
from kfuse.fusion.schedule import candidates, growth, work

SOURCE = """
KERNEL relax(float* x, float b, int n) { ID; if (i < n) x[i] = powf(x[i], b) / (1 - b) + sqrtf(sinf(x[i]) + 2); }
KERNEL twice(const float* a, float* b, int n) { ID; if (i < n) b[i] = 2 * a[i]; }
KERNEL column(float* x, int width) { x[threadIdx.x * width] = 1; }
KERNEL rotate(const float* a, float* b, int n) { ID; if (i < n) b[i] = a[(i + 7) % n]; }
"""


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


def relaxing(k, n=4096, **rest):
    return Batch((launch_of(k["relax"], n, buffers=(0,), floats=1),) * 100, **rest)


def largest_group(batch):
    return max(len(step.positions) for step in plan_of(batch, assemble=lambda _: None).steps)


def test_many_launches_with_little_to_gain_share_a_small_kernel(k):
    plan = plan_of(relaxing(k))
    assert 1 < len(plan.steps) <= 50
    assert len(plan.listings) <= 2
    assert {refusal.reason for refusal in plan.refusals} == {Reason.BUDGET}
    assert "would take longer than it is worth" in plan.refusals[0].detail


def test_more_to_gain_buys_larger_kernels(k):
    plain = relaxing(k)
    least = largest_group(plain)
    assert largest_group(relaxing(k, n=2**25)) > least
    assert largest_group(plain._replace(repeats=True)) > least
    assert largest_group(plain._replace(following=plain.launches[:1])) > least


def test_launches_that_never_repeat_are_planned_until_the_budget_ends(monkeypatch, k):
    monkeypatch.setattr(work, "MOST_STEPS", 2000)
    sizes = [(at, 4096 + at) for at in range(40) for _ in range(1 + at % 3)]
    batch = Batch(tuple(launch_of(k["twice"], n, buffers=(at, at)) for at, n in sizes))
    memos.clear_all()
    cold = plan_of(batch)
    assert (1, 2) in [step.positions for step in cold.steps]
    assert len(cold.steps) > 40
    assert {refusal.reason for refusal in cold.refusals} == {Reason.BUDGET}
    assert sorted(position for step in cold.steps for position in step.positions) == list(range(len(sizes)))

    plan_of(batch._replace(launches=batch.launches[::-1]))
    assert plan_of(batch) == cold, "what is in the memos changes the plan"


@pytest.mark.parametrize("steps", [0, 150, 700, 1500])
def test_a_budget_that_ends_at_any_stage_keeps_the_bits(monkeypatch, queue, steps):
    monkeypatch.setattr(work, "MOST_STEPS", steps)
    k = cuda(f"{SOURCE}// {steps}")  # new kernels have no plans yet

    def script(a, b):
        for array in (a, b):
            each(queue, k["twice"], array.size, array, t := queue.empty_like(array))
            each(queue, k["twice"], array.size, t, t)
            each(queue, k["rotate"], array.size, t, array)

    result = fused(queue, script, a=floats(500), b=floats(600))
    assert sorted(position for group in groups(result) for position in group) == list(range(6))
    assert Reason.INTERNAL_ERROR not in reasons(result)


def test_launches_on_other_arrays_are_not_proved_or_written_again(k):
    def misses(chains):
        memos.clear_all()
        pairs = [(3 * chain + step, 3 * chain + step + 1) for chain in range(chains) for step in range(2)]
        plan_of(Batch(tuple(launch_of(k["twice"], 4096, buffers=pair) for pair in pairs)))
        return growth._extend.cache_info().misses, candidates._emit.cache_info().misses

    assert misses(20) == misses(1)


def test_the_columns_of_a_kept_array_are_not_followed_through_each_other(monkeypatch, k):
    out = Buffer(0)
    columns = tuple(Launch(k["column"], (1, 1, 1), (2, 1, 1), 0, (Address(out, 4 * x), 40)) for x in range(40))
    liveness, (first,) = Liveness(Batch(columns)), accesses_of(columns[0])
    assert Liveness(Batch(columns + columns[:1])).is_dead(0, first, ())
    monkeypatch.setattr(BufferAccess, "overwritten", None)
    assert not any(liveness.is_dead(x, *accesses_of(launch), ()) for x, launch in enumerate(columns))


def test_a_buffer_whose_read_is_too_hard_to_follow_is_given_up_alone(monkeypatch, k):
    hard, overwritten, asked = Buffer(1), BufferAccess.overwritten, []

    def giving_up(write):
        if write.buffer == hard:
            asked.append(write)
            raise OverBudgetError
        return overwritten.__get__(write)

    pairs = [(0, 1), (0, 2), *((source, target) for target in range(3, 6) for source in (1, 2))]
    batch = Batch(tuple(launch_of(k["twice"], 4096 - step, buffers=pair) for step, pair in enumerate(pairs)))
    assert [read.buffer for read in reads_from_before(batch)] == [Buffer(0)] * 2
    monkeypatch.setattr(BufferAccess, "overwritten", property(giving_up))
    assert [read.buffer for read in reads_from_before(batch)] == [Buffer(0)] * 2 + [hard] * 3
    assert len(asked) == 1
