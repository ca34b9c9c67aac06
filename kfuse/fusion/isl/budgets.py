"""Bounds isl's work, since a rare question takes minutes. Whoever asks must have a safe answer for giving up."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import islpy as isl

from kfuse.fusion.isl import watchdog

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

OPERATION_BUDGET = 500_000
SECONDS_PER_BUDGET = 2.5  # ten times what that many operations usually take
SECONDS_PER_QUESTION = 0.5  # more than ten times the longest that the benchmark's workloads ask
_OWN_FAULT = re.compile(
    r"^call to isl_\w+_(coalesce|compute_divs|detect_equalities|hull|lexm(in|ax)|sample)"
    r"|isl_(coalesce|domain_factor|tab|\w+_hull|map_simplify|sample)\w*\.c:\d+$"
)
"""Some valid sets trip isl's assertions. A call with one argument cannot be ours to get wrong, nor can an error from
deep in its algorithms, which it reaches only after checking the arguments."""


class OverBudgetError(Exception):
    """isl gave up on a question."""


@contextmanager
def budget(factor: int = 1) -> Iterator[None]:
    """Raise `OverBudgetError` if the isl calls inside take more than `factor` budgets, or isl fails by its own fault.

    Operations are counted, so the machine rarely decides the outcome. A budget inside another has its own count, and
    the outer one starts afresh after it.
    """
    outer = isl.DEFAULT_CONTEXT.get_max_operations()
    _allow(factor * OPERATION_BUDGET)
    try:
        yield
    except isl.Error as error:
        if has_budget_left() and not _OWN_FAULT.search(str(error)):
            raise
        raise OverBudgetError from error
    finally:
        _allow(outer)


@contextmanager
def one_question() -> Iterator[None]:
    """End the budget around it if the few isl calls inside take long.

    A large budget is meant for many easy questions, and a hopeless one would use up all of it.
    """
    with watchdog.at_most(SECONDS_PER_QUESTION):
        yield


def _allow(operations: int) -> None:
    isl.DEFAULT_CONTEXT.reset_operations()
    isl.DEFAULT_CONTEXT.set_max_operations(operations)
    watchdog.allow(SECONDS_PER_BUDGET * operations / OPERATION_BUDGET)


def bounded(otherwise: U) -> Callable[[Callable[P, T]], Callable[P, T | U]]:
    """Give each call of a function a budget. `otherwise` is the answer that is safe when that runs out."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | U]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T | U:
            try:
                with budget():
                    return function(*arguments, **keywords)
            except OverBudgetError:
                return otherwise

        return call

    return decorate


def has_budget_left() -> bool:
    """Whether isl would still take a step."""
    try:
        isl.Val.zero(isl.DEFAULT_CONTEXT)
    except isl.Error:
        return False
    return True
