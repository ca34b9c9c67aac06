"""What a sweep does at one site, as a function of the values that it reads."""

import functools
from collections.abc import Callable, Mapping, Sequence

import islpy as isl

from kfuse.frontends.llvm_ir.arithmetic import define_results
from kfuse.fusion import cost
from kfuse.fusion.accesses import BufferAccess
from kfuse.fusion.emission.copies import MemberCopy
from kfuse.fusion.emission.indexing import Evaluator
from kfuse.fusion.emission.writer import KernelWriter
from kfuse.fusion.isl import sets
from kfuse.fusion.time_loop import Field, Read, Shift, Sweep
from kfuse.fusion.tolerance import unspeculatable
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.model import BINARY, POISON_FLAGS, Instruction, Parameter
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import I1, I64, PTR, Struct, Type
from kfuse.ir.values import TRUE, Value, integer, zero

_COUNTING = ("llvm.ctlz.", "llvm.cttz.", "llvm.abs.")
_LONGEST_INLINED = 64


def is_inlined(sweep: Sweep, *, is_rare: bool) -> bool:
    """A long sweep on few sites, such as a source with a sine, is not worth a copy for each point of a thread."""
    return not is_rare or cost.code_size(sweep.turn.member.footprint) <= _LONGEST_INLINED


def _tolerate_nonsense(builder: Builder, instruction: Instruction) -> Value | None:
    """Take back what LLVM has proved from guards that are now gone: that nothing overflows, divides by zero, or
    goes round an unrolled loop again.

    From a division by a coordinate, it would conclude that no site has the coordinate 0.
    """
    if instruction.opcode == "unreachable":
        instruction.opcode = "ret"
    instruction.flags = tuple(flag for flag in instruction.flags if flag not in POISON_FLAGS)
    is_partial = instruction.opcode in BINARY or instruction.callee_name.startswith(_COUNTING)
    return define_results(builder, instruction) if is_partial else None


class PointFunction(MemberCopy):
    """The function for the sites in `context`. It returns the sweep's fields, changed or not.

    Where that is harmless and the sweep is not rare, it also computes at sites with no work, and drops the result.
    """

    def __init__(self, writer: KernelWriter, sweep: Sweep, context: isl.Set, *, is_rare: bool) -> None:
        super().__init__(sweep.turn.member, writer.body(sweep.turn.member, {}))
        self._writer, self._sweep, self._sites = writer, sweep, sets.tidy(sweep.turn.cells.intersect(context))
        results = Struct(tuple(field.type for field in sweep.written))
        self._function = writer.helper("point", results, inlined=is_inlined(sweep, is_rare=is_rare))
        self._builder, self._here = Builder(self._function), (0,) * sets.rank_of(context)
        self._coordinates = [self._parameter(I64) for _ in self._here]
        self._is_owner = self._parameter(I1)
        self.neighbours: dict[tuple[Field, Shift], Value] = {}
        self.inputs: dict[int, Value] = {}
        """The parameters for what it reads, and for its member's inputs."""
        branches = is_rare or bool(sweep.in_memory or unspeculatable(self._member))
        self._write(Evaluator(self._builder, self._coordinates, context), branches=branches)

    def call(
        self,
        site: Sequence[Value],
        is_owner: Value,
        read: Callable[[Field, Shift], Value],
        inputs: Mapping[int, Value],
    ) -> list[Value]:
        """Run it in the kernel, and return the new values of the sweep's fields."""
        given = dict(zip([*self._coordinates, self._is_owner], [*site, is_owner], strict=True))
        given |= {parameter: read(*neighbour) for neighbour, parameter in self.neighbours.items()}
        given |= {parameter: inputs[index] for index, parameter in self.inputs.items()}
        builder, function = self._writer.builder, self._function
        result = builder.call(function.return_type, function.name, *(given[each.value] for each in function.parameters))
        return [builder.extract(result, k) for k in range(len(self._sweep.written))]

    def _write(self, evaluator: Evaluator, *, branches: bool) -> None:
        builder, sweep = self._builder, self._sweep
        self._slots = {field: self._in_a_slot(self._neighbour(field, self._here)) for field in sweep.written}
        self._redirect_accesses()
        rewrite(self._code, _tolerate_nonsense)
        is_active = evaluator.holds(sweep.turn.cells)
        with builder.when(is_active if branches else TRUE, "active"):
            self._splice(builder, "site")
        results = (
            builder.select(is_active, builder.load(field.type, slot), self._neighbour(field, self._here))
            for field, slot in self._slots.items()
        )
        builder.ret(builder.aggregate(self._function.return_type, results))

    def _redirect_accesses(self) -> None:
        sweep = self._sweep
        left = {self._twin[site.instruction] for site in self._member.footprint.summary.sites}
        addresses = {
            access: functools.partial(self._slots.__getitem__, field) for access, field in sweep.writes.items()
        }
        addresses |= {access: functools.partial(self._address_of, read) for access, read in sweep.reads.items()}
        for access, address in addresses.items():
            left.discard(instruction := self._instruction(access))
            instruction.address, instruction.align = self._late(PTR, address), 1
        for access in sweep.in_memory:
            left.discard(instruction := self._instruction(access))
            instruction.invariant = self._writer.is_read_only(access.buffer)
        for block in self._code.blocks:  # the stores of other sweeps, and those that no thread makes
            block.instructions = [each for each in block.instructions if each not in left or each.opcode == "load"]
        for load in (each for each in left if each.opcode == "load"):
            load.address, load.align = self._late(PTR, functools.partial(self._in_a_slot, zero(load.type))), 1
        for store in dict.fromkeys(self._instruction(access) for access in sweep.in_memory if access.writes):
            self._leave_to_the_owner(store)

    def _leave_to_the_owner(self, store: Instruction) -> None:
        home = next(block for block in self._code.blocks if store in block.instructions)
        with edit.before(self._editor, home, store), self._editor.when(self._late(I1, lambda: self._is_owner), "own"):
            self._editor.emit(store.copy())
        next(block for block in self._code.blocks if store in block.instructions).instructions.remove(store)

    def _address_of(self, read: Read) -> Value:
        """A read of the thread's own site sees what the thread has stored there."""
        if list(read.shifts) == [self._here] and read.field in self._slots:
            return self._slots[read.field]
        value = zero(read.field.type)
        pieces = [(shift, sites) for shift, sites in read.shifts.items() if not sites.is_disjoint(self._sites)]
        for index, (shift, sites) in enumerate(pieces):
            is_here = Evaluator(self._builder, self._coordinates, self._sites).holds(sites) if index else TRUE
            value = self._builder.select(is_here, self._neighbour(read.field, shift), value)
        return self._in_a_slot(value)

    def _instruction(self, access: BufferAccess) -> Instruction:
        return self._twin[access.site.instruction]

    def _in_a_slot(self, value: Value) -> Value:
        self._builder.store(value, slot := self._builder.alloca(value.type))
        return slot

    def _parameter(self, of: Type) -> Value:
        self._function.parameters.append(Parameter(of, self._builder.fresh("given")))
        return self._function.parameters[-1].value

    def _neighbour(self, field: Field, shift: Shift) -> Value:
        if (field, shift) not in self.neighbours:
            self.neighbours[field, shift] = self._parameter(field.type)
        return self.neighbours[field, shift]

    def _input(self, index: int, of: Type) -> Value:
        if isinstance(known := self._member.launch.inputs[index], int) and of != PTR:
            return integer(of, known)
        return self.inputs.setdefault(index, self._parameter(of))

    def _evaluate(self, of_points: isl.PwAff, of: Type) -> Value:
        function = self._sweep.turn.function(of_points, self._sites)
        return self._builder.resize(Evaluator(self._builder, self._coordinates, self._sites).value(function), of)

    def _runs_any(self, points: isl.Set) -> bool:
        return not self._sweep.turn.cells_of(points).is_disjoint(self._sites)
