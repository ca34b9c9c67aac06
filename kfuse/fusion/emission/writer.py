"""The fused kernel's module: its parameters, the constants that it links, and its annotations."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kfuse.fusion.emission.instances import MemberAccess
from kfuse.fusion.emission.naming import kernel_name
from kfuse.fusion.emission.temporaries import Eliminated, list_eliminated
from kfuse.fusion.launch import Address, Buffer
from kfuse.fusion.members import Member
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.dumps import dump
from kfuse.ir.model import KERNEL_CONVENTION, Function, Module, Parameter, Variable
from kfuse.ir.printer import print_module
from kfuse.ir.types import I8, I32, I64, PTR, SHARED, VOID, Array, Pointer, Type
from kfuse.ir.values import Expression, Literal, Local, Symbol, Value, integer
from kfuse.memos import memoized

BUFFER_ALIGNMENT = 16
SHARED_ALIGNMENT = 128
SHARED_ARENA = "kfuse_shared"
_CLEAN_UP = (
    "always_inliner",
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "aggressive_dce",
    "global_dead_code_eliminate",
)


class Scalar(NamedTuple):
    """An input of a launch that no proof looked at. It may differ at every launch."""

    launch: int
    input: int


class Constant(NamedTuple):
    """An integer that the plan fixes. As an argument, it lets plans for other sizes share the code."""

    type: Type
    value: int


class Scratch(NamedTuple):
    """An address in the memory that a plan borrows while it runs."""

    offset: int


class Blank(NamedTuple):
    """What each pass of a time loop fills in for itself. No plan holds one."""

    name: str
    of: object = None


Argument = Address | Scalar | Constant | Scratch | Blank


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """A kernel for a one-dimensional grid."""

    module: Module
    member_names: tuple[str, ...]
    blocks: int
    block_threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    """One for each scalar in the parameters."""
    eliminated: tuple[Eliminated, ...]
    rival_block_threads: tuple[int, ...] = ()
    """Other block sizes. If there are any, the code is right for every size up to the largest."""
    busy_threads: int = 0
    """How many threads a grid of such blocks must have."""
    cell_copies: int = 1
    """How many times the code of a cell was written."""

    def resized(self, block_threads: int) -> "FusedKernel | None":
        """Return the same code on blocks of another size, if it is right for them."""
        if block_threads == self.block_threads:
            return self
        if block_threads > max(self.rival_block_threads, default=0):
            return None
        return replace(self, blocks=-(-self.busy_threads // block_threads), block_threads=block_threads)


class Draft(NamedTuple):
    """A kernel as it was written, before LLVM has cleaned it up."""

    text: str
    member_names: tuple[str, ...]
    blocks: int
    block_threads: int
    shared_bytes: int
    arguments: tuple[tuple[Value, Argument], ...]
    """Each with its parameter."""
    eliminated: tuple[Eliminated, ...]

    def cleaned_up(self) -> Module:
        """Return the final code, which is memoised. That needs no isl, so several threads may ask side by side."""
        return _cleaned_up(self.text)

    def finish(self) -> FusedKernel:
        """Return the kernel, without the arguments whose parameters the clean-up has dropped."""
        module = self.cleaned_up()
        dump(module.entry.name, "fuse.1-clean_up.ll", module)
        used = {parameter.value for parameter in module.entry.parameters}
        arguments = tuple(argument for value, argument in self.arguments if value in used)
        shape = self.blocks, self.block_threads, self.shared_bytes
        return FusedKernel(module, self.member_names, *shape, arguments, self.eliminated)


def new_kernel(member_names: Iterable[str]) -> Module:
    """Return a module with one empty kernel."""
    name = kernel_name(member_names)
    return Module({name: Function(name, convention=KERNEL_CONVENTION)})


def annotate(kernel: Function, block_threads: int, resident_blocks: int | None = None) -> None:
    """State a true bound on a new kernel's blocks, and how many of them a multiprocessor should have room for."""
    bounds = {"maxntid": block_threads, "minctasm": resident_blocks}
    kernel.attributes = tuple(f'"nvvm.{name}"="{bound}"' for name, bound in bounds.items() if bound)


@memoized(32)
def _cleaned_up(text: str) -> Module:
    """Groups that differ only in their sizes mostly have one text, and then share one module."""
    module = llvm.run_passes(text, *_CLEAN_UP)
    kernel = module.entry
    used = {value for instruction in kernel.instructions() for value in instruction.uses()}
    kernel.parameters = [parameter for parameter in kernel.parameters if parameter.value in used]
    return module


class _Origin(NamedTuple):
    offset: int
    alignment: int


def _origins(members: Sequence[Member]) -> dict[Buffer, _Origin]:
    """Point at the first byte in use, so that launches which differ only in where they work share their code."""
    passed: dict[Buffer | None, list[tuple[int, int]]] = collections.defaultdict(list)
    used: dict[Buffer | None, list[tuple[int, int]]] = collections.defaultdict(list)
    for member in members:
        for pointer in (value for value in member.launch.inputs if isinstance(value, Address)):
            passed[pointer.buffer].append((pointer.offset, pointer.offset + BUFFER_ALIGNMENT))
        for access in member.accesses:
            used[access.buffer].append(
                (access.base, access.base + BUFFER_ALIGNMENT) if access.offset is None else access.span
            )
    origins = {}
    for buffer in filter(None, passed):
        firsts, lasts = zip(*(used[buffer] or passed[buffer]), strict=True)
        alignment = BUFFER_ALIGNMENT if max(lasts) - min(firsts) + 1 >= BUFFER_ALIGNMENT else 1
        origins[buffer] = _Origin(min(firsts) & -alignment, alignment)
    return origins


class KernelWriter:
    """Builds a fresh module, so nothing of the members' annotations or functions can be left in it."""

    def __init__(self, members: Sequence[Member], crossing: Collection[Buffer | None] = ()) -> None:
        """`crossing` are the buffers through which threads of a block hand each other data."""
        self._members, self._crossing = members, crossing
        self.module = new_kernel(member.name for member in members)
        (self._function,) = self.module.functions.values()
        self.builder = Builder(self._function)
        self._parameters: dict[tuple[type, Argument], Local] = {}  # tuples of different classes compare equal
        self._local_memory: dict[tuple[Type, int | None, int], Value] = {}
        self._linked: dict[Module, Function] = {}

        accesses = [access for member in members for access in member.accesses]
        self._written = {access.buffer for access in accesses if access.writes}
        self._has_wild_pointers = any(access.buffer is None for access in accesses)
        self._origins = _origins(members)

    def is_tracked(self, buffer: Buffer | None) -> bool:
        """Whether every access to a buffer is known to be one."""
        return buffer is not None and not (buffer.exposed and self._has_wild_pointers)

    def is_per_thread(self, buffer: Buffer | None) -> bool:
        """Whether a thread may take it that no other thread changes, or looks at, its bytes of a buffer."""
        return self.is_tracked(buffer) and buffer not in self._crossing

    def is_read_only(self, buffer: Buffer | None) -> bool:
        return self.is_tracked(buffer) and buffer not in self._written

    def origin(self, buffer: Buffer) -> int:
        """Return the offset that `pointer` stands for."""
        return self._origins[buffer].offset

    def pointer(self, buffer: Buffer) -> Value:
        """Return the parameter for a buffer, which all members share."""
        aligned = f"align {self._origins[buffer].alignment}"
        attributes = ("noalias", aligned) if self.is_per_thread(buffer) else (aligned,)
        return self.parameter(Address(buffer, self.origin(buffer)), PTR, "buffer", attributes)

    def parameter(
        self, argument: Argument, of: Type, hint: str, attributes: tuple[str, ...] = (), byval: Type | None = None
    ) -> Value:
        """Return the parameter that takes an argument."""
        key = type(argument), argument
        if key not in self._parameters:
            parameter = Parameter(of, self.builder.fresh(f"{hint}{len(self._parameters)}"), attributes, byval)
            self._function.parameters.append(parameter)
            self._parameters[key] = parameter.value
        return self._parameters[key]

    def helper(self, hint: str, returns: Type, *, inlined: bool = True) -> Function:
        """Return a new function for the kernel to call."""
        name, attributes = f"{hint}{len(self.module.functions)}", ("alwaysinline" if inlined else "noinline",)
        self.module.functions[name] = Function(name, returns, linkage="internal", attributes=attributes)
        return self.module.functions[name]

    def bound(self, value: int) -> Value:
        """Return a number as a parameter, so that the code does not depend on it."""
        return self.parameter(Constant(I64, value), I64, "bound")

    def input(self, member: int, index: int, of: Type) -> Value:
        """Return the value of an input of a member's body."""
        value = self._members[member].launch.inputs[index]
        if isinstance(value, Address):
            pointer = self.builder.offset(self.pointer(value.buffer), value.offset - self.origin(value.buffer))
            return self.builder.cast("ptrtoint", pointer, of)
        if value is None:
            return self.parameter(Scalar(member, index), of, "scalar")
        return Literal(of, "null") if isinstance(of, Pointer) else self.parameter(Constant(of, value), of, "index")

    def register(self, name: str) -> Value:
        """Read `tid`, `ntid`, `ctaid` or `nctaid` of the fused kernel."""
        return self.builder.resize(self.builder.call(I32, f"llvm.nvvm.read.ptx.sreg.{name}.x"), I64)

    def barrier(self) -> None:
        self.builder.call(VOID, "llvm.nvvm.barrier.cta.sync.aligned.all", integer(I32, 0))

    def local_memory(self, of: Type, align: int | None, copy: int) -> Value:
        """Return local memory that all instances share, since they run one after another."""
        if (of, align, copy) not in self._local_memory:
            self._local_memory[of, align, copy] = self.builder.alloca(of, align, "local")
        return self._local_memory[of, align, copy]

    def shared(self, offset: int) -> Value:
        """Return an address in the one array that holds all shared memory."""
        arena = Variable(SHARED_ARENA, Array(0, I8), space=SHARED, align=SHARED_ALIGNMENT)
        self.module.add(arena)
        return Expression(Pointer(SHARED), "getelementptr", (arena.symbol, integer(I64, offset)), I8)

    def body(self, member: Member, shared: Mapping[str, int]) -> Function:
        """Return a copy of a member's kernel. Its constants are linked under a prefix of their own, once, and its
        shared variables lie at the given offsets."""
        source = member.footprint.code.module
        if source not in self._linked:
            module = source.copy()
            constants = [each for each in module.variables.values() if each.space != SHARED]
            module.rename_symbols({each.name: f"k{len(self._linked)}_{each.name}" for each in constants})
            self.module.variables |= {each.name: each for each in constants}
            self.module.functions |= {name: each for name, each in module.functions.items() if not each.blocks}
            self._linked[source] = module.entry
        body = self._linked[source].copy()
        if moved := {source.variables[name].symbol: self.shared(offset) for name, offset in shared.items()}:
            body.map_uses(lambda value: moved.get(value, value) if isinstance(value, Symbol) else value)
        return body

    def draft(
        self,
        blocks: int,
        block_threads: int,
        shared_bytes: int,
        eliminated: Iterable[MemberAccess],
        resident_blocks: int | None = None,
    ) -> Draft:
        self.builder.ret()
        annotate(self._function, block_threads, resident_blocks)
        dump(self._function.name, "fuse.0-merge.ll", self.module)
        arguments = tuple((value, argument) for (_, argument), value in self._parameters.items())
        names, temporaries = tuple(member.name for member in self._members), list_eliminated(eliminated)
        return Draft(print_module(self.module), names, blocks, block_threads, shared_bytes, arguments, temporaries)
