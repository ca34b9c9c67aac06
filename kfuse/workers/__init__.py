"""Worker processes for the compilers, which may abort on bad input and do not run in parallel on threads.

A worker imports the module of each function that it is given, but not `kfuse` itself. To keep its start short, such a
module must not import NumPy, isl or networkx.
"""

from kfuse.workers.batches import call, in_batch, run_each
from kfuse.workers.pool import warm_up
from kfuse.workers.process import WorkerDiedError, WorkerKilledError

__all__ = ["WorkerDiedError", "WorkerKilledError", "call", "in_batch", "run_each", "warm_up"]
