"""The integer values of a kernel that can be known before it runs: those that do not depend on memory or on floats."""

from collections.abc import Collection, Iterable

from kfuse.fusion.analysis.effects import thread_id
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import Function, Instruction
from kfuse.ir.types import I1, Int, Pointer
from kfuse.ir.values import Integer, Literal, Local, Value

ARITHMETIC = frozenset(
    {"add", "sub", "mul", "shl", "lshr", "ashr", "udiv", "sdiv", "urem", "srem", "and", "or", "xor"}
    | {"trunc", "zext", "sext", "freeze", "icmp", "select", "phi", "smin", "smax", "umin", "umax", "abs", "usub.sat"}
    | {"ctpop", "ctlz", "cttz"}
)

Step = list[tuple[int, Value]]
"""A sum of values, each with its sign."""


def operation(instruction: Instruction) -> str:
    """Return the opcode, or the short name of the intrinsic that is called."""
    name = instruction.callee_name
    if name.startswith("llvm.usub.sat."):
        return "usub.sat"
    return name.split(".")[1] if name.startswith("llvm.") else instruction.opcode


def is_null(value: Value) -> bool:
    return isinstance(value, Literal) and isinstance(value.type, Pointer) and value.text in ("null", "zeroinitializer")


class Integers:
    """Says which values are knowable, and how they derive from the inputs. `Evaluation` says what they are."""

    def __init__(self, function: Function, flow: ControlFlow) -> None:
        self._flow = flow
        self.definitions = {each.name: each for each in flow.home if each.name is not None}
        self.inputs = {parameter.name: index for index, parameter in enumerate(function.parameters)}
        self._unknowable: set[str] = set()
        self._spread_the_unknowable()

    def source(self, value: Value) -> Instruction | None:
        """Return the instruction that defines a value, unless it is an input or a constant."""
        return self.definitions.get(value.name) if isinstance(value, Local) else None

    def is_knowable(self, value: Value) -> bool:
        if isinstance(value, Local):
            return value.name not in self._unknowable
        return isinstance(value, Integer) or is_null(value)

    def inputs_behind(self, offsets: Iterable[Value], of: type[Int | Pointer]) -> frozenset[int]:
        """Return the inputs of one kind that these offsets, any branch or any loop counter may be computed from."""
        blocks = self._flow.blocks
        conditions = (value for block in blocks.values() for value in block.terminator.operands)
        counters = (phi.result for header in self._flow.loops for phi in blocks[header].phis)
        return self.inputs_of([*offsets, *conditions, *counters], of)

    def inputs_of(self, values: Iterable[Value], of: type[Int | Pointer]) -> frozenset[int]:
        """Return the inputs of one kind that some values are computed from."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if isinstance(value, Local) and value not in seen and self.is_knowable(value):
                seen.add(value)
                pending += self.definitions[value.name].operands if value.name in self.definitions else []
        return frozenset(self.inputs[v.name] for v in seen if v.name in self.inputs and isinstance(v.type, of))

    def behind_tables(self, value: Value, private: Collection[Instruction]) -> set[Value] | None:
        """Return all that a value is computed from, if only look-ups in tuples or in `private` memory may hide it."""
        pending, seen = [value], set()
        while pending:
            if isinstance(value := pending.pop(), Local) and value not in seen:
                seen.add(value)
                source = self.definitions.get(value.name)
                if source is None or source in private or thread_id(source):
                    continue
                if operation(source) not in ARITHMETIC and source.opcode not in ("extractvalue", "insertvalue"):
                    return None
                pending += source.operands
        return set(seen)

    def induction(self, phi: Instruction, loop: Loop) -> tuple[Value, Step] | None:
        """Return the start and the step of a header's phi, if each iteration adds the same amount to it."""
        starts = {value for value, label in zip(phi.operands, phi.labels, strict=True) if label not in loop.blocks}
        value = phi.operands[phi.labels.index(loop.latches[0])]
        step: Step = []
        while value != phi.result:
            source = self.source(value)
            if source is None or source.opcode not in ("add", "sub"):
                return None
            value, amount = source.operands
            if source.opcode == "add" and self._is_invariant(value, loop):
                value, amount = amount, value
            if not self._is_invariant(amount, loop):
                return None
            step.append((1 if source.opcode == "add" else -1, amount))
        return (starts.pop(), step) if len(starts) == 1 else None

    def _is_invariant(self, value: Value, loop: Loop) -> bool:
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            source = self.source(value)
            if source is not None and source not in seen and self._flow.home[source] in loop.blocks:
                if source.opcode == "phi" or not self.is_knowable(value):
                    return False
                seen.add(source)
                pending += source.operands
        return True

    def _spread_the_unknowable(self) -> None:
        count = -1
        while count != len(self._unknowable):
            count = len(self._unknowable)
            self._unknowable.update(name for name, each in self.definitions.items() if not self._follows(each))

    def _follows(self, instruction: Instruction) -> bool:
        """Whether the result can be known, given what is knowable so far."""
        if not isinstance(instruction.type, Int) or operation(instruction) not in ARITHMETIC:
            return thread_id(instruction) is not None
        # One known operand can settle a condition, as in `i < n && x[i] > 0`.
        is_logic = instruction.type == I1 and instruction.opcode in ("and", "or", "select", "phi")
        return (any if is_logic else all)(map(self.is_knowable, instruction.operands))
