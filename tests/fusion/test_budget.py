import time
from contextlib import suppress

import islpy as isl
import pytest

from kfuse.fusion.isl import budgets, sets
from kfuse.fusion.isl.budgets import OverBudgetError, budget, one_question
from kfuse.fusion.isl.coalescing import coalesce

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


def test_a_budget_that_ends_while_isl_prints_does_not_crash_it(monkeypatch):
    relation = isl.Map("{ [a, b] -> [c] : (c + 16 * floor(c / 600)) mod 128 = b and 600 a <= c < 600 a + 600 }")
    wanted = relation.to_str()
    for operations in range(1, 200):
        monkeypatch.setattr(budgets, "OPERATION_BUDGET", operations)
        with sets.LOCK, suppress(OverBudgetError), budget():
            assert sets.text(relation) == wanted


def test_one_hard_question_ends_a_large_budget(monkeypatch):
    monkeypatch.setattr(budgets, "SECONDS_PER_QUESTION", 0.05)
    with sets.LOCK, pytest.raises(OverBudgetError), budget(10**6), one_question():
        ask_until_stopped()


def test_many_easy_questions_may_outlast_the_limit_of_one_but_not_their_budget(monkeypatch):
    monkeypatch.setattr(budgets, "OPERATION_BUDGET", 2**50)
    monkeypatch.setattr(budgets, "SECONDS_PER_BUDGET", 0.3)
    monkeypatch.setattr(budgets, "SECONDS_PER_QUESTION", 0.1)

    def ask_easy_questions():
        while True:
            with one_question():
                sets.extent(sets.box([(2, 5)]))

    start = time.thread_time()
    with sets.LOCK, pytest.raises(OverBudgetError), budget():
        ask_easy_questions()
    assert time.thread_time() - start > 0.2


@pytest.mark.parametrize("ask", [sets.text, sets.bounds])
def test_a_budget_that_ends_at_any_step_gives_no_wrong_answer(monkeypatch, ask):
    points, answers = isl.Set("{ [x] : 3 <= x < 10 or 20 <= x < 30 }"), []
    for operations in range(1, 300):
        monkeypatch.setattr(budgets, "OPERATION_BUDGET", operations)
        with sets.LOCK, suppress(OverBudgetError), budget():
            answers.append(ask(points))
    assert 0 < len(answers) < 299
    assert answers == [ask(points)] * len(answers)


@pytest.mark.parametrize("wrong", ["[i + 1] : 0 <= i < 8", "[i - 1] : 0 <= i < 8", "[i] : 0 <= i < 7"])
def test_a_wrong_solution_of_isls_is_not_used(monkeypatch, wrong):
    relation = isl.Map("{ [i] -> [j] : 0 <= i < 8 and i <= j < 9 }")
    assert sets.as_linear(sets.simplify(sets.lexmin(relation).get_at(0), relation.domain())) == ((1,), 0)
    monkeypatch.setattr(isl.Map, "lexmin_pw_multi_aff", lambda _: isl.PwMultiAff(f"{{ [i] -> {wrong} }}"))
    with pytest.raises(OverBudgetError):
        sets.lexmin(relation)


@pytest.mark.parametrize("kind", [isl.Set, isl.Map, isl.PwAff])
def test_pieces_that_isl_merges_wrongly_are_not_used(monkeypatch, kind):
    head = "[i]" if kind is isl.Set else "[i] -> [(1)]"
    apart, whole = (kind(f"{{ {head} : {where} }}") for where in ("0 <= i < 4 or 5 <= i < 9", "0 <= i < 9"))
    assert coalesce(apart).is_equal(apart)
    monkeypatch.setattr(kind, "coalesce", lambda _: whole)
    with pytest.raises(OverBudgetError):
        coalesce(apart)


@pytest.mark.parametrize(("one", "other", "wanted"), [("j", "j", 20), ("(i + j) / 4", "1 / 2", 4)])
def test_a_function_keeps_the_value_that_isl_would_change_in_place(one, other, wanted):
    def value_where(value, condition):
        points = isl.Set(f"{{ [i, j, k] : 0 <= i < 8 and 0 <= j < 12 and 0 <= k < 3 and ({condition}) }}")
        return isl.PwAff.alloc(points.fix_val(sets.SET, 0, sets.val(4)), isl.Aff(f"{{ [i, j, k] -> [({value})] }}"))

    first = value_where(one, "(3j - 2i + k + 2) % 3 = 1 or floor((2 - j) / 8) <= j")
    second = value_where(
        other,
        "floor((j - 2i + 4) / 3) <= j and floor((2i - j + 1) / 4) <= j"
        " and exists e: 4e <= 3i + 2j + k + 5 <= 4e + 1 and 0 <= e <= j",
    )
    total = first.union_add(second)
    with suppress(OverBudgetError):
        assert sets.value_at(coalesce(total), (4, 10, 0)) == wanted
    assert sets.value_at(total, (4, 10, 0)) == wanted
