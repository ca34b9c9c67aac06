"""Finds the arrays that a kernel indexes only forwards, as in a look-up at the step's number."""

from kfuse.fusion.analysis.summary import Summary
from kfuse.ir.model import Function
from kfuse.ir.values import Integer, Local, Value

_KEEP_THE_SIGN = frozenset({"add", "mul", "shl", "sext", "zext"})  # an index that overflows is out of bounds anyway


def forward_arrays(summary: Summary) -> dict[int, frozenset[int]]:
    """Return the inputs that are accessed at no negative offset, each with the inputs that must not be negative."""
    if summary.code is None:
        return {}
    terms = _Terms(summary.code.function)
    found: dict[int, frozenset[int] | None] = {}
    for site in summary.sites:
        earlier, own = found.get(site.origin, frozenset()), terms.of(site.offset) if site.offset else None
        found[site.origin] = None if earlier is None or own is None else earlier | own
    return {origin: inputs for origin, inputs in found.items() if inputs is not None and origin >= 0}


class _Terms:
    def __init__(self, function: Function) -> None:
        self._definitions = function.definitions()
        self._inputs = {parameter.name: index for index, parameter in enumerate(function.parameters)}

    def of(self, offset: Value) -> frozenset[int] | None:
        """Return the inputs that a value is made of, or None if it can be negative although none of them is."""
        inputs, seen, pending = set(), set(), [offset]
        while pending:
            if (value := pending.pop()) in seen or (isinstance(value, Integer) and value.value >= 0):
                continue
            seen.add(value)
            if not isinstance(value, Local):
                return None
            if (definition := self._definitions.get(value.name)) is None:
                inputs.add(self._inputs[value.name])
            elif definition.opcode in _KEEP_THE_SIGN:
                pending += definition.operands
            elif not definition.callee_name.startswith("llvm.nvvm.read.ptx.sreg."):
                return None
        return frozenset(inputs)
