import islpy as isl
import pytest

from kfuse.fusion import budgets, sets
from kfuse.fusion.budgets import OverBudgetError, budget

HARD = "{ [x] : exists a, b, c, d: x = 1000003 a + 999983 b + 1000033 c + 999979 d and 0 <= a, b, c, d < 900 }"


def ask_until_stopped():
    while True:
        isl.Set(HARD).complement().coalesce()


@pytest.mark.parametrize(("operations", "seconds"), [(10_000, 3600), (2**50, 0.05)], ids=["operations", "time"])
def test_either_limit_stops_isl_and_leaves_it_usable(monkeypatch, operations, seconds):
    monkeypatch.setattr(budgets, "OPERATION_BUDGET", operations)
    monkeypatch.setattr(budgets, "SECONDS_PER_BUDGET", seconds)
    with sets.LOCK, pytest.raises(OverBudgetError), budget():
        ask_until_stopped()
    assert sets.extent(sets.box([(2, 5)])) == (2, 5)
