"""The memos of the planner. None may change a plan, which tests show by emptying them all."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

_MEMOS: list[Any] = []


def memoized(most: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `functools.lru_cache(most)`, but `clear_all` empties it."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        _MEMOS.append(memo := functools.lru_cache(most)(function))
        return cast("Callable[P, T]", memo)

    return decorate


def clear_all() -> None:
    for memo in _MEMOS:
        memo.cache_clear()
