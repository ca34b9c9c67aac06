"""Records ordinary CuPy code: its work is captured from a stream, and each node becomes a command."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cupy
import numpy as np

from kfuse.backends.cuda.capture import CapturingStream, CopyNode, FillNode, Graph, KernelNode, Rows, capture
from kfuse.backends.cuda.device import CudaDevice
from kfuse.errors import DeviceError, Error, LaunchError
from kfuse.frontends.kernel import Kernel
from kfuse.interop.cupy import cublas, private
from kfuse.interop.cupy.kernels import as_cupy_stream, lift
from kfuse.interop.cupy.memory import CupyMemory
from kfuse.scheduler import hooks
from kfuse.scheduler.graphs.recording import Recording
from kfuse.scheduler.launch import transfers
from kfuse.scheduler.launch.commands import Arguments, Command, allocations_of
from kfuse.scheduler.launch.foreign import as_captured
from kfuse.scheduler.launch.launcher import WORD, launcher_for
from kfuse.scheduler.memory.foreign_arrays import order_streams
from kfuse.scheduler.memory.views import View

_ADVICE = "nothing runs while a graph is recorded, so no result can be read; do it before or after the block"
_OPEN: dict[int, CupyCapture] = {}
"""By the handle of the capturing stream."""


class CupyCapture:
    """The `Capture` of one recording.

    While it is open, CuPy's current stream captures, and its allocator is `CupyMemory`. Each `drain` ends the capture,
    turns its nodes into commands, and starts the next.
    """

    def __init__(self, recording: Recording, device: CudaDevice) -> None:
        private.watch_compilations()
        if private.is_supported():
            cublas.install(_current)
        self._recording, self._scheduler = recording, recording.scheduler
        self._memory, self._stream = CupyMemory(self._scheduler), CapturingStream(device.context)
        self._context, self._is_capturing = device.context, False
        self._workspace: Any = None
        current_stream = hooks.CURRENT_STREAMS["cupy"]
        order_streams(self._scheduler, current_stream(device.ordinal or 0), self._scheduler.stream.handle)
        with contextlib.ExitStack() as settings:
            settings.enter_context(cupy.cuda.Device(device.ordinal))
            settings.enter_context(as_cupy_stream(self._stream.handle))
            settings.enter_context(cupy.cuda.using_allocator(self._allocate))
            self._begin()
            _OPEN[self._stream.handle] = self
            settings.callback(_OPEN.pop, self._stream.handle)
            self._settings = settings.pop_all()

    def drain(self) -> None:
        with self._scheduler.lock:
            dead = self._memory.take_the_dead()
            if self._stream.has_work:
                self._record(self._end())
                self._begin()
            self._memory.release(dead)

    def close(self, error: BaseException | None) -> None:
        try:
            if isinstance(error, Exception) and not isinstance(error, Error) and "captur" in str(error).lower():
                raise LaunchError(f"CuPy cannot record this: {error} ({_ADVICE})") from error
            with contextlib.suppress(Error) if error else contextlib.nullcontext():  # the block's own error comes first
                if not self._is_capturing:
                    raise LaunchError("the recording is incomplete, since an error has broken CuPy's capture")
                self.drain()
        finally:
            self._settings.close()
            with contextlib.suppress(Error):
                if self._is_capturing:
                    self._end()
            self._memory.pin_all()  # CuPy reads the arrays that are left, unseen

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._scheduler.lock:
            self.drain()
            self._end()
            try:
                yield
            finally:
                self._begin()

    def add_call(self, name: str, call: Callable[[int, int], None], addresses: Iterable[int] | None) -> None:
        """Record one call of cuBLAS as one opaque command. Those run in order, so they can share a workspace."""
        with self._scheduler.lock:
            self.drain()
            if self._workspace is None:
                self._workspace = self._memory.allocate(cublas.WORKSPACE_BYTES)
            try:
                graph = capture(self._context, lambda stream: call(stream, self._workspace.ptr))
            except DeviceError as error:
                raise LaunchError(f"{name} cannot be recorded: {error} ({_ADVICE})") from None
            self._recording.keepers += [self._workspace, *self._memory.owners(addresses)]
            self._add(as_captured(self._scheduler, graph, name, "it runs as captured, since it is cuBLAS's", 1, 1))

    def _begin(self) -> None:
        self._stream.begin()
        self._is_capturing = True

    def _end(self) -> Graph:
        self._is_capturing = False
        try:
            return self._stream.end()
        except DeviceError as error:
            raise LaunchError(f"something in the block cannot be recorded: {error} ({_ADVICE})") from None

    def _allocate(self, nbytes: int) -> Any:
        if cupy.cuda.get_current_stream().ptr != self._stream.handle:
            raise LaunchError("CuPy's work on another stream or GPU cannot be recorded: keep to the current ones")
        with self._scheduler.lock:
            self.drain()  # so that each address is understood before it is used again
            return self._memory.allocate(nbytes)

    def _record(self, graph: Graph) -> None:
        for handle in self._stream.nodes(graph):
            node = self._stream.read(handle)
            commands = self._translate(node)
            if isinstance(commands, str):
                commands = self._as_opaque(self._stream.extract(graph, handle), node, commands)
            self._add(commands)

    def _add(self, commands: list[Command]) -> None:
        if any(command.config.signature.may_roam for command in commands):
            self._recording.keepers.append(self._memory.pin_all())
        self._scheduler.adopt(allocations_of(commands))
        self._recording.add_captured(commands)
        self._recording.finders.add(hooks.CURRENT_STREAMS["cupy"])

    def _translate(self, node: KernelNode | FillNode | CopyNode | None) -> list[Command] | str:
        """Return the commands that do what a node does, or why there are none."""
        if isinstance(node, KernelNode) and node.arguments is not None:
            kernel = lift(private.source_of_module(node.module), node.name)
            if not isinstance(kernel, Kernel):
                return kernel
            if [each.size for each in kernel.parameters] == list(map(len, node.arguments)):
                arguments = Arguments.of(launcher := launcher_for(kernel, self._scheduler), node.arguments)
                arguments.resolve(range(len(launcher.fields)), self._memory.resolve)
                return arguments.commands(node.grid, node.block, node.shared_bytes)
        elif isinstance(node, FillNode):
            if target := self._view(Rows(node.target, 0), 1, node.elements, len(node.element)):
                return transfers.fill(self._scheduler, target, int.from_bytes(node.element, "little"))
        elif isinstance(node, CopyNode):
            sides, word = (node.target, node.source), math.gcd(WORD, node.row_bytes, *node.target, *node.source)
            target, source = (self._view(rows, node.height, node.row_bytes // word, word) for rows in sides)
            if target and source:
                return transfers.copy(self._scheduler, target, source)
        return "kfuse cannot read it"

    def _view(self, rows: Rows, height: int, width: int, itemsize: int) -> View | None:
        """Return None unless the rows lie in one allocation that kernels can use."""
        if not self._scheduler.device.can_reach(rows.address) or (start := self._memory.resolve(rows.address)) is None:
            return None
        view = View(start, (height, width), (rows.pitch, itemsize), np.dtype(f"u{itemsize}"))
        return view if view.span[1] <= start.allocation.state.size else None

    def _as_opaque(self, graph: Graph, node: KernelNode | FillNode | CopyNode | None, why: str) -> list[Command]:
        """Return an opaque command that runs a node as it was captured, and keep alive all that it may use."""
        words = _words(node.arguments) if isinstance(node, KernelNode) and node.arguments is not None else None
        self._recording.keepers += [*private.fft_plans(), *self._memory.owners(words)]
        name, grid, block = (node.name, node.grid, node.block) if isinstance(node, KernelNode) else ("node", 1, 1)
        return as_captured(self._scheduler, graph, name, f"it runs as CuPy captured it, since {why}", grid, block)


def _current() -> CupyCapture | None:
    """Return the capture that CuPy's current stream belongs to."""
    return _OPEN.get(cupy.cuda.get_current_stream().ptr) if _OPEN else None


def _words(arguments: list[bytes]) -> Iterator[int]:
    """Yield each aligned 64-bit word of some arguments, since any may be an address."""
    return (word for each in arguments for word in memoryview(each[: len(each) // 8 * 8]).cast("Q"))
