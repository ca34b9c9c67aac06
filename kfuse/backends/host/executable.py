"""A kernel as host code, and running its blocks on the calling thread."""

import ctypes
import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from kfuse.backends.device import Executable
from kfuse.backends.host import runtime
from kfuse.backends.host.checks import VARIABLES
from kfuse.backends.host.faults import KernelFault
from kfuse.backends.host.lowering import ENTRY, Form, lower
from kfuse.backends.host.memory import sparse_bytes
from kfuse.backends.host.printf import VPRINTF
from kfuse.backends.host.records import MAX_THREADS, POISON, Launch, Worker
from kfuse.backends.host.replay import find_harmful_race
from kfuse.backends.host.shared_memory import SharedLayout
from kfuse.backends.host.stack import STACK_BYTES
from kfuse.backends.host.watch import Watch
from kfuse.backends.nvptx.resources import Resources
from kfuse.cache import Shelf
from kfuse.counters import COUNTERS
from kfuse.errors import CompileError, DeviceError
from kfuse.frontends.kernel import Dim3
from kfuse.frontends.names import signature_of
from kfuse.fusion.target import CPU
from kfuse.interrupts import finish
from kfuse.ir import jit
from kfuse.ir.model import Module
from kfuse.workers import WorkerKilledError

_MOST_KEPT_BYTES = 16 << 20  # of frames that a launch does not need


class _Scratch:
    """One host thread's worker, with the memory that it lends to each block."""

    def __init__(self) -> None:
        self.worker = Worker()
        self._shared, self._stack, self._frames = map(sparse_bytes, (CPU.shared_bytes, STACK_BYTES, 0))
        self.worker.shared, self.worker.stack_top = self._shared.ctypes.data, self._stack.ctypes.data + STACK_BYTES

    def reserve_frames(self, nbytes: int) -> None:
        if nbytes > self._frames.size or nbytes <= _MOST_KEPT_BYTES < self._frames.size:
            self._frames = sparse_bytes(nbytes)
            self.worker.frames = self._frames.ctypes.data

    def reserve_watch(self) -> None:
        if not self.worker.watch:
            self._watch = sparse_bytes(ctypes.sizeof(Watch))
            self.worker.watch = self._watch.ctypes.data


class _PerThread(threading.local):
    scratch: _Scratch | None = None


_PER_THREAD = _PerThread()


def _own_scratch() -> _Scratch:
    _PER_THREAD.scratch = scratch = _PER_THREAD.scratch or _Scratch()
    return scratch


class _MachineCode(NamedTuple):
    object_file: bytes
    form: Form
    shared: SharedLayout
    variable_count: int
    grain: int
    bounds: tuple[str | None, ...]
    """The kernel's `maxntid` and `reqntid`."""


_MACHINE_CODE: Shelf[_MachineCode] = Shelf("host", _MachineCode, Form, SharedLayout)


def _compile(module: Module, *, checked: bool) -> _MachineCode:
    lowered = lower(module, checked=checked)
    if checked:
        object_file = jit.compile_quickly(lowered.module)
    else:
        object_file = jit.compile_optimized(lowered.module, vectorize=lowered.form is Form.LOOPS)
    COUNTERS.compiles += 1
    bounds = tuple(module.entry.attribute(f"nvvm.{key}") for key in ("maxntid", "reqntid"))
    return _MachineCode(object_file, lowered.form, lowered.shared, lowered.variable_count, lowered.grain, bounds)


def _frame_bytes(launch: Launch) -> int:
    """Ask a coroutine for the size of its frame, by starting it without a thread."""
    worker = Worker(launch=ctypes.addressof(launch))
    return runtime.call_on(_own_scratch().worker.stack_top, launch.start_thread, ctypes.addressof(worker), 0)


class HostExecutable(Executable):
    """A kernel loaded into this process. If `checked`, as on sim, it is compiled quickly and checks every access."""

    def __init__(
        self,
        name: str,
        key: str,
        module: Callable[[], Module],
        resources: Resources | None = None,
        *,
        checked: bool = False,
    ) -> None:
        """`key` stands for the module, which is asked for only if the disk cache does not have its machine code."""
        super().__init__(name, resources)
        try:
            code = _MACHINE_CODE.fetch(
                (name, key, checked, jit.host_machine()), lambda: _compile(module(), checked=checked)
            )
            exports = (ENTRY, VARIABLES) if checked else (ENTRY,)
            self._library = jit.Library(code.object_file, exports, runtime.symbols(checked=checked))
        except WorkerKilledError:
            raise
        except (CompileError, jit.LinkError) as error:
            raise CompileError(f"{signature_of(name).short_name} cannot run without a GPU: {error}") from None
        self._shared, self.bounds = code.shared, code.bounds
        self._work = runtime.work_function()
        self._template = template = Launch(
            vprintf=VPRINTF, variable_count=code.variable_count, grain=code.grain, filler=POISON
        )
        template.variables = self._library[VARIABLES] if checked else None
        if code.form is Form.LOOPS:
            template.run_block = self._library[ENTRY]
        else:
            template.run_block, template.start_thread = runtime.scheduler(hostile=checked), self._library[ENTRY]
        if code.form is Form.COROUTINE:
            template.frame_bytes = _frame_bytes(template)

    def prepare(self, grid: Dim3, block: Dim3, shared_bytes: int, arguments: bytes) -> Launch:
        """Return a launch that is ready for `work`, and count it."""
        total_shared = self._shared.static_bytes + shared_bytes
        if total_shared > CPU.shared_bytes:
            raise DeviceError(
                f"{self.name} needs {total_shared} bytes of shared memory; the limit is {CPU.shared_bytes}"
            )
        if not 0 < math.prod(block) <= MAX_THREADS:
            raise DeviceError(f"{self.name} cannot run in blocks of {block} threads; the limit is {MAX_THREADS} in all")
        launch = Launch.from_buffer_copy(self._template)
        launch.nctaid_x, launch.nctaid_y, launch.nctaid_z = grid
        launch.ntid_x, launch.ntid_y, launch.ntid_z = block
        launch.dynamic_shared, launch.total_shared, launch.arguments = shared_bytes, total_shared, arguments
        launch.argument_bytes = len(arguments)
        launch.blocks = math.prod(grid)
        launch.chunk = 1 if launch.grain else launch.blocks  # a race interrupts the work
        COUNTERS.device_launches += 1
        return launch

    def work(self, launch: Launch) -> None:
        """Run blocks until none is left. Any number of threads may work on one launch."""
        scratch = _own_scratch()
        scratch.reserve_frames(launch.frame_bytes * launch.ntid_x * launch.ntid_y * launch.ntid_z)
        if launch.grain:
            scratch.reserve_watch()
        try:
            self._run_blocks(launch, scratch.worker)
        except KernelFault:
            raise
        except BaseException:
            if launch.grain:  # blocks may be left, and another call would shuffle them anew
                finish(lambda: self._run_blocks(launch, scratch.worker))
            raise

    def _run_blocks(self, launch: Launch, worker: Worker) -> None:
        """The native code returns after each block that has races, which are then judged."""
        while True:
            if launch.disputed is None:
                worker.launch = ctypes.addressof(launch)
                self._work(ctypes.addressof(worker))
                launch.disputed = (worker.turn, worker.seed) if worker.races else None
            if launch.disputed and (race := find_harmful_race(launch, worker, *launch.disputed)):
                raise KernelFault.of_race(self.name, launch, worker, race, self._shared.describe(race.offset))
            if worker.fault:
                raise KernelFault.of_worker(self.name, launch, worker)
            if launch.disputed is None:
                return
            launch.seed, launch.disputed = worker.random, None
