"""Chains of kernels as the executor launches them, since a driver call through Python costs as much again."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda.capture import Graph
from kfuse.backends.cuda.driver import Context, checked
from kfuse.backends.device import Call, Chain, Executable
from kfuse.counters import COUNTERS
from kfuse.executor import library, tables


@dataclass(eq=False)
class Function(Executable):
    """A kernel that the driver has loaded."""

    handle: Any
    early_form: "Callable[[], Function] | None" = None
    """Returns the kernel in a form that may be started before the one in front of it has ended."""
    is_cooperative: bool = False


@dataclass(eq=False)
class Subgraph(Executable):
    """Captured work, which runs as a child graph."""

    graph: Graph


class CudaChain(Chain):
    """Calls of which none is a `Subgraph`."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        arguments = itertools.starmap(range, itertools.pairwise(self.starts))
        self.table = tables.chain(list(map(_row, calls, arguments)))


def _row(call: Call, arguments: range) -> bytes:
    function = call.executable
    assert isinstance(function, Function)
    extents = *call.grid, *call.block
    return tables.call(int(function.handle), extents, call.shared_bytes, function.is_cooperative, arguments)


class ChainLauncher:
    """Launches chains on one stream."""

    def __init__(self, context: Context, stream: int) -> None:
        self.state = library.StreamState(0, context.address, stream, *driver_functions())
        self._context, self._address = context, ctypes.addressof(self.state)

    def launch(self, chain: CudaChain, arguments: bytes) -> None:
        before = self.state.launched
        error = library.launch(chain.table, self._address, arguments)
        if error == library.OTHER_CONTEXT:
            error = self._context.call("launch", lambda: (0, library.launch(chain.table, self._address, arguments)))
        COUNTERS.device_launches += (launched := self.state.launched - before if error else len(chain.calls))
        if error:
            checked((cu.CUresult(error),), f"launch {chain.calls[launched].executable.name}")


@functools.cache
def driver_functions() -> tuple[int, ...]:
    """Return the addresses that the executor calls."""
    names = (b"cuCtxGetCurrent", b"cuLaunchKernel", b"cuLaunchKernelEx")
    legacy_stream = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    found = (cu.cuGetProcAddress(name, 12000, legacy_stream) for name in names)
    return tuple(int(checked(result[:2], "find its driver's functions")) for result in found)
