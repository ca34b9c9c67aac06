"""Modules, functions, blocks and instructions.

The model keeps what gives a kernel its meaning. Metadata and debug information are dropped on reading: most of it
states facts about one kernel that would be false of a fused one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from kfuse.ir.types import GENERIC, PTR, VOID, Pointer, Type, round_up
from kfuse.ir.values import Assembly, Local, Symbol, Value, leaves, map_leaves

NVPTX_TRIPLE = "nvptx64-nvidia-cuda"
KERNEL_CONVENTION = "ptx_kernel"

CASTS = frozenset(
    {"trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"}
    | {"ptrtoint", "ptrtoaddr", "inttoptr", "bitcast", "addrspacecast"}
)
BINARY = frozenset(
    {"add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr", "and", "or", "xor"}
    | {"fadd", "fsub", "fmul", "fdiv", "frem"}
)
MEMORY = frozenset({"load", "store", "atomicrmw", "cmpxchg"})
TERMINATORS = frozenset({"br", "switch", "ret", "unreachable"})

FAST_MATH_FLAGS = frozenset({"fast", "nnan", "ninf", "nsz", "arcp", "contract", "afn", "reassoc"})
POISON_FLAGS = frozenset({"nsw", "nuw", "nusw", "exact", "disjoint", "nneg", "samesign", "inbounds"})


@dataclass(eq=False, slots=True)
class Instruction:
    """One instruction, with its operands in the order that LLVM prints them."""

    opcode: str
    type: Type = VOID
    name: str | None = None
    operands: list[Value] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    """A terminator's targets (a switch's default first), or the block that each operand of a phi comes from."""
    flags: tuple[str, ...] = ()
    """The words after the opcode: `nsw`, `inbounds`, `fast`, `volatile`, `weak` and the like."""
    predicate: str = ""
    """The relation of a comparison, or the operation of an `atomicrmw`."""
    element: Type | None = None
    """What an `alloca` holds, or a `getelementptr` steps over."""
    indices: tuple[int, ...] = ()
    align: int | None = None
    ordering: str = ""
    """The scope and ordering of an atomic access or a fence, such as `syncscope("device") monotonic`."""
    invariant: bool = False
    """Whether a load is read-only: nothing writes its bytes while the kernel runs."""
    callee: Value | None = None
    attributes: tuple[str, ...] = ()
    """A call's function attributes."""
    argument_attributes: tuple[tuple[str, ...], ...] = ()

    @property
    def result(self) -> Local:
        assert self.name is not None, f"{self.opcode} has no result"
        return Local(self.type, self.name)

    @property
    def callee_name(self) -> str:
        """The function that this calls by name, or the empty string."""
        return self.callee.name if isinstance(self.callee, Symbol) else ""

    @property
    def assembly(self) -> Assembly | None:
        return self.callee if isinstance(self.callee, Assembly) else None

    @property
    def address(self) -> Value:
        """The pointer operand of a memory instruction."""
        return self.operands[1 if self.opcode == "store" else 0]

    @address.setter
    def address(self, pointer: Value) -> None:
        self.operands[1 if self.opcode == "store" else 0] = pointer

    @property
    def accessed_type(self) -> Type:
        """What a memory instruction reads or writes."""
        return self.type if self.opcode == "load" else self.operands[0 if self.opcode == "store" else 1].type

    def uses(self) -> Iterator[Value]:
        """Yield every simple value that this mentions, the callee and the insides of constants included."""
        for operand in self.operands:
            if isinstance(operand, Local):  # as most are, and this saves a generator for each
                yield operand
            else:
                yield from leaves(operand)
        if self.callee is not None:
            yield from leaves(self.callee)

    def map_uses(self, change: Callable[[Value], Value]) -> None:
        """Replace each value that `uses` yields by what `change` makes of it."""
        self.operands = [map_leaves(operand, change) for operand in self.operands]
        if self.callee is not None:
            self.callee = map_leaves(self.callee, change)

    def copy(self) -> Instruction:
        """Every field is spelled out because planning copies many instructions, and `replace` is slow."""
        return Instruction(
            self.opcode,
            self.type,
            self.name,
            list(self.operands),
            list(self.labels),
            self.flags,
            self.predicate,
            self.element,
            self.indices,
            self.align,
            self.ordering,
            self.invariant,
            self.callee,
            self.attributes,
            self.argument_attributes,
        )


@dataclass(eq=False)
class Block:
    """A basic block. Branches and phis name it by its label."""

    label: str
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def terminator(self) -> Instruction:
        return self.instructions[-1]

    @property
    def is_terminated(self) -> bool:
        return bool(self.instructions) and self.terminator.opcode in TERMINATORS

    @property
    def phis(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.opcode == "phi"]

    def copy(self) -> Block:
        return Block(self.label, [instruction.copy() for instruction in self.instructions])


def stated_alignment(attributes: tuple[str, ...]) -> int | None:
    """Return the number of the `align` among the attributes of a parameter or an argument."""
    return next((int(word.split()[1]) for word in attributes if word.startswith("align ")), None)


@dataclass(eq=False)
class Parameter:
    type: Type
    name: str
    attributes: tuple[str, ...] = ()
    """Each as LLVM spells it, such as `noalias` or `align 16`; all but `byval`."""
    byval: Type | None = None
    """What is passed by value, if the parameter is a pointer to the callee's own copy of it."""

    @property
    def value(self) -> Local:
        return Local(self.type, self.name)

    @property
    def passed_type(self) -> Type:
        """What the caller hands over."""
        return self.byval or self.type

    @property
    def passed_align(self) -> int:
        """The alignment of those bytes among a kernel's arguments."""
        if self.byval is None:
            return self.type.align
        return stated_alignment(self.attributes) or self.byval.align


def argument_offsets(parameters: Iterable[Parameter]) -> Iterator[int]:
    """Yield where each parameter stands among a kernel's packed arguments."""
    end = 0
    for parameter in parameters:
        yield (start := round_up(end, parameter.passed_align))
        end = start + parameter.passed_type.stride


@dataclass(eq=False)
class Function:
    """A definition, or a declaration if it has no blocks. What is called need not be declared."""

    name: str
    return_type: Type = VOID
    parameters: list[Parameter] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    linkage: str = ""
    convention: str = ""
    attributes: tuple[str, ...] = ()
    """Each as LLVM spells it, such as `alwaysinline` or `"nvvm.maxntid"="256"`."""

    @property
    def is_kernel(self) -> bool:
        return self.convention == KERNEL_CONVENTION

    @property
    def symbol(self) -> Symbol:
        return Symbol(PTR, self.name)

    def instructions(self) -> Iterator[Instruction]:
        for block in self.blocks:
            yield from block.instructions

    def definitions(self) -> dict[str, Instruction]:
        """Return the instruction that defines each name. This walks the function, so keep the result."""
        return {instruction.name: instruction for instruction in self.instructions() if instruction.name is not None}

    def map_uses(self, change: Callable[[Value], Value]) -> None:
        for instruction in self.instructions():
            instruction.map_uses(change)

    def attribute(self, key: str) -> str | None:
        """Return the value of a string attribute."""
        start = f'"{key}"="'
        return next((text[len(start) : -1] for text in self.attributes if text.startswith(start)), None)

    def copy(self) -> Function:
        parameters = [replace(parameter) for parameter in self.parameters]
        return replace(self, parameters=parameters, blocks=[block.copy() for block in self.blocks])


@dataclass(eq=False)
class Variable:
    """A module variable. Without an initialiser it is external, as dynamic shared memory is."""

    name: str
    type: Type
    initializer: Value | None = None
    space: int = GENERIC
    constant: bool = False
    linkage: str = ""
    align: int | None = None
    externally_initialized: bool = False

    @property
    def symbol(self) -> Symbol:
        return Symbol(Pointer(self.space), self.name)


@dataclass(eq=False)
class Module:
    """Functions and variables, each under its own name."""

    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    triple: str = NVPTX_TRIPLE

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions.values() if function.is_kernel and function.blocks]

    @property
    def entry(self) -> Function:
        """The kernel of a module that has exactly one."""
        (kernel,) = self.kernels
        return kernel

    def add(self, item: Function | Variable) -> None:
        if isinstance(item, Function):
            self.functions[item.name] = item
        else:
            self.variables[item.name] = item

    def copy(self) -> Module:
        functions = {name: function.copy() for name, function in self.functions.items()}
        return Module(functions, {name: replace(variable) for name, variable in self.variables.items()}, self.triple)

    def reachable_from(self, root: str) -> Module:
        """Return a copy that holds only `root` and what it mentions, however indirectly."""
        reached, pending = Module(triple=self.triple), [root]
        while pending:
            name = pending.pop()
            if name in reached.functions or name in reached.variables:
                continue
            used: list[Value] = []
            if function := self.functions.get(name):
                reached.add(function.copy())
                used = [value for instruction in function.instructions() for value in instruction.uses()]
            elif variable := self.variables.get(name):
                reached.add(replace(variable))
                used = list(leaves(variable.initializer)) if variable.initializer else []
            pending += [value.name for value in used if isinstance(value, Symbol)]
        return reached

    def rename_symbols(self, names: dict[str, str]) -> None:
        """Give functions and variables new names, wherever they are mentioned. Those that get one name are merged."""

        def rename(value: Value) -> Value:
            return Symbol(value.type, names[value.name]) if isinstance(value, Symbol) and value.name in names else value

        for function in self.functions.values():
            function.name = names.get(function.name, function.name)
            function.map_uses(rename)
        for variable in self.variables.values():
            variable.name = names.get(variable.name, variable.name)
            variable.initializer = variable.initializer and map_leaves(variable.initializer, rename)
        self.functions = {function.name: function for function in self.functions.values()}
        self.variables = {variable.name: variable for variable in self.variables.values()}
