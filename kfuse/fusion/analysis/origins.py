"""Where a kernel's pointers come from, and which of them it lets out."""

from kfuse.fusion.analysis.effects import Effect, effect_of
from kfuse.ir.model import MEMORY, Function, Instruction, Module
from kfuse.ir.types import CONSTANT, I8, I64, LOCAL, SHARED, Pointer
from kfuse.ir.values import Expression, Literal, Local, Symbol, Value, integer

ANYWHERE, SHARED_MEMORY, PRIVATE = -1, -2, -3
"""The origins that are not one of the kernel's inputs. `PRIVATE` is a thread's stack, or a constant of the module."""

_FORWARDS = {"getelementptr": slice(1), "addrspacecast": slice(1), "freeze": slice(1), "select": slice(1, 3)}
_FORWARDS["phi"] = slice(None)


class Origins:
    """Follows pointers back through offsets, casts and choices."""

    def __init__(self, module: Module, function: Function) -> None:
        self._module, self._function = module, function
        self._definitions = function.definitions()
        self._inputs = {parameter.name: index for index, parameter in enumerate(function.parameters)}

    def of(self, pointer: Value) -> set[int]:
        """Return the inputs, or other origins, that a pointer may be derived from."""
        return set(map(self._root, self.roots(pointer)))

    def roots(self, pointer: Value) -> set[Value]:
        """Return the values that a pointer may be derived from."""
        roots, seen, pending = set(), set(), [pointer]
        while pending:
            value = pending.pop()
            if value in seen or isinstance(value, Literal):  # an access through null never happens
                continue
            seen.add(value)
            source = self._source(value)
            if source is not None and source.opcode in _FORWARDS:
                pending += source.operands[_FORWARDS[source.opcode]]
            else:
                roots.add(value)
        return roots

    def offset(self, pointer: Value) -> Value | None:
        """Return the distance of a normalised address from its input."""
        if isinstance(pointer, Local) and pointer.name in self._inputs:
            return integer(I64, 0)
        source = self._source(pointer)
        if source is None or source.opcode != "getelementptr" or source.element != I8 or len(source.operands) != 2:
            return None
        base, distance = source.operands
        return distance if isinstance(base, Local) and base.name in self._inputs and distance.type == I64 else None

    def escaping(self) -> frozenset[int]:
        """Return the inputs whose value may be used as an address that this analysis cannot follow."""
        escaped = {index for index, each in enumerate(self._function.parameters) if not isinstance(each.type, Pointer)}
        for instruction in self._function.instructions():
            for operand in _exposed_operands(instruction):
                if isinstance(operand.type, Pointer):
                    escaped |= self.of(operand)
        return frozenset(origin for origin in escaped if origin >= 0)

    def _source(self, value: Value) -> Instruction | Expression | None:
        if isinstance(value, Local):
            return self._definitions.get(value.name)
        return value if isinstance(value, Expression) else None

    def _root(self, value: Value) -> int:
        space = value.type.space if isinstance(value.type, Pointer) else None
        if space == SHARED:
            return SHARED_MEMORY
        if isinstance(value, Local) and value.name in self._inputs:
            return self._inputs[value.name]
        source = self._source(value)
        variable = self._module.variables.get(value.name) if isinstance(value, Symbol) else None
        is_private = space in (LOCAL, CONSTANT) or (source is not None and source.opcode == "alloca")
        return PRIVATE if is_private or (variable is not None and variable.constant) else ANYWHERE


def _exposed_operands(instruction: Instruction) -> list[Value]:
    if instruction.opcode in _FORWARDS or instruction.opcode == "icmp" or effect_of(instruction) is Effect.BULK:
        return []
    if instruction.opcode in MEMORY:
        return instruction.operands[:1] if instruction.opcode == "store" else instruction.operands[1:]
    return instruction.operands
