"""Backward slices of unoptimised code. A load from an alloca depends on every store to it, wherever that stands."""

import collections
from collections.abc import Iterable

from kfuse.ir.model import MEMORY, Function
from kfuse.ir.values import Local, Value


def sources_of(function: Function, values: Iterable[Value]) -> set[Value]:
    """Return all that some values depend on. The trail ends at a load from other than local memory or a parameter."""
    definitions = {each.result: each for each in function.instructions() if each.name}
    by_value = {each.value for each in function.parameters if each.byval}

    def root(address: Value) -> Value:
        while address in definitions and definitions[address].opcode in ("getelementptr", "addrspacecast"):
            address = definitions[address].operands[0]
        return address

    stored: dict[Value, list[Value]] = collections.defaultdict(list)
    for instruction in function.instructions():
        if instruction.opcode == "store":
            stored[root(instruction.address)].append(instruction.operands[0])
    found: set[Value] = set()
    unseen = list(values)
    while unseen:
        if isinstance(value := unseen.pop(), Local) and value not in found:
            found.add(value)
            if (source := definitions.get(value)) is None:
                continue
            if source.opcode not in MEMORY:
                unseen += source.operands
            elif (memory := root(source.address)) in by_value:
                found.add(memory)
            elif memory in definitions and definitions[memory].opcode == "alloca":
                unseen += stored[memory]
    return found
