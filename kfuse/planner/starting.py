"""Starts the planner's worker. This imports little, so that the caller and the worker can load side by side."""

from kfuse import garbage, workers


def warm_up(*, with_compilers: bool = False) -> None:
    """Starting takes as long as a small plan does. The worker has workers of its own for LLVM and the assembler."""
    workers.warm_up(_get_ready_with_compilers if with_compilers else _get_ready)


def _get_ready() -> None:
    with garbage.loading():
        from kfuse.planner import work

    work.get_ready()


def _get_ready_with_compilers() -> None:
    from kfuse.planner import compilers

    compilers.warm_up(workers.spare(), workers.spare())
    _get_ready()
