"""Frees what the caches hold of a dropped program: its plans, its loaded code and its variables."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, Protocol

from kfuse import memos
from kfuse.backends.cache import forget_compiled
from kfuse.fusion.isl import sets

if TYPE_CHECKING:
    from kfuse.scheduler.launcher import Launcher


class Holder(Protocol):
    def forget_dropped(self) -> None:
        """It runs at any moment, on any thread, so it replaces its containers and changes none."""


HOLDERS: weakref.WeakSet[Holder] = weakref.WeakSet()
_DROPPED: collections.deque[Launcher] = collections.deque()


def note_dropped(launcher: Launcher) -> None:
    """Pending commands and graphs still hold what they need."""
    launcher.is_dropped = True
    _DROPPED.append(launcher)
    catch_up()


def catch_up() -> None:
    """Do nothing while a plan is being made, which counts on getting the same objects from its memos again."""
    if not _DROPPED or sets.LOCK._is_owned() or not sets.LOCK.acquire(blocking=False):  # type: ignore[attr-defined]
        return
    try:
        while _DROPPED:
            forget_compiled(_DROPPED.pop().executables())
        for holder in list(HOLDERS):
            holder.forget_dropped()
        memos.clear_all()
    finally:
        sets.LOCK.release()
