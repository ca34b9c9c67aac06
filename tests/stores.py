"""Which bytes the kernels on sim store to, whatever the values."""

import contextlib
import ctypes
from unittest import mock

import numpy as np

from kfuse.backends.host.records import TracedAccess
from kfuse.backends.sim import SimStream


@contextlib.contextmanager
def tracing_stores():
    """Yield a function that says which elements of an array of 32-bit values sim has stored to meanwhile."""
    stored, work, trace = set(), SimStream.work, (TracedAccess * 1_000_000)()

    def traced(stream, executable, launch):
        launch.trace, launch.trace_capacity = ctypes.addressof(trace), len(trace)
        work(stream, executable, launch)
        assert launch.trace_length <= len(trace)
        accesses = np.ctypeslib.as_array(trace)[: launch.trace_length]
        for start, nbytes in accesses[accesses["writes"] > 0][["address", "size"]].tolist():
            stored.update(range(start, start + nbytes, 4))

    def was_stored(array):
        start = array._view.start.allocation.address()
        return np.isin(start + 4 * np.arange(array.size), list(stored)).reshape(array.shape)

    with mock.patch.object(SimStream, "work", traced):
        yield was_stored
