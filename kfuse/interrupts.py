"""Finishing what an interrupt must not leave half done."""

from collections.abc import Callable

from kfuse.errors import Error

_MOST_TRIES = 16  # what fails that often is no interrupt


def finish(action: Callable[[], object]) -> None:
    """Retry an idempotent function until it returns, for a caller that is handling an interrupt.

    A signal's handler may raise any exception, so all but kfuse's own errors count as further interrupts.
    """
    for _ in range(_MOST_TRIES):
        try:
            action()
            return
        except Error:
            raise
        except BaseException:
            continue
    action()
