"""The native code that all kernels share. Each piece is built on first use, and stays loaded."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from kfuse.backends.host.checker import build_check
from kfuse.backends.host.code import Code, Slot, Term
from kfuse.backends.host.intrinsics import NOW
from kfuse.backends.host.journal import UNDO, build_undo
from kfuse.backends.host.narrow_floats import build_conversions
from kfuse.backends.host.races import build_hooks
from kfuse.backends.host.records import Fault, Record, Worker, launch_of
from kfuse.backends.host.rounding import build_directed_doubles
from kfuse.backends.host.scheduler import SCHEDULE, build_scheduler
from kfuse.backends.host.stack import CALL_ON, build_call_on, stack_pointer
from kfuse.cache import Shelf
from kfuse.ir import jit
from kfuse.ir.model import Instruction, Module
from kfuse.ir.types import I32, I64, PTR, Array
from kfuse.ir.values import TRUE, integer, undefined

P = ParamSpec("P")
T = TypeVar("T")

_WORK = "kfuse.work"
_CALL_ON_BYTES = 256  # more than the frame of `CALL_ON`
_LIBRARIES: list[jit.Library] = []
_MACHINE_CODE: Shelf[tuple[bytes, Sequence[str]]] = Shelf("runtime")


def _once(build: Callable[P, T]) -> Callable[P, T]:
    """Like `functools.cache`, but threads that ask at the same time, as those that compile a plan do, build once."""
    lock, cached = threading.Lock(), functools.cache(build)

    def built(*arguments: P.args, **keywords: P.kwargs) -> T:
        with lock:
            return cached(*arguments, **keywords)  # type: ignore[arg-type]

    return built


def _load(name: str, *builders: Callable[[Module], object]) -> dict[str, int]:
    """Load a piece of the runtime, by way of the disk cache, and return the address of each of its functions."""

    def build() -> tuple[bytes, Sequence[str]]:
        module = Module()
        for builder in builders:
            builder(module)
        return jit.compile_optimized(module), [each.name for each in module.functions.values() if each.blocks]

    object_file, functions = _MACHINE_CODE.fetch((name, jit.host_machine()), build)
    _LIBRARIES.append(library := jit.Library(object_file, functions, {}))
    return {function: library[function] for function in functions}


@_once
def _core() -> dict[str, int]:
    return _load("core", build_call_on, _build_work, _build_now, build_conversions, build_directed_doubles)


@_once
def _checker() -> dict[str, int]:
    return _load("checker", build_check, build_hooks, build_undo)


def symbols(*, checked: bool) -> dict[str, int]:
    """Return the addresses of what a lowered kernel may call."""
    return (_core() | _checker()) if checked else _core()


@_once
def scheduler(*, hostile: bool) -> int:
    """Return the address of the function that runs a block thread by thread."""
    name = "hostile scheduler" if hostile else "scheduler"
    return _load(name, functools.partial(build_scheduler, hostile=hostile))[SCHEDULE]


@_once
def work_function() -> Callable[[int], None]:
    """Return what runs a `Worker`'s blocks, without the GIL, until none is left, one fails or one races."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_core()[_WORK])


@_once
def undo_function() -> Callable[[int], int]:
    """Return `journal.UNDO`."""
    return ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(_checker()[UNDO])


def call_on(top: int, function: int, first: int, second: int) -> int:
    """Call native code with two pointers, on the stack that starts at `top`."""
    signature = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * 4)
    return int(signature(_core()[CALL_ON])(top, function, first, second))


def _build_work(module: Module) -> None:
    code = Code.define(module, _WORK, worker=PTR)
    worker = Record(Worker, code.arguments[0])
    launch = launch_of(worker)
    blocks, chunk, next_turn = launch["blocks"], launch["chunk"], launch.slot("next_turn").address

    def update_next_turn(operation: str, operand: Term) -> Term:
        update = Instruction("atomicrmw", I64, operands=[next_turn, operand], predicate=operation, ordering="monotonic")
        return code.term(code.emit(update))

    worker["fault"], worker["races"], worker["random"] = Fault.NONE, 0, launch["seed"]
    worker["host_stack"] = stack_pointer(code) - _CALL_ON_BYTES
    escaped = code.call(I32, "_setjmp", worker.locate("escape")[0], attributes=("returns_twice",))
    with code.when(code.compare("ne", escaped, 0)):
        update_next_turn("xchg", blocks)  # the other workers stop too
        code.ret()
    with code.repeat(lambda: TRUE):
        first = update_next_turn("add", chunk)
        with code.when(first >= blocks):
            code.ret()
        with code.count((blocks - first).apply("umin", chunk)) as index:
            _enter_block(worker, launch, first + index)
            code.call(I64, CALL_ON, worker["stack_top"], launch["run_block"], worker.address, undefined(PTR))
            with code.when(worker["races"].differs(0) | launch["is_replay"].differs(0)):
                code.ret()
    code.unreachable()


def _enter_block(worker: Record, launch: Record, turn: Term) -> None:
    """Set the worker's block ids. Blocks take their turns in order, unless sim has given the launch a stride."""
    worker["turn"], worker["seed"] = turn, worker["random"]
    block = worker.code.variable(I64, turn)
    with worker.code.when(launch["block_stride"].differs(0)):
        block.value = (turn + launch["block_shift"]) * launch["block_stride"] % launch["blocks"]
    width, height = launch["nctaid_x"].to(I64), launch["nctaid_y"].to(I64)
    row = block.value / width
    worker["ctaid_x"] = (block.value % width).to(I32)
    worker["ctaid_y"], worker["ctaid_z"] = (row % height).to(I32), (row / height).to(I32)


def _build_now(module: Module) -> None:
    """Every clock of the device counts nanoseconds."""
    code = Code.define(module, NOW, I64)
    timespec = code.term(code.alloca(Array(2, I64)))
    code.call(I32, "clock_gettime", integer(I32, time.CLOCK_MONOTONIC), timespec)
    code.ret(Slot(timespec, I64).value * 10**9 + Slot(timespec + 8, I64).value)
