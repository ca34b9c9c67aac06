"""Finds the parameters that are pointers, which PTX passes as 64-bit integers."""

import networkx as nx

from kfuse.frontends.kernel import Field
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.model import Function, Instruction
from kfuse.ir.rewriting import prologue, substitute
from kfuse.ir.types import GLOBAL, I64, PTR, Pointer
from kfuse.ir.values import Integer, Local, Value

_SCALING = frozenset({"mul", "shl", "sext", "zext", "udiv", "sdiv", "urem", "srem", "lshr", "ashr"})


def type_pointers(unit: Unit) -> None:
    """Give the type `ptr` to each parameter that is declared a pointer, or is the only possible base of an address."""
    entry = unit.entry
    declared = {
        parameter.value: unit.declared_pointers[source.argument]
        for parameter, source in zip(entry.parameters, unit.inputs, strict=True)
        if isinstance(source, Field) and source.argument in unit.declared_pointers
    }
    undecided = any(parameter.type == I64 and parameter.value not in declared for parameter in entry.parameters)
    bases = _Bases(entry, declared).certain() if undecided else set()
    retyped = [
        parameter
        for parameter in entry.parameters
        if (parameter.type == I64 and declared.get(parameter.value, parameter.value in bases))
        or (isinstance(parameter.type, Pointer) and parameter.type != PTR)
    ]
    replaced: dict[Value, Value] = {}
    with prologue(entry) as builder:
        for parameter in retyped:
            old, parameter.type = parameter.value, PTR
            replaced[old] = builder.cast("ptrtoint" if old.type == I64 else "addrspacecast", parameter.value, old.type)
    substitute(entry, replaced)


class _Bases:
    """Reads each address as a sum, in which one term is a pointer and the others are distances."""

    def __init__(self, function: Function, declared: dict[Local, bool]) -> None:
        self._function, self._definitions = function, function.definitions()
        self._distances = {parameter for parameter, is_pointer in declared.items() if not is_pointer}
        self._may_be_pointers = self._possible()

    def certain(self) -> set[Value]:
        """Return the values that are the only term of some address that can be a pointer."""
        found: set[Value] = set()
        casts = (cast for cast in self._function.instructions() if cast.opcode == "inttoptr")
        pending = [cast.operands[0] for cast in casts if cast.type in (PTR, Pointer(GLOBAL))]
        while pending:
            value = pending.pop()
            found.add(value)
            if (definition := self._definition(value)) is not None:
                terms = [term for term in _terms(definition) if term in self._may_be_pointers]
                if definition.opcode != "add" or len(terms) == 1:
                    pending += [term for term in terms if term not in found]
        return found

    def _definition(self, value: Value) -> Instruction | None:
        return self._definitions.get(value.name) if isinstance(value, Local) else None

    def _possible(self) -> set[Value]:
        """Return the terms that could be the base of an address, and all that they are passed on to."""
        passed_on: nx.DiGraph[Value] = nx.DiGraph()
        passed_on.add_edges_from((term, user.result) for user in self._definitions.values() for term in _terms(user))
        bases = [value for value in passed_on if self._is_possible_base(value)]
        return {value for layer in nx.bfs_layers(passed_on, bases) for value in layer}

    def _is_possible_base(self, value: Value) -> bool:
        if isinstance(value, Integer):
            return value.value >= 1 << 32  # an address that is a constant of the code
        if (definition := self._definition(value)) is not None:
            return definition.opcode not in _SCALING and not _terms(definition)
        return isinstance(value, Local) and value not in self._distances


def _terms(instruction: Instruction) -> list[Value]:
    """Return the operands that an instruction can pass on as the base of an address."""
    match instruction.opcode:
        case "add" | "phi" | "freeze":
            return instruction.operands
        case "sub":
            return instruction.operands[:1]
        case "select":
            return instruction.operands[1:]
    return []
