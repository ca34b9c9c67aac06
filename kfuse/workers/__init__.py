"""Worker processes for the compilers and the planner, which may abort or run on, and do not run in parallel on threads.

Each stage (`kfuse.ir`, `kfuse.backends`, ...) has workers of its own. A worker imports the module of each function
that it is given, but not `kfuse` itself. To keep its start short, a compiler's module must not import NumPy, isl or
networkx.
"""

from kfuse.workers.batches import call, in_batch, run_each
from kfuse.workers.detached import leave_behind
from kfuse.workers.pool import side_by_side, spare, warm_up
from kfuse.workers.process import WorkerDiedError, WorkerKilledError, WorkerOverranError, in_worker
from kfuse.workers.progress import waiting

__all__ = [
    "WorkerDiedError",
    "WorkerKilledError",
    "WorkerOverranError",
    "call",
    "in_batch",
    "in_worker",
    "leave_behind",
    "run_each",
    "side_by_side",
    "spare",
    "waiting",
    "warm_up",
]
