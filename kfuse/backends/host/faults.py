"""How a kernel fails: it notes the reason in its worker and jumps out to the runtime, and Python words it."""

import ctypes
import enum

from kfuse.backends.host.code import Code, Term
from kfuse.backends.host.records import Fault, Launch, Record, Worker
from kfuse.ir.types import GLOBAL, I32, I64, LOCAL, SHARED, VOID

STACK_BYTES = 1 << 20
"""How much of the host's stack a recursive kernel may use. A GPU gives a thread at most half of this."""


class Access(enum.IntFlag):
    """What an access does. Its address space stands above these bits."""

    WRITE = 1
    READ_ONLY = 2
    MARKED = 4  # it leaves marks, by which a conflict between the two above is found


SPACE_SHIFT = 3


def fail(worker: Record, rank: Term, fault: Fault, *details: Term) -> None:
    """Abandon the worker's blocks. Nothing needs unwinding: coroutine frames live in the worker's own memory."""
    code: Code = worker.code
    worker["fault"], worker["faulty_rank"] = fault, rank
    for index, detail in enumerate(details):
        worker["details", index] = detail.bits.to(I64)
    code.call(VOID, "_longjmp", worker.locate("escape")[0], code.constant(I32, 1), attributes=("noreturn", "cold"))


def describe_fault(name: str, launch: Launch, worker: Worker) -> str:
    rest, x = divmod(worker.faulty_rank, launch.ntid_x)
    z, y = divmod(rest, launch.ntid_y)
    block = (worker.ctaid_x, worker.ctaid_y, worker.ctaid_z)
    return f"kernel {name}, thread {(x, y, z)} of block {block}: {_reason(worker)}"


def _reason(worker: Worker) -> str:
    match worker.fault:
        case Fault.TRAP:
            return "executed a trap"
        case Fault.ASSERTION:
            text, file, line, function = worker.details
            return f"{_string(file)}:{line}: {_string(function)}: assertion `{_string(text)}` failed"
        case Fault.DEADLOCK:
            return "waits at a barrier or a warp operation that can never be passed, since other threads wait elsewhere"
        case Fault.STACK_OVERFLOW:
            return f"overflowed its stack of {STACK_BYTES} bytes"
    return _bad_access(worker)


def _bad_access(worker: Worker) -> str:
    address, size, access, alignment = worker.details
    kind = "write" if access & Access.WRITE else "read-only load" if access & Access.READ_ONLY else "read"
    space = access >> SPACE_SHIFT
    place = f"offset {address - worker.shared} of shared memory" if space == SHARED else f"{address:#x}"
    what = f"{kind} of {size} bytes at {place}"
    if worker.fault == Fault.MISALIGNED:
        return f"misaligned {what}, which must be a multiple of {alignment}"
    if worker.fault == Fault.READ_ONLY_CONFLICT:
        other = "reads with a read-only load" if access & Access.WRITE else "writes"
        return f"{what}, which the same launch {other}"
    bounds = {SHARED: "the block's shared memory", LOCAL: "the thread's local memory", GLOBAL: "every live allocation"}
    return f"{what}, outside {bounds.get(space, bounds[GLOBAL])}"


def _string(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else "?"
