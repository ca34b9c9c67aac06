"""Frees what the plan caches hold of a dropped program."""

import os
import threading
import weakref
from typing import Protocol


class Holder(Protocol):
    def forget_dropped(self) -> None: ...


HOLDERS: weakref.WeakSet[Holder] = weakref.WeakSet()
LOCK = threading.Lock()
"""Keeps finalisers away from a holder that is being changed. Whoever takes it calls `catch_up` afterwards."""
_is_due = False


def forget_dropped() -> None:
    """Finalisers call this at any moment, on any thread."""
    global _is_due
    _is_due = True
    catch_up()


def catch_up() -> None:
    global _is_due
    while _is_due and not LOCK.locked():
        with LOCK:
            _is_due = False
            for holder in list(HOLDERS):
                holder.forget_dropped()


def _start_afresh() -> None:
    global LOCK
    LOCK = threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)
