"""Instruments a kernel for sim: a call of `CHECK` before every memory access. `checker` defines that function."""

import itertools
import math

from kfuse.backends.host.code import Code, lower_each
from kfuse.backends.host.faults import SPACE_SHIFT, Access
from kfuse.backends.host.intrinsics import ACCESSED, CHECK, FENCED, is_fence
from kfuse.backends.host.races import WIDEST_GRAIN
from kfuse.backends.host.records import THREAD, WORKER
from kfuse.backends.host.shared_memory import BULK_INTRINSICS, host_address
from kfuse.backends.host.slices import sources_of
from kfuse.ir.model import MEMORY, Function, Instruction, Module, Variable
from kfuse.ir.types import I32, I64, PTR, SHARED, VOID, Array, Pointer, Struct
from kfuse.ir.values import Aggregate, Expression, Value, integer

VARIABLES = "kfuse.variables"


def checked_accesses(module: Module) -> list[tuple[Function, Instruction, Value]]:
    """Return each access with its pointer, except those to a whole alloca, which is a register of a lifted kernel.

    The place of an access in this list is its *site*.
    """
    accesses = []
    for function in module.functions.values():
        allocas = {instruction.result for instruction in function.instructions() if instruction.opcode == "alloca"}
        for instruction in function.instructions():
            if instruction.opcode in MEMORY and instruction.address not in allocas:
                accesses.append((function, instruction, instruction.address))
            elif instruction.callee_name.startswith(BULK_INTRINSICS):
                pointers = (each for each in instruction.operands[:2] if isinstance(each.type, Pointer))
                accesses += [(function, instruction, pointer) for pointer in pointers]
    return accesses


def check_accesses(module: Module, *, has_shared: bool) -> int:
    """Call `CHECK` before every one of `checked_accesses`, and the hooks of `races`. Return the grain for those."""
    has_read_only = any(item.invariant for function in module.functions.values() for item in function.instructions())
    write = Access.WRITE | Access.MARKED if has_read_only else Access.WRITE
    polls = {poll for function in module.functions.values() for poll in _polls(function)}
    guesses = {guess for function in module.functions.values() for guess in _guesses(function)}
    grains = [WIDEST_GRAIN if has_shared else 0]
    sites: dict[Instruction, list[int]] = {}
    for site, (_, instruction, _) in enumerate(checked_accesses(module)):
        sites.setdefault(instruction, []).append(site)

    def check(code: Code, site: int, pointer: Value, size: Value, alignment: int, access: int) -> None:
        assert isinstance(pointer.type, Pointer)
        address = code.term(host_address(code, pointer)).bits
        constants = (access | pointer.type.space << SPACE_SHIFT, alignment, site)
        code.call(VOID, CHECK, WORKER, THREAD, address, size, *(integer(I32, number) for number in constants))

    def kind_of(item: Instruction) -> int:
        access = Access.POLL if item in polls else Access(0)
        if item.opcode == "load":
            access |= Access.READ_ONLY | Access.MARKED if item.invariant else 0
        else:
            access |= write | (Access.SIGNAL if _is_signal(item) else 0) | (Access.UPDATE if item.name else 0)
        only_listens = item.opcode == "load" and (item.ordering or item in polls or item in guesses)
        may_race = has_shared and item.address.type in (PTR, Pointer(SHARED)) and not only_listens
        return access | Access.WATCHED if may_race else access

    def lower(code: Code, instruction: Instruction) -> None:
        kind = 0
        if instruction in sites and instruction.opcode in MEMORY:
            kind, size, alignment = kind_of(instruction), instruction.accessed_type.size, instruction.align or 1
            check(code, sites[instruction][0], instruction.address, integer(I64, size), alignment, kind)
            instruction.invariant = False
        elif instruction in sites:
            for site, pointer, access in zip(sites[instruction], instruction.operands, (write, 0), strict=False):
                check(code, site, pointer, code.resize(instruction.operands[2], I64), 1, access)
        elif has_shared and is_fence(instruction):
            code.call(VOID, FENCED, WORKER, THREAD)
        code.emit(instruction)
        if kind & Access.WATCHED:
            grains.append(math.gcd(size, alignment))
            code.call(VOID, ACCESSED, WORKER, THREAD)

    for function in module.functions.values():
        lower_each(function, lower)
    return min(grains)


def checks_of(function: Function) -> dict[Instruction, Instruction]:
    """Return the call of `CHECK` that stands right before each access."""
    pairs = itertools.pairwise(function.instructions())
    return {access: call for call, access in pairs if call.callee_name == CHECK}


def _is_signal(access: Instruction) -> bool:
    return bool(access.ordering) or "volatile" in access.flags


def _polls(function: Function) -> list[Instruction]:
    """Return the atomic and volatile reads that a branch depends on."""
    reads = (each for each in function.instructions() if each.opcode in MEMORY and each.name)
    if not (signals := [each for each in reads if _is_signal(each)]):
        return []
    deciding = sources_of(function, _conditions(function))
    return [each for each in signals if each.result in deciding]


def _guesses(function: Function) -> list[Instruction]:
    """Return the loads that may prepare a compare-and-swap, which then finds out whether they were stale.

    A retry changes the order of the atomics, so a replay would take such a load for a race that matters.
    """
    swaps = (each for each in function.instructions() if each.opcode == "cmpxchg")
    if not (expected := [each.operands[1] for each in swaps if each.address.type in (PTR, Pointer(SHARED))]):
        return []
    sources = sources_of(function, [*expected, *_conditions(function)])
    return [each for each in function.instructions() if each.opcode == "load" and each.result in sources]


def _conditions(function: Function) -> list[Value]:
    return [value for block in function.blocks for value in block.terminator.operands]


def list_variables(module: Module) -> int:
    """Add `VARIABLES`, an `Extent` for each of the module's variables, and return how many there are."""
    of = Struct((I64, I64, I64))
    extents = []
    for variable in module.variables.values():
        variable.constant = False  # a stray store must not hit a protected page
        start = Expression(I64, "ptrtoint", (variable.symbol,))
        extents.append(Aggregate(of, (start, integer(I64, variable.type.stride), integer(I64, 0))))
    extents.append(Aggregate(of, (integer(I64, 0),) * 3))  # an empty array would have no address
    table = Aggregate(Array(len(extents), of), tuple(extents))
    module.add(Variable(VARIABLES, table.type, table))
    return len(extents)
