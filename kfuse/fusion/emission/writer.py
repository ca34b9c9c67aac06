"""The fused kernel's module: its parameters, the constants that it links, and its annotations."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kfuse.fusion.launch import Address, Buffer
from kfuse.fusion.members import Member
from kfuse.ir import llvm
from kfuse.ir.builder import Builder
from kfuse.ir.model import KERNEL_CONVENTION, Function, Module, Parameter
from kfuse.ir.types import I64, PTR, Pointer, Type
from kfuse.ir.values import Literal, Local, Value

BUFFER_ALIGNMENT = 16
_LONGEST_NAME = 80
_CLEAN_UP = ("sroa", "instruction_combine", "simplify_cfg", "aggressive_dce", "global_dead_code_eliminate")


class Scalar(NamedTuple):
    """An input of a member that no proof looked at. It may differ at every launch."""

    member: int
    input: int


class Constant(NamedTuple):
    """An integer that the plan fixes. As an argument, it lets plans for other sizes share the code."""

    type: Type
    value: int


Argument = Address | Scalar | Constant


class KernelWriter:
    """Builds a fresh module, so nothing of the members' annotations or functions can be left in it."""

    def __init__(self, members: Sequence[Member], block_threads: int) -> None:
        self._members = members
        bounds = (f'"nvvm.maxntid"="{block_threads}"',)
        self._function = Function(_name(members), convention=KERNEL_CONVENTION, attributes=bounds)
        self._module = Module({self._function.name: self._function})
        self.builder = Builder(self._function)
        self._parameters: dict[tuple[type, Argument], Local] = {}  # tuples of different classes compare equal
        self._linked: dict[Module, Function] = {}

        touches = [touch for member in members for touch in member.touches]
        self._written = {touch.buffer for touch in touches if touch.writes}
        self._has_wild_pointers = any(touch.buffer is None for touch in touches)
        self._origins: dict[Buffer, int] = {}
        for pointer in (value for member in members for value in member.launch.inputs if isinstance(value, Address)):
            start = pointer.offset - pointer.offset % BUFFER_ALIGNMENT
            self._origins[pointer.buffer] = min(start, self._origins.get(pointer.buffer, start))

    def is_tracked(self, buffer: Buffer | None) -> bool:
        """Whether every access to a buffer is known to be one."""
        return buffer is not None and not (buffer.exposed and self._has_wild_pointers)

    def is_read_only(self, buffer: Buffer | None) -> bool:
        return self.is_tracked(buffer) and buffer not in self._written

    def origin(self, buffer: Buffer) -> int:
        """Return the offset that `pointer` stands for."""
        return self._origins[buffer]

    def pointer(self, buffer: Buffer) -> Value:
        attributes = ("noalias",) * self.is_tracked(buffer) + (f"align {BUFFER_ALIGNMENT}",)
        return self._parameter(Address(buffer, self.origin(buffer)), PTR, "buffer", attributes)

    def bound(self, value: int) -> Value:
        return self._parameter(Constant(I64, value), I64, "bound")

    def input(self, member: int, index: int, of: Type) -> Value:
        value = self._members[member].launch.inputs[index]
        if isinstance(value, Address):
            pointer = self.builder.offset(self.pointer(value.buffer), value.offset - self.origin(value.buffer))
            return self.builder.cast("ptrtoint", pointer, of)
        if value is None:
            return self._parameter(Scalar(member, index), of, "scalar")
        return Literal(of, "null") if isinstance(of, Pointer) else self._parameter(Constant(of, value), of, "index")

    def body(self, member: Member) -> Function:
        """Return a copy of a member's kernel, with the constants of its module linked under a prefix of their own."""
        source = member.footprint.code.module
        if source not in self._linked:
            module = source.copy()
            module.rename_symbols({name: f"k{len(self._linked)}_{name}" for name in module.variables})
            self._module.variables |= module.variables
            self._module.functions |= {name: each for name, each in module.functions.items() if not each.blocks}
            self._linked[source] = module.entry
        return self._linked[source].copy()

    def finish(self) -> tuple[Module, tuple[Argument, ...]]:
        """Return the module, and what to pass for each parameter that is still used."""
        self.builder.ret()
        module = llvm.run_passes(self._module, *_CLEAN_UP)
        kernel = module.entry
        used = {value for instruction in kernel.instructions() for value in instruction.uses()}
        kernel.parameters = [parameter for parameter in kernel.parameters if parameter.value in used]
        return module, tuple(argument for (_, argument), value in self._parameters.items() if value in used)

    def _parameter(self, argument: Argument, of: Type, hint: str, attributes: tuple[str, ...] = ()) -> Value:
        key = type(argument), argument
        if key not in self._parameters:
            parameter = Parameter(of, self.builder.fresh(f"{hint}{len(self._parameters)}"), attributes)
            self._function.parameters.append(parameter)
            self._parameters[key] = parameter.value
        return self._parameters[key]


def _name(members: Sequence[Member]) -> str:
    names = dict.fromkeys(re.sub(r"[^A-Za-z0-9]+", "_", member.name).strip("_") for member in members)
    return "_".join(["fused", *names])[:_LONGEST_NAME]
