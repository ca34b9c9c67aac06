"""Chains of kernels as the executor launches them, since a driver call through Python costs as much again."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    handle: Any
    early_form: "Callable[[], Function] | None" = None
    """Returns the kernel in a form that may be started before the one in front of it has ended."""
    is_cooperative: bool = False


@dataclass(eq=False)
class Subgraph(Executable):
    graph: Graph


def is_plain(call: Call) -> bool:
    return isinstance(call.executable, Function) and not call.executable.is_cooperative


class CudaChain(Chain):
    """Calls of which none is a `Subgraph`."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        self.table = tables.chain(list(map(_row, calls, itertools.starmap(range, itertools.pairwise(self.starts)))))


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


@contextmanager
def packed(arguments: bytes) -> Iterator[int]:
    """Yield the driver's `extra` for packed arguments. It points at memory that lives as long as this context."""
    buffer, size = ctypes.create_string_buffer(arguments), ctypes.c_size_t(len(arguments))
    extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    yield ctypes.addressof(extra) if arguments else 0


@functools.cache
def driver_functions() -> tuple[int, ...]:
    """Return the addresses that the executor calls."""
    names = (b"cuCtxGetCurrent", b"cuLaunchKernel", b"cuLaunchKernelEx")
    legacy_stream = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    found = (cu.cuGetProcAddress(name, 12000, legacy_stream) for name in names)
    return tuple(int(checked(result[:2], "find its driver's functions")) for result in found)
