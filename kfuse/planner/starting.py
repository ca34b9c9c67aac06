"""Starts the planner's worker. This imports little, so that the caller and the worker can load side by side."""

from kfuse import workers


def warm_up() -> None:
    """Starting takes as long as a small plan does."""
    workers.warm_up(_get_ready)


def _get_ready() -> None:
    from kfuse.planner import work

    work.get_ready()
