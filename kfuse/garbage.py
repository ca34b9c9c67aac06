"""Control of Python's garbage collector: `collect` runs it when that matters, and `loading` pauses it for imports.

Numba keeps exceptions in cycles. Their frames lead to the caller's, and so keep alive the arrays of that launch, which
the user may have dropped. A full collection is slow, so the front end only calls `note_left_behind`, and the
scheduler collects at most once for each batch.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_LEFT = threading.Event()

note_left_behind = _LEFT.set
is_left_behind = _LEFT.is_set


def collect() -> None:
    _LEFT.clear()
    gc.collect()


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keep the collector away from what imports make, which all lives on. This is only for kfuse's own processes."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
