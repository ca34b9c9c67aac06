"""Packs the arguments of a plan's kernels, with a function written for that plan. Only numbers go into its text."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from kfuse.fusion.emission.writer import Argument, Scalar
from kfuse.fusion.launch import Address
from kfuse.scheduler.commands import Command
from kfuse.scheduler.memory import Allocation

Packer = Callable[[Sequence[Command], int, Sequence[Allocation], Sequence[int]], bytes]
"""Takes the commands, the position of the plan's first, and each buffer's allocation and the place that its offsets
count from. What the arguments point to is allocated then, if it has not been."""

_TEMPLATE = """
def arguments(commands, start, allocations, bases):
    {addresses}
    return pack({values})
"""


def packer_for(arguments: Sequence[Argument], layout: str) -> Packer:
    """`layout` is a `struct` format that takes addresses as integers, and all else as bytes."""
    buffers = dict.fromkeys(each.buffer.number for each in arguments if isinstance(each, Address))
    source = _TEMPLATE.format(
        addresses="; ".join(f"a{k} = allocations[{k}].address() + bases[{k}]" for k in buffers),
        values=", ".join(map(_expression, arguments)),
    )
    names: dict[str, Any] = {"pack": struct.Struct(f"<{layout}").pack}
    exec(source, names)
    packer: Packer = names["arguments"]
    return packer


def _expression(argument: Argument) -> str:
    if isinstance(argument, Address):
        return f"a{argument.buffer.number}" + (f" + {argument.offset}" if argument.offset else "")
    if isinstance(argument, Scalar):
        return f"commands[start + {argument.launch}][3][{argument.input}]"  # the last part of a command is its inputs
    return repr(argument.value.to_bytes(argument.type.size, "little", signed=True))
