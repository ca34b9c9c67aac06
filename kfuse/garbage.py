"""Collects, when it matters, the cycles that another library's compiler leaves behind.

Numba keeps exceptions in cycles. Their frames lead to the caller's, and so keep alive the arrays of that launch, which
the user may have dropped. A full collection is slow, so there is at most one for each batch.
"""

import gc
import threading

_LEFT = threading.Event()

note_left_behind = _LEFT.set
is_left_behind = _LEFT.is_set


def collect() -> None:
    _LEFT.clear()
    gc.collect()
