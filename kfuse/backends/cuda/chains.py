"""Launches a chain of kernels from a native loop, since a driver call through Python costs as much again."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import resources
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda.capture import Graph
from kfuse.backends.cuda.driver import Context, checked
from kfuse.backends.device import Call, Chain, Executable
from kfuse.backends.host.own_code import load_own_code
from kfuse.counters import COUNTERS
from kfuse.ir import jit, llvm

_HEADER, _CALL = struct.Struct("QQQQ"), struct.Struct("Q8IQQ")  # as in cuda_chains.ll
_OTHER_CONTEXT = -1

Loop = Callable[[bytes, int | None, bytes], int]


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
    def __init__(self, calls: Sequence[Call], context: Context) -> None:
        super().__init__(calls)
        self.context, (self._loop, self._library) = context, native_loop()
        functions = [call.executable for call in calls if isinstance(call.executable, Function)]
        self._table = _HEADER.pack(*driver_functions(), context.address, len(calls)) + b"".join(
            _CALL.pack(int(function.handle), *call.grid, *call.block, call.shared_bytes, 0, start, call.argument_bytes)
            for call, function, start in zip(calls, functions, self.starts, strict=False)
        )

    def launch(self, stream: int | None, arguments: bytes) -> None:
        if outcome := self._loop(self._table, stream, arguments):
            if outcome == _OTHER_CONTEXT:
                outcome = self.context.call("launch", lambda: (0, self._loop(self._table, stream, arguments)))
            launched, error = divmod(outcome, 1 << 32)
            COUNTERS.device_launches += launched
            checked((cu.CUresult(error),), f"launch {self.calls[launched].executable.name}")
        COUNTERS.device_launches += len(self.calls)


@contextmanager
def packed(arguments: bytes) -> Iterator[int]:
    """Yield the driver's `extra` for packed arguments. It points at memory that lives as long as this context."""
    buffer, size = ctypes.create_string_buffer(arguments), ctypes.c_size_t(len(arguments))
    extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    yield ctypes.addressof(extra) if arguments else 0


@functools.cache
def driver_functions() -> tuple[int, ...]:
    """Return the addresses that the loop calls."""
    names = (b"cuCtxGetCurrent", b"cuLaunchKernel")
    legacy_stream = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    found = (cu.cuGetProcAddress(name, 12000, legacy_stream) for name in names)
    return tuple(int(checked(result[:2], "find its driver's functions")) for result in found)


@functools.cache
def native_loop() -> tuple[Loop, jit.Library]:
    """Return the loop, and the library that keeps it loaded."""
    library, _ = load_own_code(
        "launch loop", lambda: llvm.read(resources.files(__package__).joinpath("cuda_chains.ll").read_text())
    )
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p)
    return signature(library["launch_chain"]), library


@contextmanager
def preparing_the_loop() -> Iterator[None]:
    """Load the loop while the caller waits for the driver. A failure comes again at the first launch."""
    with ThreadPoolExecutor(1) as helper:
        with suppress(RuntimeError):  # no thread can start, as at exit
            helper.submit(native_loop)
        yield
