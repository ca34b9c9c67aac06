"""Rebuilds each address as its root plus an offset in bytes.

Beside every value that `Provenance` finds to be based on a root, the same arithmetic is done on the offset alone.
Accesses, comparisons and differences then use the offsets, and the old arithmetic dies unless an address escapes.
"""

from kfuse.frontends.normalize.provenance import CHOICES, Based, Provenance, alternatives, is_undefined
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.builder import Builder
from kfuse.ir.edit import remove_dead_code
from kfuse.ir.model import MEMORY, Block, Function, Instruction, Module
from kfuse.ir.types import I32, I64, PTR, Pointer, Struct, Type, member_type
from kfuse.ir.values import Integer, Value, integer, undefined


def rebase_addresses(unit: Unit) -> None:
    """Make the address of each access `root + offset`, where its root is known. Every block must be reachable."""
    _Rebaser(unit.module, unit.entry).run()
    remove_dead_code(unit.entry)


class _Rebaser:
    def __init__(self, module: Module, function: Function) -> None:
        self._function, self._builder = function, Builder(function)
        self._provenance = Provenance(module, function)
        self._offsets: dict[Value, Value] = {}
        self._chosen: dict[Value, Value] = {}
        """For each choice between roots, the same choice as a generic pointer."""
        self._phis: list[tuple[Instruction, Instruction]] = []

    def run(self) -> None:
        blocks = _definitions_first(self._function)
        for block in blocks:
            instructions, block.instructions = block.instructions, []
            self._builder.block = block
            for instruction in instructions:
                self._visit(instruction)
        labelled = {block.label: block for block in blocks}
        for phi, mirror in self._phis:
            self._complete(phi, mirror, labelled)

    def _visit(self, instruction: Instruction) -> None:
        origin = self._provenance.based(instruction.result) if instruction.name is not None else None
        if origin and instruction.opcode in CHOICES:
            self._mirror_choice(instruction, origin)
        elif origin and instruction.opcode != "alloca":
            self._offsets[instruction.result] = self._mirror(instruction)
        elif instruction.opcode in MEMORY:
            instruction.address = self._address(instruction.address)
        elif instruction.opcode == "call":
            instruction.operands = [self._same_pointer(operand) for operand in instruction.operands]
        elif instruction.opcode in ("icmp", "sub"):
            self._relate(instruction)
        self._builder.block.instructions.append(instruction)

    def _offset(self, value: Value) -> Value:
        of = _offset_type(value.type)
        return undefined(of) if is_undefined(value) else self._offsets.get(value, integer(of, 0))

    def _address(self, value: Value) -> Value:
        """Return `value` as a pointer on its root, or as it is if it has none."""
        origin = self._provenance.based(value)
        if origin is None:
            return value
        root, offset = self._chosen.get(origin.root, origin.root), self._resize(self._offset(value), I64)
        return self._builder.offset(root, offset.value if isinstance(offset, Integer) else offset)

    def _same_pointer(self, value: Value) -> Value:
        if not isinstance(value.type, Pointer):
            return value
        return self._builder.cast("addrspacecast", self._address(value), value.type)

    def _generic_pointer(self, value: Value) -> Value:
        return undefined(PTR) if is_undefined(value) else self._builder.cast("addrspacecast", self._address(value), PTR)

    def _relate(self, instruction: Instruction) -> None:
        """Compare or subtract two addresses in one object by their offsets, which are signed: no object wraps."""
        left, right = map(self._provenance.based, instruction.operands)
        if left is not None and left == right:
            instruction.operands = [self._offset(operand) for operand in instruction.operands]
            instruction.predicate, instruction.flags = instruction.predicate.replace("u", "s"), ()

    def _mirror(self, instruction: Instruction) -> Value:
        """Return the offset of an instruction's result."""
        first, *rest = instruction.operands
        if self._provenance.based(first) is None:  # a distance plus an address
            first, *rest = reversed(instruction.operands)
        offset = self._offset(first)
        match instruction.opcode:
            case "getelementptr":
                assert instruction.element is not None
                return self._step(offset, instruction.element, rest)
            case "add":
                return self._add(offset, rest[0])
            case "or" if "disjoint" in instruction.flags:
                return self._add(offset, rest[0])
            case "or" if isinstance(offset, Integer) and isinstance(rest[0], Integer):
                return integer(offset.type, offset.value | rest[0].value)
            case "sub" | "or":
                return self._builder.binary(instruction.opcode, offset, rest[0])
            case "and":
                return self._resize(self._resize(offset, I32), I64)
        return self._resize(offset, _offset_type(instruction.type))

    def _step(self, offset: Value, element: Type, indices: list[Value]) -> Value:
        """Add the distance that a `getelementptr` covers."""
        for position, index in enumerate(indices):
            if position and isinstance(element, Struct):
                assert isinstance(index, Integer)
                offset = self._add(offset, integer(I64, element.offsets[index.value]))
                element = element.fields[index.value]
            else:
                element = member_type(element, 0) if position else element
                offset = self._add(offset, self._scale(self._resize(index, I64), element.stride))
        return offset

    def _mirror_choice(self, choice: Instruction, origin: Based) -> None:
        is_root = origin.root == choice.result
        mirror = Instruction(choice.opcode, PTR if is_root else _offset_type(choice.type), labels=list(choice.labels))
        if choice.opcode == "phi":
            self._phis.append((choice, mirror))
        else:
            convert = self._generic_pointer if is_root else self._offset
            mirror.operands = [choice.operands[0], *map(convert, alternatives(choice))]
        (self._chosen if is_root else self._offsets)[choice.result] = self._builder.emit(mirror, "address")

    def _complete(self, phi: Instruction, mirror: Instruction, blocks: dict[str, Block]) -> None:
        """Give a mirrored phi its operands, some of which were not built yet when it was."""
        convert = self._generic_pointer if mirror.type == PTR else self._offset
        incoming: dict[str, Value] = {}
        for label, value in dict(zip(phi.labels, phi.operands, strict=True)).items():
            self._builder.block = blocks[label]
            terminator = blocks[label].instructions.pop()
            incoming[label] = convert(value)
            self._builder.emit(terminator)
        mirror.operands = [incoming[label] for label in phi.labels]

    # Constants fold on the spot, so that a field of a struct has a constant offset without another trip through LLVM.

    def _add(self, left: Value, right: Value) -> Value:
        if isinstance(left, Integer) and isinstance(right, Integer):
            return integer(left.type, left.value + right.value)
        zero = integer(left.type, 0)
        return right if left == zero else left if right == zero else self._builder.binary("add", left, right)

    def _scale(self, index: Value, stride: int) -> Value:
        if isinstance(index, Integer):
            return integer(I64, index.value * stride)
        return index if stride == 1 else self._builder.binary("mul", index, stride)

    def _resize(self, offset: Value, to: Type) -> Value:
        if isinstance(offset, Integer):
            return integer(to, offset.value)
        return self._builder.resize(offset, to, signed=True)


def _offset_type(of: Type) -> Type:
    return I64 if isinstance(of, Pointer) else of


def _definitions_first(function: Function) -> list[Block]:
    """Return the blocks, each after those that dominate it. Simplifying the CFG has removed the unreachable ones."""
    unseen = {block.label: block for block in function.blocks}
    order = [unseen.pop(function.blocks[0].label)]
    for block in order:
        order += [unseen.pop(label) for label in dict.fromkeys(block.terminator.labels) if label in unseen]
    return order
