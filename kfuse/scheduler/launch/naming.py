"""The author's names for a call's arguments. They are looked up only after a fault."""

from collections.abc import Iterator, Sequence

from kfuse.backends.device import NamedArray
from kfuse.frontends.kernel import Kernel
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.emission.writer import Argument
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Launch

Fields = Sequence[tuple[int, int]]


def arrays_as_written(kernel: Kernel, fields: Fields) -> Iterator[NamedArray]:
    return (_named(kernel, index, fields[index][0], 0) for index in sorted(kernel.body.listing.pointers))


def arrays_of_members(members: Sequence[Launch], arguments: Sequence[Argument], fields: Fields) -> Iterator[NamedArray]:
    for argument, (place, _) in zip(arguments, fields, strict=True):
        for launch in members if isinstance(argument, Address) else ():
            for index, value in enumerate(launch.inputs):
                if isinstance(value, Address) and isinstance(argument, Address) and value.buffer == argument.buffer:
                    yield _named(launch.kernel, index, place, value.offset - argument.offset)


def _named(kernel: Kernel, index: int, place: int, shift: int) -> NamedArray:
    with sets.LOCK:
        sites = [site for site in summary_of(kernel).sites if site.origin == index]
    itemsize = min((site.size for site in sites if not site.instruction.callee), default=1)
    return NamedArray(kernel.name, kernel.input_name(index), place, shift, itemsize, any(site.writes for site in sites))
