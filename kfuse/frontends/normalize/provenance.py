"""Works out, for each value, which object it is an address in.

A value is `Based` only if it equals the address of its root plus an offset that no address went into. Whatever else an
address goes into is `MIXED`, and is left alone. The analysis is optimistic, so that a pointer that a loop walks keeps
its root: a value starts unknown and only ever moves towards `MIXED`.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from kfuse.ir.model import Function, Instruction, Module
from kfuse.ir.types import GENERIC, GLOBAL, I32, I64, LOCAL, PTR, SHARED, Pointer, Type, scalar_type
from kfuse.ir.values import Integer, Literal, Local, Value

LOW_WORD = 0xFFFFFFFF
CHOICES = ("phi", "select")


class Unbased(enum.Enum):
    PLAIN = "depends on no address"
    MIXED = "depends on an address, in some other way"


PLAIN, MIXED = Unbased.PLAIN, Unbased.MIXED


@dataclass(frozen=True)
class Based:
    root: Value
    """A parameter, a variable, an alloca, or a choice between addresses in global memory."""
    home: int
    """The address space that the root lives in."""
    window: int
    """The address space that this value is an address of: the same byte has a different number in each."""
    align: int = 1
    """What the root's address is known to be a multiple of."""

    def seen_through(self, window: int) -> Based | Unbased:
        """Return the origin after a cast to another address space, which must contain the root."""
        return replace(self, window=window) if window in (GENERIC, self.home) else MIXED


Origin = Based | Unbased


def alternatives(choice: Instruction) -> list[Value]:
    """Return the values among which a `phi` or a `select` chooses."""
    return choice.operands[1:] if choice.opcode == "select" else choice.operands


def is_undefined(value: Value) -> bool:
    return isinstance(value, Literal) and value.text in ("undef", "poison")


class Provenance:
    """The origins of a function's values.

    A choice between addresses in different global objects is made a root itself, so that what is added to it is still
    an offset. That outdates what was derived from it, and the analysis starts again.
    """

    def __init__(self, module: Module, function: Function) -> None:
        self._instructions = [instruction for instruction in function.instructions() if instruction.name is not None]
        self._given = _given_origins(module, function)
        self._choices: set[Value] = set()
        self._origins: dict[Value, Origin] = {}
        while not self._solve():  # each new start knows one more root
            pass

    def based(self, value: Value) -> Based | None:
        """Return the origin of a value, if it is an address in one known object."""
        origin = self._origins.get(value)
        return origin if isinstance(origin, Based) else None

    def _solve(self) -> bool:
        """Iterate to a fixed point, or return False on finding a new root that outdates what is known."""
        self._origins = dict(self._given)
        changed = True
        while changed:
            changed = False
            for instruction in self._instructions:
                result = instruction.result
                old = self._origins.get(result)
                if old is MIXED:
                    continue
                if instruction.opcode in CHOICES and result not in self._choices and self._joins_roots(instruction):
                    self._choices.add(result)
                    if old is not None:
                        return False
                new = self._transfer(instruction)
                if new is not None and new != old:
                    self._origins[result] = new if old is None else MIXED
                    changed = True
        return True

    def _known(self, value: Value) -> Origin | None:
        """Return None for a result that has not been worked out yet."""
        origin = self._origins.get(value)
        return origin if origin or isinstance(value, Local) else _unknown_contents(value.type)

    def _incoming(self, choice: Instruction) -> set[Origin]:
        defined = [value for value in alternatives(choice) if not is_undefined(value)]
        return {origin for value in defined if (origin := self._known(value))} if defined else {MIXED}

    def _joins_roots(self, choice: Instruction) -> bool:
        origins = self._incoming(choice)
        roots = {origin.root for origin in origins if isinstance(origin, Based)}
        outlives_root = choice.opcode == "phi" and not roots.isdisjoint(self._choices)  # it may be chosen anew
        return _all_global(origins) and (len(roots) > 1 or outlives_root)

    def _transfer(self, instruction: Instruction) -> Origin | None:
        """Return the origin of a result, or None while that of an operand is not known."""
        if instruction.opcode in CHOICES:
            return self._choose(instruction)
        if instruction.opcode == "alloca":
            return self._given.get(instruction.result, MIXED)
        if instruction.opcode in ("load", "atomicrmw", "cmpxchg", "icmp"):
            return _unknown_contents(instruction.type)
        origins = [origin for operand in instruction.operands if (origin := self._known(operand))]
        if len(origins) < len(instruction.operands):
            return None
        if all(origin is PLAIN for origin in origins):
            return _unknown_contents(instruction.type)
        return _derive(instruction, origins)

    def _choose(self, choice: Instruction) -> Origin | None:
        origins = self._incoming(choice)
        if not origins:
            return None
        if choice.result in self._choices and _all_global(origins):
            return Based(choice.result, GLOBAL, choice.type.space if isinstance(choice.type, Pointer) else GENERIC)
        return origins.pop() if len(origins) == 1 else MIXED


def _given_origins(module: Module, function: Function) -> dict[Value, Origin]:
    origins: dict[Value, Origin] = {}
    for variable in module.variables.values():
        origins[variable.symbol] = Based(variable.symbol, variable.space or GLOBAL, variable.space, variable.align or 1)
    for parameter in function.parameters:
        if parameter.type == PTR:
            origins[parameter.value] = Based(parameter.value, LOCAL if parameter.byval else GLOBAL, GENERIC)
        else:
            origins[parameter.value] = _unknown_contents(parameter.type)
    for slot in function.blocks[0].instructions:
        if slot.opcode == "alloca":
            origins[slot.result] = Based(slot.result, LOCAL, GENERIC, slot.align or 1)
    return origins


def _unknown_contents(of: Type) -> Unbased:
    """A pointer that comes from nowhere known may point anywhere. An integer is taken for a number."""
    return MIXED if isinstance(scalar_type(of), Pointer) else PLAIN


def _all_global(origins: set[Origin]) -> bool:
    return all(isinstance(origin, Based) and origin.home == GLOBAL for origin in origins)


def _derive(instruction: Instruction, origins: list[Origin]) -> Origin:
    """Return the origin of a result that some address goes into."""
    opcode, of, first = instruction.opcode, instruction.type, origins[0]
    if opcode == "sub" and isinstance(first, Based) and first == origins[1]:
        return PLAIN
    if opcode == "add" and first is PLAIN:
        return origins[1]
    if not isinstance(first, Based) or any(origin is not PLAIN for origin in origins[1:]):
        return MIXED
    last = instruction.operands[-1]
    is_short = first.window in (SHARED, LOCAL)  # these windows are small, so their addresses fit in 32 bits
    match opcode:
        case "add" | "sub" | "freeze":
            return first
        case "getelementptr" if isinstance(of, Pointer):
            return first
        case "addrspacecast" if isinstance(of, Pointer):
            return first.seen_through(of.space)
        case "inttoptr" if isinstance(of, Pointer) and (of.space == first.window or first.home == GLOBAL):
            return first.seen_through(of.space)
        case "ptrtoint" | "trunc" | "zext" | "sext" if of == I64 or (of == I32 and is_short):
            return first.seen_through(GENERIC) if first.window == GLOBAL else first  # global and generic numbers agree
        case "and" if is_short and isinstance(last, Integer) and last.value == LOW_WORD:
            return first
        case "or" if "disjoint" in instruction.flags or (isinstance(last, Integer) and 0 <= last.value < first.align):
            return first
    return MIXED
